from pathlib import Path

import pytest

from template.errors import WaggleError
from template.training.dataset import Dataset
from template.training.prepare.text import prepare_text

TEXT = "".join(f"line {number:06d} é\n" for number in range(6000))  # 15 bytes a line


def prepare(name, content):
    Path(f"{name}.txt").write_bytes(content.encode())
    return prepare_text([Path(f"{name}.txt")], Path(name), max_length=15)


def test_every_row_lands_in_one_split_shuffled_across_shards():
    index = prepare("clean", TEXT).index
    dataset = Dataset.open(Path("clean"))
    lines = [bytes(row.tokens.tolist()).decode() for row in dataset.held_out(index.shards)]
    assert sorted(lines) == TEXT.splitlines(keepends=True)
    first = [int(line.split()[1]) for line in lines[: index.train[0].rows]]
    assert min(first) < 500 and max(first) > 5500


def test_an_ordinary_file_gives_the_digest_of_the_clean_one():
    assert prepare("windows", "\ufeff" + TEXT.replace("\n", "\r\n")).index.digest == prepare("clean", TEXT).index.digest


def test_a_folder_gives_its_visible_files():
    for name, content in {"a/x.txt": TEXT, "a/b/y.md": TEXT, "a/empty.txt": "", "a/.git/z": "\xff"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content.encode("latin-1" if name.endswith("z") else "utf-8"))
    done = prepare_text([Path("a")], Path("out"))
    assert (done.records, done.dropped, done.tokens) == (2, 1, 2 * (len(TEXT.encode()) + 1))


@pytest.mark.parametrize(("content", "message"), [(b"caf\xe9", "not UTF-8"), (b"hi", "too few"), (None, "not exist")])
def test_bad_input_leaves_nothing_behind(content, message):
    if content is not None:
        Path("in.txt").write_bytes(content)
    with pytest.raises(WaggleError, match=message):
        prepare_text([Path("in.txt")], Path("out"))
    assert {path.name for path in Path().iterdir()} <= {"in.txt"}


def test_a_folder_in_use_is_never_replaced():
    prepare("clean", TEXT)
    with pytest.raises(WaggleError, match="already exists"):
        prepare("clean", TEXT * 2)
    assert Dataset.open(Path("clean")).train_rows == 5700
