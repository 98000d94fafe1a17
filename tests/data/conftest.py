import pytest

from template.data.prepare import pipeline
from template.data.prepare.engines import Engine
from tests.data.kit import in_this_process


@pytest.fixture
def small_job(monkeypatch):
    """Pieces and buckets so small that a test's input has many, with their tasks run in this process."""
    monkeypatch.setattr("template.data.prepare.pieces.LEAST_PIECE", 1 << 16)
    monkeypatch.setattr("template.data.prepare.shuffle.LEAST_BUCKET", 1 << 16)
    monkeypatch.setattr(pipeline.Means, "engine", lambda self, stack: Engine(in_this_process(), stack))
