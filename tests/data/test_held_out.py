"""Nothing that is held out is trained on, and nothing else is lost."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from template.data.dataset import Dataset
from template.data.prepare.pipeline import Recipe, prepare
from template.data.prepare.sources import Source
from template.data.prepare.splits import by_split
from template.data.shards import STARTS
from template.errors import WaggleError
from tests.data.kit import jsonl, prepared

COPIES = "copies of held-out records"
SHAPES = {
    "answers": lambda n: {"prompt": "Say it.", "completion": chr(0x100 + n) * 9},
    "documents": lambda n: {"text": chr(0x100 + n) * 9},
}


def marks(dataset, shards):
    """How often each record's own character comes in a split."""
    text = b"".join(bytes(row.tokens[row.tokens < 256].tolist()) for row in dataset.held_out(shards))
    return Counter(mark for mark in text.decode(errors="ignore") if 0x100 <= ord(mark) < 0x400)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("distinct", "times"), [(600, 3), (10, 400)])
def test_copies_of_a_record_never_lie_on_both_sides(small_job, shape, distinct, times):
    data, counts = prepared({"in.jsonl": jsonl(map(SHAPES[shape], range(distinct))) * times}, max_length=38)
    held, trained = marks(data, data.index.validation), marks(data, data.index.train)
    assert not held.keys() & trained.keys() and len(held) + len(trained) == distinct
    assert len(held) == max(1, distinct // 20) and counts.left_out == {COPIES: len(held) * (times - 1)}
    assert set(held.values()) == {9} and set(trained.values()) == {9 * times}


def test_copies_of_a_long_document_are_held_out_in_the_same_places():
    book = "".join(f"{n:07d}\n" for n in range(2000))
    data, _ = prepared({"a.txt": book, "b.txt": "x" * 7, "c.txt": book}, max_length=64)

    def lines(shards):
        words = (word for row in data.held_out(shards) for word in bytes(row.tokens[row.tokens < 256].tolist()).split())
        return {word for word in words if len(word) == 7}

    assert len(held := lines(data.index.validation)) > 80 and not held & lines(data.index.train)


@pytest.mark.parametrize("flag", ["validation", "test"])
def test_training_copies_of_a_held_out_files_records_are_taken_out(flag):
    Path("all.jsonl").write_text(jsonl(map(SHAPES["answers"], range(100))))
    Path("some.jsonl").write_text(jsonl(map(SHAPES["answers"], range(90, 110))))
    index, counts = prepare(["all.jsonl"], "out", Recipe(), **{flag: ["some.jsonl"]})
    found = [marks(Dataset.open("out"), shards) for shards in (index.train, index.validation, index.test)]
    assert sum(map(len, found)) == len(set().union(*found)) == 110 and counts.left_out == {COPIES: 10}


def test_no_document_runs_on_over_a_stretch_that_was_held_out(small_job):
    book = "".join(f"{n:07d}\n" for n in range(40_000))
    data, _ = prepared({"a.txt": "so that gaps fall within rows", "b.txt": book}, max_length=64, held_out=0.3)
    for row in data.held_out(data.index.train + data.index.validation):
        for stretch in np.split(row.tokens, np.flatnonzero(row.flags == STARTS)):
            numbers = [int(word) for word in bytes(stretch[stretch < 256].tolist()).split() if len(word) == 7]
            assert set(np.diff(numbers)) <= {1}


def test_copies_of_one_record_alone_are_refused():
    with pytest.raises(WaggleError, match=r"train split .* 49 copies"):
        prepared({"in.jsonl": jsonl([SHAPES["answers"](0)] * 50)})


def test_a_folders_test_and_validation_files_are_those_splits():
    spans = {"train.jsonl": range(50), "Test.jsonl": range(50, 60), "valid/0.jsonl": range(60, 63)}
    data, counts = prepared({name: jsonl(map(SHAPES["answers"], span)) for name, span in spans.items()})
    index = data.index
    assert [len(marks(data, shards)) for shards in (index.train, index.test, index.validation)] == [50, 10, 3]
    assert "in the test split" in counts.warnings[1] and "Test.jsonl" in counts.warnings[1]


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("train_sft-00000-of-00003-a3ec.parquet test_sft-00000-of-00001-f7df.parquet", {"test": 1}),
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", {"test": 1, "validation": 1}),
        ("data.jsonl data_test.jsonl.gz dev.csv web-dev.jsonl latest.jsonl", {"test": 1, "validation": 1}),
        ("train/a.txt test/a.txt test/train.txt", {"test": 1}),
        ("train.py test.py tests/a.txt", {}),
        ("a.txt blood-test.txt", {}),
        ("test-0.parquet test-1.parquet", {}),
    ],
)
def test_splits_are_told_by_the_usual_names_and_no_others(names, held_out):
    found = by_split([Source(f"/test/{name}", 1, "", name) for name in names.split()])
    assert {split: len(own) for split, own in found.items() if own and split != "train"} == held_out


def test_a_name_that_says_both_is_refused():
    with pytest.raises(WaggleError, match="named for test and train"):
        prepared({"train_test.jsonl": "{}"})


@pytest.mark.parametrize("given", ["in", "in/**/*.jsonl"])
def test_linked_folders_are_read_once_and_a_loop_of_links_ends(given):
    for number, folder in enumerate(["in/own", "elsewhere"]):
        Path(folder).mkdir(parents=True)
        Path(folder, "a.jsonl").write_text(jsonl(map(SHAPES["answers"], range(20 * number, 20 * number + 20))))
    links = {"in/one": "elsewhere", "in/two": "elsewhere", "in/loop": "in", "elsewhere/back": "in"}
    for link, target in (links | {"in/again.jsonl": "in/own/a.jsonl"}).items():
        Path(link).symlink_to(Path(target).absolute())
    assert prepare([given], "out", Recipe())[1].records == 40
    Path("in/broken.jsonl").symlink_to("nowhere")
    with pytest.raises(OSError, match=r"broken\.jsonl"):
        prepare([given], "other", Recipe())
