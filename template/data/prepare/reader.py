"""Streaming text and records out of one file, or out of a span of it."""

import io
import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from typing import IO, Any

import pyarrow

from template.data.paths import remote_errors
from template.data.prepare import records
from template.data.prepare.columnar import arrow_records, parquet_records, row_groups
from template.data.prepare.formats import (
    DECOMPRESSORS,
    HEAD_BYTES,
    TEXT,
    compression_of,
    misnamed,
    not_columnar,
)
from template.data.prepare.json_lists import JsonFile
from template.data.prepare.records import BadRecord, check_text, record_limit
from template.data.prepare.sources import Source
from template.data.prepare.tables import Table, Wanted
from template.errors import WaggleError, first_line

CHUNK = 1 << 16  # characters of running text that are tokenized at a time
UNREADABLE = (
    *(BadRecord, ValueError, EOFError, OSError, NotImplementedError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, pyarrow.ArrowException),
)
_LAST_WORD = re.compile(r"(?s).*\S(?= \S)")  # all before it


@contextmanager
def naming_failures(source: Source, where: Callable[[], str]) -> Iterator[None]:
    with remote_errors(source.name, "read"):
        try:
            yield
        except MemoryError as error:
            raise WaggleError(f"{where()}: it unpacks to more than memory holds. Save it in smaller parts.") from error
        except UNREADABLE as error:
            cause = first_line(error).rstrip(".")
            raise WaggleError(f"{where()}: {cause}. Correct the file, or leave it out.") from error


def _line_start(raw: IO[bytes], at: int) -> int:
    """The offset of the first line that starts at or after byte `at`."""
    raw.seek(max(0, at - 1))
    while at and (block := raw.read(CHUNK)):
        if (end := block.find(b"\n")) >= 0:
            return raw.tell() - len(block) + end + 1
    return raw.tell()


class _Window(io.RawIOBase):
    """The next `size` bytes of a file, which stays open."""

    def __init__(self, file: Any, size: int = 1 << 62) -> None:
        self._file = file
        self._left = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)


class Reader:
    """Reads one source, and knows where it is.

    With a `span` it reads only those row groups of Parquet, or the lines of JSONL that start within those bytes.
    """

    def __init__(self, source: Source, raw: IO[bytes], span: range | None = None) -> None:
        self.source = source
        self._raw = raw
        self._span = span
        self._unit = "line"
        self._number = 0  # within the span
        self._table: Table | None = None

    @property
    def where(self) -> str:
        """The file and its current line or record. Within a span of JSONL this is slow: it counts the lines before."""
        if not self._number:
            return self.source.name
        number = self._table.line if self._table and self._table.line else self._before_the_span() + self._number
        return f"{self.source.name}, {self._unit} {number}"

    def _before_the_span(self) -> int:
        if not self._span:
            return 0
        with self.source.open() as raw:
            if self.source.format == "parquet":
                return sum(row_groups(raw)[: self._span.start])
            start = _line_start(raw, self._span.start)
            raw.seek(0)
            return sum(block.count(b"\n") for block in iter(partial(_Window(raw, start).read, 1 << 20), b""))

    def _bytes(self) -> io.BufferedReader:
        if self._span:
            stop = _line_start(self._raw, self._span.stop)
            self._raw.seek(start := _line_start(self._raw, self._span.start))
            return io.BufferedReader(_Window(self._raw, stop - start), CHUNK)
        ending = compression_of(self.source.name)
        return io.BufferedReader(_Window(DECOMPRESSORS[ending](self._raw) if ending else self._raw), CHUNK)

    def _text(self) -> io.TextIOWrapper:
        source = self.source
        file = self._bytes()
        if not (self._span and self._span.start):
            guessed = source.format == TEXT and source.given_format is None
            if cause := misnamed(file.peek()[:HEAD_BYTES], source.name, source.encoding, taken_for_text=guessed):
                raise BadRecord(cause)
        # Bytes that do not decode stay in, so that their line can be named.
        return io.TextIOWrapper(file, encoding=source.encoding, errors="surrogateescape")

    def _lines(self, limit: int) -> Iterator[str]:
        """Lines of at most `limit` characters."""
        text = self._text()
        number = 1
        while line := text.readline(limit):
            self._number = number
            number += line.endswith("\n")
            yield line

    def _whole_lines(self) -> Iterator[str]:
        for line in self._lines(records.MAX_RECORD + 1):
            if len(line) > records.MAX_RECORD:
                self._table = None  # so that this line is named
                raise WaggleError(f"{self.where} is over {record_limit()}. Put one record on each line.")
            yield line

    def documents(self, *, paragraphs: bool) -> Iterator[tuple[str, bool]]:
        """Running text in chunks, each with whether it ends a document: the file, or with `paragraphs` each one."""
        text = ""
        for line in self._lines(CHUNK):
            if "\0" in check_text(line):
                raise BadRecord("it holds NUL bytes, as binary and UTF-16 files do; save it as UTF-8 text")
            if paragraphs and not line.strip() and text[-1:] in ("", "\n"):
                if text:
                    yield text.removesuffix("\n"), True
                text = ""
                continue
            if len(text) >= CHUNK:
                cut = found.end() if (found := _LAST_WORD.match(text)) else len(text)  # where no token is split
                yield text[:cut], False
                text = text[cut:]
            text += line
        if text or not paragraphs:
            yield text.removesuffix("\n" * paragraphs), True

    def records(self, wanted: Wanted) -> Iterator[Any]:
        """Each record, or a BadRecord in the place of one that does not parse."""
        if self.source.format == "jsonl":
            return self._json_lines()
        if self.source.format in ("csv", "tsv"):
            self._table = Table(self._whole_lines(), wanted, tabs=self.source.format == "tsv")
            return self._table.records()
        return self._numbered(JsonFile(self._text()).records() if self.source.format == "json" else self._columnar())

    def _numbered(self, records: Iterator[Any]) -> Iterator[Any]:
        self._unit = "record"
        for number in count(1):
            self._number = number
            try:
                yield next(records)
            except StopIteration:
                return

    def _json_lines(self) -> Iterator[Any]:
        for line in self._whole_lines():
            try:
                if not line.isspace():
                    yield json.loads(line.removeprefix("\ufeff"))  # where files were joined
            except (ValueError, RecursionError) as error:
                cause = "a file that is one list ends in .json" if line.strip() == "[" else str(error)
                yield BadRecord(f"it is not JSON ({cause.replace('line 1 ', '')})")

    @contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        if not self.source.packed:
            yield self._raw
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(self._bytes(), unpacked)
            unpacked.seek(0)
            yield unpacked

    def _columnar(self) -> Iterator[Any]:
        with self._seekable() as file:
            head = file.read(HEAD_BYTES)
            if cause := not_columnar(head, self.source.format):
                self._number = 0
                raise BadRecord(cause)
            file.seek(0)
            parquet = self.source.format == "parquet"
            yield from parquet_records(file, self._span) if parquet else arrow_records(file, head)

    def failures(self) -> AbstractContextManager[None]:
        """Name this reader's place in any failure to read on."""
        return naming_failures(self.source, lambda: self.where)
