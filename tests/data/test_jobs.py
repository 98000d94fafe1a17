"""However a job is cut up, run or stopped, it gives one digest."""

import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from template.data.dataset import Dataset
from template.data.paths import names_in
from template.data.prepare import shuffle, tokenizing
from template.data.prepare.pipeline import Recipe, prepare
from template.data.prepare.workers import Workers
from template.errors import Setback, WaggleError
from template.files import sole_use
from tests.data.kit import jsonl, parquet, prepared
from tests.hub import TOKEN
from tests.kit import ROOT, succeeded, waggle, wait_until

DOCUMENTS = [{"text": f"document {n} " * (n % 37 + 1)} for n in range(2500)]
ANSWERS = [{"q": f"é {n}?" * (n % 9 + 1), "a": f" {n}" * (n % 31 + 1)} for n in range(4000)]
QA = {"template": "{q}", "answer": "a"}
# A change to these needs a line in the changelog.
DOCUMENTS_DIGEST = "5f08dd448d832eab33121dbca68b9359fa24afce32e087e288f52edbbc82316a"
ANSWERS_DIGEST = "f73ae225c02003cad20f6cd40bfa501d82e4efdab79ab73fbbeed3881eb256d1"
FORMS = {
    "lines": lambda records: {"in.jsonl": jsonl(records).replace("\n", "\r\n")},
    "packed": lambda records: {"in.jsonl.gz": gzip.compress(jsonl(records).encode(), 0)},
    "row groups": lambda records: {"in.parquet": parquet(records, row_group_size=100, compression="none")},
    "one row group": lambda records: {"in.parquet": parquet(records, compression="none")},
    "small files": lambda records: {
        f"{at:04d}.jsonl": jsonl(records[at : at + 50]) for at in range(0, len(records), 50)
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sections", [256, 2], ids=["one pass", "several"])
def test_pieces_and_passes_give_one_digest(small_job, monkeypatch, form, sections):
    monkeypatch.setattr(shuffle, "MOST_SECTIONS", sections)
    assert prepared(FORMS[form](DOCUMENTS))[0].index.digest == DOCUMENTS_DIGEST
    assert prepared(FORMS[form](ANSWERS), **QA)[0].index.digest == ANSWERS_DIGEST


def test_one_long_document_and_a_mix_of_shapes_do_not_depend_on_the_pieces(request):
    files = {
        "a.txt": "a line é\n" * 40_000,
        "b.jsonl": jsonl([*DOCUMENTS[:2], {"prompt": "p", "completion": "c"}] * 999),
    }
    whole = prepared(files)
    request.getfixturevalue("small_job")
    in_pieces = prepared(files)
    assert (in_pieces[0].index, in_pieces[1]) == (whole[0].index, whole[1])


@pytest.mark.parametrize(("form", "place"), [("lines", "line"), ("packed", "line"), ("row groups", "record")])
def test_a_broken_record_is_located_from_within_any_piece(small_job, form, place):
    records = [{"text": each["text"], "messages": "{" if at == 2345 else None} for at, each in enumerate(DOCUMENTS)]
    with pytest.raises(WaggleError, match=f"{place} 2346: "):
        prepared(FORMS[form](records))


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the files of each piece that is tokenized."""
    pieces = []
    run = tokenizing.TokenizeTask.run
    monkeypatch.setattr(tokenizing.TokenizeTask, "run", lambda one: pieces.append(one.piece[0].source.name) or run(one))
    return pieces


@pytest.mark.parametrize("cure", ["correct it", "skip it"])
def test_a_job_that_met_a_bad_file_goes_on_from_there(small_job, tokenized, cure):
    Path("a.jsonl").write_text(jsonl(DOCUMENTS[:2400]))
    Path("b.jsonl").write_text(jsonl(DOCUMENTS[2400:]) + "{broken")
    with pytest.raises(WaggleError, match=r"b\.jsonl, line 101"):
        prepare(["a.jsonl", "b.jsonl"], "out", Recipe())
    assert tokenized.count("a.jsonl") > 5 and not Path("out").exists()
    tokenized.clear()
    if cure == "correct it":
        Path("b.jsonl").write_text(jsonl(DOCUMENTS[2400:]))
    steps = []
    index, _ = prepare(["a.jsonl", "b.jsonl"], "out", Recipe(skip_bad=cure == "skip it"), report=steps.append)
    assert tokenized == ["b.jsonl"] and index.digest == DOCUMENTS_DIGEST
    assert names_in(Path()) == {"a.jsonl", "b.jsonl", "out"}
    assert [step.seconds_left for step in steps if step.stage == "Tokenizing"][-2:] == [None, 0]


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    "stage", ["Unpacking", "Tokenizing", "Holding out", "Shuffling", "Shuffling, pass 3", "Writing shards"]
)
@pytest.mark.parametrize("changed", [False, True], ids=["as it was", "with other flags"])
def test_a_job_can_stop_in_any_stage(small_job, monkeypatch, stage, changed):
    def stop(step):
        if step.stage == stage and step.done:
            raise Stop

    monkeypatch.setattr(shuffle, "MOST_SECTIONS", 2)
    Path("in.json").write_text(json.dumps(DOCUMENTS))
    with pytest.raises(Stop):
        prepare(["in.json"], "out", Recipe(max_length=64, held_out=0.1) if changed else Recipe(), report=stop)
    assert Path(".out.partial/done").is_dir()
    index, _ = prepare(["in.json"], "out", Recipe())
    assert index.digest == DOCUMENTS_DIGEST and names_in(Path("out/shards")) == {blob.digest for blob in index.blobs}


def remove(path):
    path.unlink()


def flip_a_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if data else b"x")


@pytest.mark.parametrize("harm", [remove, flip_a_byte])
@pytest.mark.parametrize("where", [".out.partial/**/*", "scratch/*/cells/*", "scratch/**/*"])
def test_whatever_a_stopped_job_has_kept_is_checked_before_it_is_used(small_job, where, harm):
    def stop(step):
        if step.stage == "Writing shards" and 1000 < step.done < step.total:
            raise Stop

    Path("in.json").write_text(json.dumps(DOCUMENTS))
    with pytest.raises(Stop):
        prepare(["in.json"], "out", Recipe(), workers=Workers(scratch="scratch"), report=stop)
    harmed = [path for path in Path().glob(where) if path.is_file() and path.parent.name != "done"]
    assert len(harmed) > 5
    for path in harmed:
        harm(path)
    prepare(["in.json"], "out", Recipe(), workers=Workers(scratch="scratch"))
    found = Dataset.open("out")
    assert found.index.digest == DOCUMENTS_DIGEST and all(map(found.read, found.index.blobs))


def test_an_output_that_loses_a_shard_is_not_named(small_job):
    def rob(step):
        if step.stage == "Writing shards" and 1000 < step.done == step.total:
            next(Path().glob(".out.partial/data-*/shards/*")).unlink()

    Path("in.jsonl").write_text(jsonl(DOCUMENTS))
    with pytest.raises(Setback, match="was removed"):
        prepare(["in.jsonl"], "out", Recipe(), report=rob)
    assert not Path("out").exists() and prepare(["in.jsonl"], "out", Recipe())[0].digest == DOCUMENTS_DIGEST


@pytest.mark.parametrize("other", [DOCUMENTS[::-1], DOCUMENTS * 2], ids=["as long", "longer"])
def test_a_file_that_is_replaced_while_it_is_read_gives_an_error_and_then_one_version(small_job, other):
    def replace(step):
        if step.stage == "Tokenizing" and step.done and Path("new.jsonl").exists():
            Path("new.jsonl").replace("in.jsonl")

    Path("new.jsonl").write_text(jsonl(DOCUMENTS))
    Path("in.jsonl").write_text(jsonl(other))
    os.utime("in.jsonl", (0, 0))
    with pytest.raises(Setback, match=r"in\.jsonl changed while it was read"):
        prepare(["in.jsonl"], "out", Recipe(), report=replace)
    assert prepare(["in.jsonl"], "out", Recipe())[0].digest == DOCUMENTS_DIGEST


def test_two_jobs_cannot_share_a_folder():
    Path("in.jsonl").write_text(jsonl(DOCUMENTS))
    with sole_use(Path(".out.partial")), pytest.raises(WaggleError, match="already runs"):
        prepare(["in.jsonl"], "out", Recipe())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Of several pieces at their real size, with its digest from one worker."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "in.jsonl").write_text(jsonl(DOCUMENTS) * 30)
    done = waggle("data", "prepare", folder / "in.jsonl", "--out", folder / "out", "--workers", 1, "--json")
    return folder / "in.jsonl", json.loads(succeeded(done))["digest"]


def test_a_killed_job_leaves_no_worker_and_goes_on_to_the_same_digest(corpus):
    words = ["data", "prepare", corpus[0], "--out", "out", "--workers", "2", "--json"]
    with subprocess.Popen([sys.executable, "-m", "template.cli", *words]) as job:
        first = wait_until(lambda: next(Path().glob(".out.partial/done/*.json"), None))
        workers = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGKILL)
    assert len(workers) >= 2 and first.exists() and not Path("out").exists()
    wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers), 60)
    assert json.loads(succeeded(waggle(*words)))["digest"] == corpus[1]
    assert names_in(Path()) == {"out"}


@pytest.mark.long
def test_a_cluster_of_two_nodes_gives_the_same_digest_from_s3_to_s3(corpus):
    """In a network of its own, since Ray looks for a cloud's metadata service."""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.data.cluster", corpus[0], Path.cwd()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    found = json.loads(succeeded(done).splitlines()[-1])
    assert found["digests"] == [corpus[1]] * 2 and found["left"] == ["index.json", "shards"]
    assert "broken.jsonl, line 2" in found["refusal"] and "Traceback" not in found["refusal"]


def test_s3_with_a_wrong_key_is_refused_without_quoting_it(minio):
    bucket = minio.new_bucket()["BUCKET_NAME"]
    keys = minio.aws_variables | {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    done = waggle("data", "prepare", f"s3://{bucket}/*.jsonl", "--out", "out", env=keys)
    assert done.returncode == 78 and "AWS_ACCESS_KEY_ID" in done.stderr and "not-the-secret" not in done.stderr


def test_data_is_written_to_the_hub_and_read_from_it(hub):
    Path("in.jsonl").write_text(jsonl(DOCUMENTS))
    environment = hub.environment | {"HF_TOKEN": TOKEN}
    words = ["data", "prepare", "in.jsonl", "--out", "hf://datasets/org/set/v1"]
    succeeded(waggle(*words, env=environment))
    for name, data in hub.repositories["org/set"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)
    assert Dataset.open("v1").index.digest == DOCUMENTS_DIGEST and not list(Path().glob(".*partial"))
    assert DOCUMENTS_DIGEST in succeeded(waggle("data", "show", words[-1], "--rows", 0, env=environment))
    assert "already exists" in waggle(*words, env=environment).stderr
