"""What training in 0.1.0 needed, and needs no more."""

from collections.abc import Iterator
from contextlib import contextmanager

from template.training.batches import Batch


@contextmanager
def documents_of(batch: Batch) -> Iterator[None]:
    """It has nothing to do, since a model finds the documents from `batch.positions`."""
    yield
