import gzip
import io
import json
import os
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers
from transformers import PreTrainedTokenizerFast

from template.data.dataset import Dataset
from template.data.prepare import reader, records
from template.data.prepare.pipeline import Recipe, prepare
from template.data.prepare.records import Document, Template
from template.data.prepare.rows import Draft, Vocabulary, answer_rows, document_cells, flags_of, tokens_of
from template.data.prepare.sources import Source
from template.data.shards import CUT, STARTS, TRAINED, Row
from template.data.tokenizers import Pretrained, stored_tokenizer
from template.devnet.processes import reserved_port
from template.errors import Setback, WaggleError
from tests.disk import no_room_beyond
from tests.kit import succeeded, waggle

TEXT = "".join(f"line {number:06d} é\n" for number in range(6000))  # 15 bytes a line
RECORDS = [{"q": f"é {number}?", "about": {"level": number % 3}, "a": f" {number}"} for number in range(40)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
QA = {"template": "{q} ({about.level})", "answer": "a"}


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def run(tmp_path_factory):
    """Prepares one file, and returns the index, the counts and all the rows."""

    def run(name, content, **recipe):
        folder = tmp_path_factory.mktemp("prepare")
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            index, counts = prepare([folder / name], folder / "out", Recipe(**recipe))
        except WaggleError:
            assert [path.name for path in folder.iterdir()] == [name]
            raise
        return index, counts, Dataset.open(folder / "out").held_out(index.train + index.validation)

    return run


def text_of(tokens):
    return "".join("$" if token == 256 else chr(token) for token in tokens).encode("latin-1").decode()


def split(row, decode=text_of):
    return decode(row.tokens[row.flags != TRAINED].tolist()), decode(row.tokens[row.flags == TRAINED].tolist())


def test_every_row_lands_in_one_split_shuffled_across_shards(run):
    written = TEXT.splitlines(keepends=True)[:4000]
    index, _, rows = run("in.txt", "".join(written), max_length=15)
    lines = [text_of(row.tokens) for row in rows]
    assert sorted(lines) == written
    first = [int(line.split()[1]) for line in lines[: index.train[0].rows]]
    assert min(first) < 500 and max(first) > 3500
    assert sum(shard.rows for shard in index.validation) == 200


def test_paragraphs_are_documents_and_short_ones_are_dropped(run):
    _, counts, rows = run(
        "in.txt", "\n\none\ntwo\n \n\nx\n\nthree four\n", paragraphs=True, min_length=3, max_length=11
    )
    assert (counts.records, counts.dropped) == (2, 1)
    assert sorted(text_of(row.tokens) for row in rows) == ["one\ntwo$", "three four$"]
    assert all(row.flags[0] == STARTS for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n \r\n").rstrip()),
        ("IN.JSONL", JSONL.replace('"q"', '"Q"').replace('"level"', '"Level "')),
        ("in.jsonl.gz", gzip.compress(JSONL.encode())),
        ("in.json", "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n")),
        ("in.json", JSONL.replace("{", '{"unused": 123456789012345678901234567890, ')),
        ("in.parquet", parquet([record | {"q": record["q"].encode()} for record in RECORDS])),
        ("in.parquet", parquet(RECORDS)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_the_same_records_give_the_same_digest_in_any_form(run, name, content):
    index, counts, rows = run(name, content, **QA)
    assert index.digest == run("clean.jsonl", JSONL, **QA)[0].digest and counts.records == 40
    assert ("é 7? (1)", " 7$") in map(split, rows)


def test_ordinary_text_gives_the_digest_of_the_clean_file(run):
    assert run("in.txt", "\ufeff" + TEXT.replace("\n", "\r\n"))[0].digest == run("in.txt", TEXT)[0].digest


def test_folders_and_separate_held_out_files():
    for name, content in {"a/x.txt": TEXT, "a/b/y.md": TEXT, "a/empty.txt": "", "a/.git/z": "hidden"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    Path("v.txt").write_text("for validation")
    Path("a/t.jsonl").write_text('{"text": "for the test"}')
    steps = []
    files = {"validation": ["v.txt"], "test": ["a/t.jsonl"], "report": steps.append}
    index, counts = prepare(["a"], Path("out"), Recipe(), **files)
    assert (counts.records, counts.dropped, counts.tokens) == (4, 1, 2 * 90_001 + 15 + 13)
    held_out = Dataset.open(Path("out")).held_out(index.validation + index.test)
    assert [text_of(row.tokens) for row in held_out] == ["for validation$", "for the test$"]
    seen = [(step.done, step.total) for step in steps if step.stage == "Tokenizing"]
    assert seen == sorted(seen) and seen[0][0] < seen[-1][0] == seen[-1][1]
    with pytest.raises(WaggleError, match="already exists"):
        prepare(["a"], Path("out"), Recipe())


def test_a_hub_dataset_is_streamed_to_the_same_digest(run, hub):
    files = {"main/train-0.parquet": parquet(RECORDS[:25]), "main/train-1.parquet": parquet(RECORDS[25:])}
    hub.repositories["org/set"] = files | {"main/test-0.parquet": parquet(RECORDS), "README.md": b"# Set"}
    flags = ["--template", QA["template"], "--answer", "a", "--json"]
    done = waggle("data", "prepare", "hf://datasets/org/set/main/train-*", "--out", "a", *flags, env=hub.environment)
    assert json.loads(succeeded(done))["digest"] == run("in.jsonl", JSONL, **QA)[0].digest
    done = waggle("data", "prepare", "hf://datasets/org/none", "--out", "b", *flags, env=hub.environment)
    assert done.returncode == 78 and "org/none" in done.stderr and "Traceback" not in done.stderr


def test_a_hub_that_is_down_is_worth_another_try():
    with reserved_port() as closed:
        down = {"HF_ENDPOINT": f"http://127.0.0.1:{closed}", "HF_HOME": "home"}
        fetch = "from template.data import hub; from template.process import refusals\n"
        fetch += "with refusals(): hub.download('a/b', None, ['*'])"
        done = subprocess.run([sys.executable, "-c", fetch], env=os.environ | down, capture_output=True, text=True)
    assert done.returncode == 1 and "Could not get a/b from the Hub" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl", "in.json"])
def test_memory_stays_flat_at_ten_times_the_input(name, small_job):
    def peak(copies):
        records = [{"text": TEXT[:900]}] * 100 * copies
        contents = {"in.txt": TEXT * copies, "in.jsonl": "\n".join(map(json.dumps, records))}
        Path(name).write_text(contents.get(name) or json.dumps(records))
        tracemalloc.start()
        prepare([name], Path(f"out-{copies}"), Recipe())
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3) * 1.25 > peak(30)


@pytest.mark.parametrize(
    ("name", "content", "recipe", "message"),
    [
        ("in.jsonl", JSONL + "\n{broken\n", QA, r"in\.jsonl, line 42: it is not JSON"),
        ("in.jsonl", JSONL + '{"q": "x", "a": "y", "about": {}}', QA, r"line 41: .* field 'about\.level'"),
        ("in.jsonl", JSONL + "[" * 100_000, QA, "line 41: it is not JSON"),
        ("in.jsonl", JSONL + "[1]", QA, "line 41: it is not an object"),
        ("in.jsonl", JSONL.encode("latin-1"), QA, "line 1: it is not UTF-8"),
        ("in.jsonl", JSONL, {}, r"line 1: .*\['q', 'about', 'a'\] in --template"),
        ("in.jsonl", JSONL, {"template": "{abuot}"}, "Did you mean about"),
        ("in.jsonl", JSONL, {"template": "prompt.txt"}, "not a file or string with a"),
        ("in.jsonl", JSONL, {"answer": "a"}, "Add --template"),
        ("in.jsonl", JSONL, {"tokenizer": "./missing"}, "does not exist"),
        ("in.jsonl", JSONL, {"tokenizer": "."}, "holds no tokenizer"),
        ("in.jsonl", JSONL, {"tokenizer": "org/missing"}, "Could not get org/missing"),
        ("in.json", json.dumps(RECORDS)[:-30], QA, r"in\.json, record 40"),
        ("in.json", "", QA, r"in\.json, record 1"),
        ("in.parquet", "not parquet", QA, r"in\.parquet"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode())[:-20], QA, r"in\.jsonl\.gz"),
        ("in.txt", TEXT.encode() + b"caf\xe9", {}, "line 6001: it is not UTF-8"),
        ("in.txt", TEXT[:12].encode("utf-16-le"), {}, "NUL"),
        ("in.jsonl", json.dumps(RECORDS), QA, r"ends in \.json"),
        ("in.txt", "hi", {}, "too few"),
        ("in.txt", "q,a", QA, "or pass --format"),
    ],
    ids=lambda value: "",
)
def test_bad_input_is_located_and_leaves_nothing_behind(run, name, content, recipe, message):
    with pytest.raises(WaggleError, match=message):
        run(name, content, **recipe)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.json", lambda: json.dumps([{"text": "a"}, {"text": "x" * 10**7}]), "record 2: it is over"),
        ("in.json", lambda: json.dumps({"data": [{"text": "x" * 100}] * 10**5}), "no object around the list"),
        ("in.json", lambda: "[" * 10**4, "record 1: it is nested too deep"),
    ],
    ids=["string", "wrapped", "nested"],
)
def test_a_huge_record_is_refused_before_it_is_read_whole(monkeypatch, name, content, message):
    monkeypatch.setattr(records, "MAX_RECORD", 200_000)
    Path(name).write_text(content())
    tracemalloc.start()
    with pytest.raises(WaggleError, match=message):
        prepare([name], Path("out"), Recipe())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_the_limit_on_a_record_is_none_on_the_file_and_holds_for_parquet(run, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100_000)
    assert run("in.json", json.dumps([{"text": str(n), "unused": "x" * 90_000} for n in range(99)]))[1].records == 99
    with pytest.raises(WaggleError, match="record 1: its field 'text' is over"):
        run("in.parquet", parquet([{"text": "x" * 100_001}]))


