"""A small file that unpacks to gigabytes is refused before it has."""

import gzip
import resource
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

CAP = 2 << 30  # bytes of memory
COLUMNS = [f"c{n}" for n in range(150_000)]


def endless(start, repeated):
    return lambda name: Path(name).write_bytes(gzip.compress(start) + gzip.compress(repeated * (1 << 22)) * 1000)


def wide_table(name):
    Path(name).write_text(f"{','.join(['text', *COLUMNS])}\n" * 3)


def wide_parquet(name):
    pyarrow.parquet.write_table(pyarrow.table([pyarrow.array(["a"])] * len(COLUMNS), COLUMNS), name)


def huge_field(size, copies):
    def write(name):
        values = pyarrow.DictionaryArray.from_arrays([0] * copies + [1] * 999, ["x" * size, "small"])
        pyarrow.parquet.write_table(pyarrow.table({"text": values}), name, compression="zstd", store_schema=False)

    return write


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("line.csv.gz", endless(b"text\n", b"a,"), "line 2 is over 16 Mi"),
        ("quoted.csv.gz", endless(b"text\n", b'"a\nb",'), "line 2: its row is over 16 Mi"),
        ("wide.csv", wide_table, "150,001 columns, and the limit is 4,096"),
        ("wide.parquet", wide_parquet, "150,000 columns, and the limit is 4,096"),
        ("field.parquet", huge_field(300 << 20, 1), "column 'text' unpacks to 300 MiB"),
        ("repeated.parquet", huge_field(40 << 20, 300), "record 1: its field 'text' is over 16 Mi"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_a_bomb_is_refused_within_a_cap_on_memory(name, write, cause):
    write(name)
    done = subprocess.run(
        [sys.executable, "-m", "template.cli", "data", "prepare", name, "--out", "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 78 and cause in done.stderr, done.stderr
