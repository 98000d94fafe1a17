"""Once a run is over, nothing shows a share from it. tests/node/test_ending.py has the same on real neurons."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from template.cli import app
from template.protocol import Charter, Seal
from template.report.journal import last_event, write_event
from template.report.telemetry import Telemetry
from template.storage.blobs import PUBLIC, Blobs
from tests.kit import STORED

CHARTER = Charter.decode((STORED / "charter.json").read_bytes())
ROUND = {"state_hash": "ab" * 32, "tokens_per_second": 5, "bytes_sent": 1, "bytes_received": 2, "phases": {}}


def said(*words):
    return " ".join(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout.split())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "validator", tmp_path / "node")


def follow(folder, **terms):
    """One more round, whose seal brings in another charter."""
    blobs, charter = Blobs(folder / "blobs"), CHARTER.model_copy(update=terms)
    seal = Seal.decode(blobs.get(last_event(folder, "round")["seal"]))
    seal = seal.model_copy(update={"charter": blobs.put(charter.encode(), PUBLIC), "run": charter.run})
    write_event(folder, "round", round=4, seal=blobs.put(seal.encode(), PUBLIC))


def test_the_commands_say_that_the_owner_has_ended_the_run(folder):
    follow(folder, amends=CHARTER.run)
    assert "of this validator's weight" in said("explain", folder, "--uid", 2) and "ended" not in said("scores", folder)
    follow(folder, amends=CHARTER.run, ends=True)
    ended = said("explain", folder, "--uid", 2)
    assert ended.startswith("The owner has ended the run stored.") and "%" not in ended
    said("report", folder)
    assert said("scores", folder).endswith(ended) and ended in Path("report.html").read_text()


def test_a_share_of_the_last_run_is_not_shown_in_the_next(folder):
    follow(folder, issued=CHARTER.issued + 1)
    assert said("explain", folder, "--uid", 2).startswith("UID 2 has no receipt yet in the run")


def test_the_metrics_drop_the_old_share(tmp_path):
    def gauges():
        sample = telemetry._registry.get_sample_value
        return [sample(f"waggle_{name}", {"role": "miner"}) for name in ("run_ended", "weight", "train_loss")]

    telemetry = Telemetry(tmp_path)
    telemetry.report_round(round=1, run_ended=False, weight=0.5, verdict="merged", reason="", train_loss=2.0, **ROUND)
    assert gauges() == [0, 0.5, 2]
    telemetry.report_round(round=2, run_ended=True, train_loss=None, **ROUND)
    assert gauges() == [1, 0, None]