@pytest.mark.parametrize("room", [50_000, 4 * 6 * 90_000 + 100], ids=["tokenizing", "shuffling"])
def test_a_full_disk_is_a_setback_and_a_small_job_leaves_nothing_behind(room):
    Path("in.txt").write_text(TEXT * 6)
    with no_room_beyond(room), pytest.raises(Setback, match=r"Could not write out: .* Free some space"):
        prepare(["in.txt"], Path("out"), Recipe(held_out=0))
    assert [path.name for path in Path().iterdir()] == ["in.txt"]


def test_broken_records_can_be_skipped_and_are_counted(run):
    index, counts, _ = run("in.jsonl", '{oops\n{"q": "no answer"}\n' + JSONL, skip_bad=True, **QA)
    assert counts.skipped == 2 and index.digest == run("in.jsonl", JSONL, **QA)[0].digest


@given(st.sampled_from(["in.jsonl", "in.json"]), st.integers(0, 300), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(run, name, at, junk):
    with suppress(WaggleError):
        assert run(name, JSONL.encode()[:at] + junk + JSONL.encode()[at:], **QA)[1].records == 40


def test_a_prompt_that_fills_the_row_is_dropped_and_a_long_answer_is_cut(run):
    extra = [{"q": "x" * 16, "about": {"level": 0}, "a": "lost"}, {"q": "y", "about": {"level": 0}, "a": "z" * 30}]
    _, counts, rows = run("in.json", json.dumps(RECORDS + extra), max_length=20, **QA)
    assert (counts.records, counts.dropped, counts.truncated) == (41, 1, 1)
    assert [split(row) for row in rows if row.flags[0] & CUT] == [("y (0)", "z" * 15)]


@given(st.text(), st.text(st.sampled_from('{}":\r\n\\%'), max_size=8))
def test_values_and_stray_braces_are_text(value, noise):
    assert Template.parse(f"{noise}|{{q}}|{{{{q}}}}").fill({"q": value + "{q}"}) == f"{noise}|{value}{{q}}|{{q}}"


def test_a_template_file_reads_as_its_string():
    Path("prompt.txt").write_bytes(b'\xef\xbb\xbf{"q": "{list.1}"}\r\nA:\r\n')
    assert Template.parse("prompt.txt").fill({"list": [1, 2]}) == '{"q": "2"}\nA:'


def vocabulary_of(tokenizer):
    return Vocabulary(lambda texts: list(map(tokenizer.encode, texts)), tokenizer.bos, tokenizer.eos)


def answer_row(segments, tokenizer):
    (row,) = answer_rows([Draft(segments)], vocabulary_of(tokenizer), 64)
    return Row(tokens_of(row.cells), flags_of(row.cells))


@pytest.mark.parametrize("prompt", ["Q: abc", "<s>Q: abc"])
def test_there_is_one_bos_and_the_eos_is_trained(pretrained, prompt):
    tokenizer = Pretrained(str(pretrained))
    row = answer_row([(prompt, False), (" yes", True)], tokenizer)
    assert split(row, tokenizer.loaded.decode) == ("<s>Q: abc", " yes</s>")


def test_a_token_that_would_span_prompt_and_answer_is_taken_apart(pretrained):
    tokenizer = Pretrained(str(pretrained))
    assert len(tokenizer.encode(" yes")) == 1
    row = answer_row([("A: y", False), ("es", True)], tokenizer)
    assert split(row, tokenizer.loaded.decode) == ("<s>A: y", "es</s>")


@pytest.fixture(scope="module")
def spacing(tmp_path_factory):
    """A tokenizer that puts a space before each text, as SentencePiece does."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"], show_progress=False)
    inner.train_from_iterator(["A: yes", "A: no", "yes no 0 a", "line\n", "é"] * 9, trainer)
    folder = tmp_path_factory.mktemp("spacing")
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(folder)
    return Pretrained(str(folder))


@given(
    st.lists(
        st.lists(st.sampled_from(["A:", " ", "yes", "no", "0", "a"]), min_size=1, max_size=3), min_size=2, max_size=4
    )
)
def test_a_row_decodes_to_its_text_with_no_space_added(spacing, parts):
    texts = ["".join(words) for words in parts]
    row = answer_row([(text, at % 2 == 1) for at, text in enumerate(texts)], spacing)
    assert spacing.loaded.decode(row.tokens.tolist()) == "".join(texts) + "</s>"


@pytest.mark.parametrize("kind", ["spacing", "byte-level"])
def test_a_long_text_has_the_tokens_that_it_would_have_whole(spacing, pretrained, monkeypatch, kind):
    monkeypatch.setattr(reader, "CHUNK", 50)
    tokenizer = spacing if kind == "spacing" else Pretrained(str(pretrained))
    text = "line\n\n    yes  no\n" * 40
    chunks = list(reader.Reader(Source("a.txt", 0, "", ""), io.BytesIO(text.encode())).documents(paragraphs=False))
    documents = [Document(chunk, at == 0, ends) for at, (chunk, ends) in enumerate(chunks)]
    tokens = [token for cells in document_cells(documents, vocabulary_of(tokenizer)) for token in tokens_of(cells)]
    assert len(chunks) > 9 and tokenizer.loaded.decode(tokens).removeprefix("<s>") == text + "</s>"
    assert kind == "spacing" or tokens[:-1] == tokenizer.loaded.encode(text)


def test_a_chat_trains_every_reply_and_nothing_else(run, pretrained):
    turns = zip(
        ["system", "User", "assistant", "user", "assistant"],
        ["be", [{"type": "text", "text": "hi"}], "yes", "sure?", "no"],
        strict=True,
    )
    messages = [{"role": role, "content": text} for role, text in turns]
    chats = json.dumps([{"messages": messages}, {"messages": messages[1:]}])
    rows, tokenizer = run("in.json", chats, tokenizer=str(pretrained))[2], Pretrained(str(pretrained)).loaded
    prompt = "<s>[system] be</s>[user] hi</s>[assistant][user] sure?</s>[assistant]"
    assert (prompt, " yes</s> no</s>") in [split(row, tokenizer.decode) for row in rows]
    with pytest.raises(WaggleError, match="no chat template"):
        run("in.json", chats)


@given(st.text())
def test_the_exported_bytes_tokenizer_is_the_one_that_was_trained_with(bytes_tokenizer, text):
    assert bytes_tokenizer.encode(text) == list(text.encode())
    assert bytes_tokenizer.decode([*text.encode(), 256], skip_special_tokens=True) == text


@pytest.fixture(scope="module")
def bytes_tokenizer(dataset):
    return stored_tokenizer(dataset.index, dataset.read)
