"""Records out of CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from template.data.prepare import records
from template.data.prepare.records import BadRecord, check_columns, record_limit

DELIMITERS = ",;\t|"  # the first wins a tie, unless the file is TSV
TITLE_LINES = 20  # above the header, at most
LONGEST_TITLE = 1 << 16  # characters in one of those
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # as Excel reads it

Wanted = Callable[[Mapping[str, Any]], bool]  # whether a record has the fields that are to be read


def _dialect(header: str, delimiters: str) -> dict[str, Any]:
    unquoted = re.sub(r'"[^"]*"', "x", header)
    delimiter = "\t" if delimiters[0] == "\t" and "\t" in unquoted else max(delimiters, key=unquoted.count)
    check_columns(unquoted.count(delimiter) + 1)
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")  # as when it was typed by hand
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip('\ufeff" \t').casefold() for cell in cells]


class Table:
    """The header is the first line that names the wanted fields, and may come again in joined files."""

    def __init__(self, lines: Iterator[str], wanted: Wanted, *, tabs: bool) -> None:
        self._lines = enumerate(lines, 1)
        self._wanted = wanted
        self._delimiters = "\t" * tabs + DELIMITERS
        self._taken: list[str] = []  # the lines of the row in hand
        self.line = 0  # at which that row starts

    def _from_the_header(self) -> list[tuple[int, str]]:
        """The lines that were read to find it, less any title. If none names the fields, the first is the header."""
        read: list[tuple[int, str]] = []
        for self.line, line in self._lines:  # noqa: B020 - it is an attribute
            if not read and (named := _SEPARATOR_LINE.fullmatch(line)):
                self._delimiters = named[1]
            elif read or line.strip(f"{self._delimiters} \t\r\n"):
                read.append((self.line, line))
                if len(line) > LONGEST_TITLE or len(read) > TITLE_LINES:
                    break
                if self._wanted(dict.fromkeys(next(csv.reader([line], **_dialect(line, self._delimiters))))):
                    return read[-1:]
        return read

    def _counted(self, lines: Iterator[tuple[int, str]]) -> Iterator[str]:
        size = 0
        for number, line in lines:
            if not self._taken:
                self.line = number
                size = 0
            if (size := size + len(line)) > records.MAX_RECORD:
                raise BadRecord(f"its row is over {record_limit()}, as when a quote is not closed")
            self._taken.append(line)
            yield line

    def _reads_either_way(self, cells: int) -> bool:
        """Whether each line of a quoted stretch is a whole row too. Many programs write TSV with no quoting."""
        lines = [line for line in self._taken if line.strip()]
        return cells > 1 and len(lines) > 1 and all(line.count("\t") + 1 == cells for line in lines)

    def _rows(self) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD))
        if not (read := self._from_the_header()):
            return
        self.line, header = read[0]
        dialect = _dialect(header, self._delimiters)
        cells = header.count("\t") + 1 if dialect["delimiter"] == "\t" else 0
        try:
            for row in csv.reader(self._counted(chain(read, self._lines)), strict=True, **dialect):
                if self._reads_either_way(cells):
                    raise BadRecord(
                        f"a quote here joins {len(self._taken)} lines that each look like a row; "
                        "put that cell in quotes and double its own, or save the table as JSONL"
                    )
                self._taken = []
                if any(map(str.strip, row)):
                    yield row
        except csv.Error as error:
            raise BadRecord(f"a quote here is not closed, or not doubled ({error})") from error

    def records(self) -> Iterator[dict[str, str] | BadRecord]:
        rows = self._rows()
        header = next(rows, [])
        names = _column_names(header)
        check_columns(len(names))
        if twice := [name for at, name in enumerate(names) if name and names.index(name) < at]:
            raise BadRecord(f"two columns are named {twice[0][:40]!r}; give each its own name")
        while header and not header[-1].strip():
            header.pop()
        for row in rows:
            if any(map(str.strip, row[len(header) :])):
                yield BadRecord(
                    f"it has {len(row)} cells, and the header names {len(header)}; "
                    "name the fields above the rows, and quote any cell that holds the separator"
                )
            elif _column_names(row[:1]) != names[:1] or len(header) == 1 or _column_names(row) != names:
                yield dict(zip(header, row, strict=False))
