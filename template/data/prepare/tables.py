"""Records out of CSV, TSV, Parquet and Arrow."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from template.data.prepare import limits
from template.data.prepare.limits import BadRecord

DELIMITERS = ",;\t|"  # the first wins a tie, unless the file is TSV
BATCH_ROWS = 256
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # as Excel reads it


def _rows(lines: Iterator[str], tabs: bool) -> Iterator[list[str]]:
    first = next((line for line in lines if line.strip()), "")
    unquoted = re.sub(r'"[^"]*"', "x", first)
    if named := _SEPARATOR_LINE.fullmatch(first):
        delimiter = named[1]
    else:
        delimiter = "\t" if tabs and "\t" in unquoted else max("\t" * tabs + DELIMITERS, key=unquoted.count)
        lines = chain([first], lines)
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")  # as when it was typed by hand
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    return (row for row in rows if any(map(str.strip, row)))


def _plain(cells: list[str]) -> list[str]:
    return [cell.strip('\ufeff" \t').casefold() for cell in cells]


def table_records(lines: Iterator[str], *, tabs: bool) -> Iterator[dict[str, str] | BadRecord]:
    """The first row names the fields. Where files were joined, it may come again."""
    try:
        rows = _rows(lines, tabs)
        header = next(rows, [])
        names = _plain(header)
        if twice := [name for at, name in enumerate(names) if name and name in names[:at]]:
            raise BadRecord(f"two columns are named {twice[0][:40]!r}; give each its own name")
        while header and not header[-1].strip():
            header.pop()
        for row in rows:
            if any(map(str.strip, row[len(header) :])):
                yield BadRecord(
                    f"it has {len(row)} cells, and the first row names {len(header)}; "
                    "put the names in the first row, and quote any cell that holds the separator"
                )
            elif _plain(row[:1]) != names[:1] or len(header) == 1 or _plain(row) != names:
                yield dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise BadRecord(f"a quote here or above is not closed, or not doubled ({error})") from error


def _records(batches: Iterator[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for at in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(at, BATCH_ROWS).to_pylist()


def row_groups(file: IO[bytes]) -> list[int]:
    """The rows in each, of a Parquet file."""
    about = pyarrow.parquet.read_metadata(file)
    return [about.row_group(number).num_rows for number in range(about.num_row_groups)]


def parquet_records(file: IO[bytes], groups: range | None) -> Iterator[dict[str, Any]]:
    opened = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return _records(opened.iter_batches(BATCH_ROWS, groups and list(groups), use_threads=False))


def arrow_records(file: IO[bytes], head: bytes) -> Iterator[dict[str, Any]]:
    """Of Arrow's file format, or of its stream format, which `datasets` saves."""
    if not head.startswith(b"ARROW1"):
        return _records(pyarrow.ipc.open_stream(file))
    opened = pyarrow.ipc.open_file(file)
    return _records(map(opened.get_batch, range(opened.num_record_batches)))
