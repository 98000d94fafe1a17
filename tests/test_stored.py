"""What a release wrote must open, whole, in every later one. Never change the files under tests/stored."""

import json
import shutil

import pytest

from template.chain.keys import verify
from template.data.dataset import Dataset
from template.devnet.chain.ledger import Rules
from template.devnet.plan import Plan
from template.devnet.saved_chain import SavedChain, open_ledger, save_ledger
from template.devnet.summary import Summary
from template.metagraph import Neuron
from template.miner.upload import Window
from template.node.progress import Milestone
from template.node.retention import Bookmark
from template.operator.audit import Audit
from template.protocol import Charter, Manifest, digest_of
from template.public.database import Scores, SubnetDatabase
from template.public.lookout import Lookout
from template.report.journal import read_events, read_receipts
from template.scoring.standings import Standings
from template.settings import Compute
from template.spec import load_spec
from template.storage.blobs import Blobs
from template.storage.checkpoints import Checkpoints, read_about, read_group
from template.storage.delayed import read_delayed
from template.storage.history import read_horizon
from template.storage.parcels import Parcel
from template.validator.books import Books
from template.validator.reference import Finished
from template.workbench.saved import Saved
from tests.kit import STORED


def test_a_validators_folder_opens_and_passes_its_audit(tmp_path):
    folder = shutil.copytree(STORED / "validator", tmp_path / "node")
    audit = Audit(folder, STORED / "shards", Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert (audit.rounds, audit.measured, audit.unweighed) == ([1, 2, 3], [3], [1, 2, 3])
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


@pytest.mark.parametrize("path", ["0.1.0/charter.json", "0.2.0/second-run/offered-charter.json"])
def test_a_charter_that_names_no_rule_of_pay_keeps_its_digest_and_signature_and_pays_for_compute(path):
    stored = (STORED.parent / path).read_bytes()
    charter = Charter.decode(stored)
    assert b'"pay"' not in stored and charter.verified(verify, charter.signer).encode() == stored
    assert charter.spec.scoring.pay == "compute"


def test_its_devnet_resumes_with_commit_reveal_off_unless_asked(tmp_path):
    for name in ("devnet.json", "chain.json"):
        shutil.copy(STORED / name, tmp_path)
    assert [Plan.settle(tmp_path, commit_reveal=asked).commit_reveal for asked in (None, True)] == [False, True]
    ledger, _ = open_ledger(tmp_path, Rules(), None, [])
    assert ledger.owner_at(ledger.head) == ledger.slots[0].hotkey and ledger.slots[1].weights == ((0, 65535),)


def test_a_devnet_of_version_2_reveals_the_weights_that_it_held(tmp_path):
    stored = STORED.with_name("0.2.0")
    assert Plan.decode((stored / "devnet.json").read_bytes()).commit_reveal
    assert Summary.model_validate_json((stored / "summary.json").read_bytes()).emission[2] > 0
    ledger, _ = open_ledger(stored, Rules(commit_reveal=True), None, [])
    save_ledger(tmp_path, ledger)
    saved, again = (SavedChain.decode((folder / "chain.json").read_bytes()) for folder in (stored, tmp_path))
    assert saved.pay and (again.pay, again.timelocked) == (saved.pay, saved.timelocked)
    last = saved.timelocked[-1]
    while ledger.head < last.reveal_at:
        ledger.open_block()
    assert dict(ledger.slots[1].weights) == dict(zip(last.plain["dests"], last.plain["weights"], strict=True))


def test_a_devnet_of_version_3_has_its_vtrusts():
    stored = STORED.with_name("0.3.0")
    summary = Summary.model_validate_json((stored / "summary.json").read_bytes())
    ledger, _ = open_ledger(stored, Rules(commit_reveal=True), None, [])
    vtrusts = {uid: ledger.pay[ledger.slots[uid].hotkey].vtrust for uid in (1, 2)}
    assert summary.vtrust == pytest.approx(vtrusts, abs=1e-4) and vtrusts == pytest.approx({1: 1, 2: 0.695}, abs=1e-3)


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


def test_a_folder_with_tallies_of_version_2_passes_its_audit():
    folder = STORED.with_name("0.3.0") / "validator"
    audit = Audit(folder, STORED / "shards", Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert (audit.rounds, audit.unweighed) == ([1, 2], [1, 2])
    books = Books.decode((folder / "standings.json").read_bytes())
    assert (books.tally.version, books.standings.version) == (2, 2)


def test_a_folder_with_receipts_and_standings_of_version_3_has_all_its_weights_checked():
    folder = STORED.with_name("0.3.0") / "crowded-validator"
    audit = Audit(folder, STORED / "shards", Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert (audit.rounds, audit.unweighed) == (list(range(1, 9)), [])
    books = Books.decode(stored := (folder / "standings.json").read_bytes())
    assert books.encode() == stored and books.standings.version == 3 and books.standings.votes
    assert {(r.version, r.likeness is None) for r in read_receipts(folder)} == {(3, False), (3, True)}


def test_a_folder_that_has_seen_two_runs_opens_and_keeps_them_apart():
    folder = STORED.with_name("0.2.0") / "second-run"
    mark, charter = Bookmark(folder).mark, Charter.decode((folder / "offered-charter.json").read_bytes())
    assert (mark.round, mark.steps, mark.run, charter.spec.scoring.unearned) == (8, 2, charter.digest, "share")
    assert read_horizon(Blobs(folder / "blobs")).first_kept == 0
    paths = [Checkpoints(home).choose(best=True) for home in (folder / "runs/toy-round-5", folder)]
    first, second = map(read_about, paths)
    assert (first.round, second.round, second.run) == (5, 6, mark.run) and first.run not in (None, mark.run)
    assert read_group(paths[0], "weights")["logits"].any()


def test_the_work_that_was_kept_in_a_long_round_opens(tmp_path):
    folder = shutil.copytree(STORED.with_name("0.2.0") / "long-round", tmp_path / "node")
    training = Parcel(folder, "training", Milestone)
    assert (training.label().task.round, training.label().batch, training.label().rows) == (2, 4, 12)
    tensors = training.tensors()
    assert tensors["weights"].shape == (1024,) and tensors["memory/logits/step"] == 3
    reference = Parcel(folder, "reference", Finished)
    assert reference.label().rows == 16 and reference.tensors()["delta"].any()
    update = Parcel(folder, "update", Window)
    manifest, *parts = (values.numpy().tobytes() for _, values in sorted(update.tensors().items()))
    assert update.label().round == 1 and Manifest.decode(manifest).parts == tuple(map(digest_of, parts))


def test_delayed_receipts_open_and_are_still_delayed():
    folder = STORED.with_name("0.2.0") / "long-round"
    (delayed,) = read_delayed(folder)
    books = Books.decode((folder / "standings.json").read_bytes())
    assert delayed.model_copy(update={"version": 2}) == books.delayed and delayed.opens_in == 3
    assert delayed.tally.receipts == {receipt.uid: receipt.digest for receipt in delayed.receipts}


def test_receipts_that_wait_for_the_chain_open_with_the_block_of_their_weights():
    (delayed,) = read_delayed(STORED.with_name("0.3.0") / "commit-reveal")
    assert (delayed.version, delayed.delay, delayed.tally.round) == (2, 0, 1) and delayed.sent_at
    assert delayed.tally.receipts == {receipt.uid: receipt.digest for receipt in delayed.receipts}


def test_a_charter_that_makes_its_data_public_verifies_and_older_ones_are_private():
    paths = ("0.1.0/charter.json", "0.3.0/public-charter.json")
    charters = [Charter.decode((STORED.parent / path).read_bytes()) for path in paths]
    assert [charter.verified(verify, charter.signer).spec.data.public for charter in charters] == [False, True]


def test_a_watchers_scores_of_version_2_open_with_and_without_a_loss():
    lines = (STORED.with_name("0.3.0") / "watched-scores.jsonl").read_bytes().splitlines()
    assert [Scores.decode(line).loss_in_words for line in lines] == ["-", "1.5000 on training rows"]


def test_standings_of_version_2_open_with_their_earlier_rounds_and_their_harms():
    stored = (STORED.with_name("0.2.0") / "compute-standings.json").read_bytes()
    standings = Standings.decode(stored)
    migrated = Standings.decode(standings.migrated().encode())
    stock, large, turncoat = (migrated.of(Neuron(uid, "hotkey")) for uid in (1, 2, 3))
    assert standings.encode() == stored and standings.version == 2
    assert large.proven and large.significance < 4 and large.probation == 0
    assert [each.score for each in (stock, large, turncoat)] == pytest.approx([0.963147, 5.804832, 0.156126], abs=1e-6)
    assert (stock.harms, turncoat.harms) == (0, 1)


def test_a_blend_opens_whole_and_draws_the_same_rows():
    blend = Dataset.open(STORED.parent / "0.2.0/blend")

    def lines(ids):
        return [bytes(row.tokens.tolist()).decode().strip() for row in blend.rows(ids)]

    assert blend.index.digest == "b4007b39988d2dedaa9372ff80610db4d436b6fbbc11462339554c1e86a57b26"
    assert len(set(lines(blend.epochs(0, 0, 1200)))) == blend.train_rows == 1045
    assert lines(blend.draw(4, "seed")) == ["a000508", "b000213", "a000762", "a000374"]
    assert lines(blend.epochs(1, 700, 3)) == ["a000782", "b000274", "a000301"]


def test_its_shards_draw_the_rows_that_it_drew():
    dataset = Dataset.open(STORED / "shards")
    assert dataset.draw(4, "seed") == [(0, 96), (0, 10), (0, 5), (0, 230)]
    assert dataset.epochs(1, dataset.train_rows - 2, 4) == [(0, 109), (0, 8), (0, 149), (0, 33)]


def test_a_dashboards_database_opens_whole(tmp_path):
    database = SubnetDatabase(shutil.copytree(STORED.parent / "0.2.0/public", tmp_path / "public"))
    run = "e4289e3ce93154b7b032071c963375fffd007c03431ab0e6e006f4403934fde6"
    assert [each.round for each in database.rounds(run)] == [1, 2, 3]
    weights = {r.round: round(r.weight, 6) for r in database.receipts(run, 3, 0)}
    assert weights and database.weights(run, 3, 0) == weights
    assert [(each.round, each.tasks) for each in database.scores(run)] == [(3, {"own": {"acc": 0.25}})]


def test_a_dashboards_last_look_opens_as_stale(tmp_path):
    shutil.copy(STORED.with_name("0.3.0") / "last-look.json", tmp_path)
    lookout = Lookout(tmp_path, 1, 20)
    assert lookout.status.stale and len(lookout.status.miners) == 4 and lookout.data.max_length == 64
