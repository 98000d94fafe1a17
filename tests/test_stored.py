"""What a release wrote must open, whole, in every later one. Never change the files under tests/stored."""

import json
import shutil

import pytest

from template.data.dataset import Dataset
from template.devnet.history import SavedChain
from template.devnet.plan import Plan
from template.operator.audit import Audit
from template.protocol import Charter
from template.report.journal import read_events, read_receipts
from template.settings import Compute
from template.spec import load_spec
from template.validator.books import Books
from template.workbench.saved import Saved
from tests.kit import STORED


def test_a_validators_folder_opens_and_passes_its_audit(tmp_path):
    folder = shutil.copytree(STORED / "validator", tmp_path / "node")
    audit = Audit(folder, STORED / "shards", Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert (audit.rounds, audit.measured) == ([1, 2, 3], [3])
    books = Books.decode((folder / "standings.json").read_bytes())
    assert books.standings.round == 3 and list(books.receipts) == list(read_receipts(folder))[-3:]


def test_its_checkpoint_has_the_loss_that_was_logged():
    saved, dataset = Saved.open(STORED / "validator", Compute.parse([])), Dataset.open(STORED / "shards")
    rows = dataset.held_out(dataset.index.validation, saved.about.spec.scoring.validation_rows)
    logged = read_events(STORED / "validator", "round")[-1]
    assert saved.about.state_hash == logged["state_hash"]
    assert saved.learner.losses(rows).mean == pytest.approx(logged["loss"], abs=1e-4)


def test_its_spec_and_the_devnets_files_open():
    spec, charter = load_spec(str(STORED / "run.toml")), Charter.decode((STORED / "charter.json").read_bytes())
    assert spec.changed(data={"digest": Dataset.open(STORED / "shards").index.digest}) == charter.spec
    assert Plan.decode((STORED / "devnet.json").read_bytes()).spec == spec
    chain = (STORED / "chain.json").read_bytes()
    assert json.loads(SavedChain.decode(chain).encode())["slots"] == json.loads(chain)["slots"]


def test_a_folder_with_receipts_of_version_2_and_only_anchors_passes_its_audit(tmp_path):
    folder = shutil.copytree(STORED.with_name("0.2.0") / "validator", tmp_path / "node")
    audit = Audit(folder, STORED / "shards", Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert (audit.rounds, audit.measured) == ([1, 2, 3, 4], [2, 4])
    receipts = list(read_receipts(folder))
    assert {(receipt.version, receipt.precision) for receipt in receipts} == {(2, "fp16"), (2, "fp32")}
    assert list(Books.decode((folder / "standings.json").read_bytes()).receipts) == receipts[-2:]


def test_a_folder_with_compressed_logs_and_a_signed_fresh_start_passes_its_audit():
    folder = STORED.with_name("0.2.0") / "restarted-validator"
    audit = Audit(folder, STORED / "shards", Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert audit.rounds == [1, 2, 3, 4, 5, 6] and [start.round for start in audit.fresh_starts] == [4]
    assert len(list(read_receipts(folder))) == 6 * 5 and len(read_events(folder, "round")) == 6
