"""Streaming text and records out of local files, folders and Hub datasets."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any

import fsspec
import ijson

from template.data.hub import hub_errors
from template.errors import WaggleError

HUB = "hf://"
MAX_RECORD = 16 << 20  # characters in one record
MAX_DEPTH = 500  # of lists and objects within each other
CHUNK = 1 << 16  # characters of running text that are tokenized at a time
NESTING = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
RECORD_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"}


class BadRecord(Exception):
    """One record that cannot be used. The message says why, and the reader knows where."""


@dataclass(frozen=True)
class Source:
    """One input file, on this machine or on the Hub."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]

    @property
    def identity(self) -> str:
        """The same for any two names of one local file."""
        return self.name if self.name.startswith(HUB) else str(Path(self.name).resolve())

    @property
    def format(self) -> str:
        return RECORD_FORMATS.get(PurePosixPath(self.name.lower().removesuffix(".gz")).suffix, "text")


def _expand(name: str, records_only: bool) -> list[Source]:
    remote = name.startswith(HUB)
    system, path = fsspec.url_to_fs(name) if remote else (fsspec.filesystem("file"), str(Path(name).absolute()))
    if system.isfile(path):
        return [Source(name, system.size(path), lambda: system.open(path, "rb"))]
    folder = system.isdir(path)
    found = system.find(path, detail=True) if folder else system.glob(path, detail=True)
    sources = [
        Source(HUB * remote + file, about["size"], lambda file=file: system.open(file, "rb"))  # type: ignore[misc]
        for file, about in sorted(found.items())
        if system.isfile(file) and not (folder and "/." in file.removeprefix(path.rstrip("/")))
    ]
    return [source for source in sources if not (folder and records_only and source.format == "text")]


def find_sources(names: Sequence[str], *, records_only: bool) -> list[Source]:
    """Each name is a file, a folder, a pattern, or any of those after `hf://datasets/`. Hidden files are left out."""
    sources = []
    for name in names:
        with hub_errors(f"list {name}") if name.startswith(HUB) else nullcontext():
            found = _expand(name, records_only)
        if not found:
            raise WaggleError(f"{name} does not exist, or holds no data. Name a file, a folder or hf://datasets/….")
        sources += found
    return sources


def _shallow(events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The parser keeps a path for each level, so its memory grows as the square of the depth."""
    depth = 0
    for event in events:
        depth += NESTING.get(event[0], 0)
        if depth > MAX_DEPTH:
            raise BadRecord(f"it is nested over {MAX_DEPTH} deep")
        yield event


class Reader:
    """Reads one source from start to end, and knows where it is."""

    def __init__(self, source: Source, raw: IO[bytes]) -> None:
        self.source = source
        self.where = source.name
        self._file: Any = gzip.open(raw) if source.name.lower().endswith(".gz") else raw  # noqa: SIM115
        # Bytes that are not UTF-8 stay in, so that their line can be named.
        self._text = io.TextIOWrapper(self._file, encoding="utf-8-sig", errors="surrogateescape")

    def _lines(self, limit: int) -> Iterator[str]:
        """Lines of at most `limit` characters."""
        number = 1
        while line := self._text.readline(limit):
            self.where = f"{self.source.name}, line {number}"
            number += line.endswith("\n")
            yield line

    def documents(self, *, paragraphs: bool) -> Iterator[tuple[str, bool]]:
        """Running text in chunks, each with whether it ends a document: the file, or with `paragraphs` each one."""
        lines: list[str] = []
        size = 0
        for line in self._lines(CHUNK):
            if "\0" in check_text(line):
                raise BadRecord("it holds NUL bytes, as binary and UTF-16 files do; save it as UTF-8 text")
            if paragraphs and not line.strip():
                if lines:
                    yield "".join(lines).removesuffix("\n"), True
                lines = []
                size = 0
                continue
            if size >= CHUNK:
                yield "".join(lines), False
                lines = []
                size = 0
            lines.append(line)
            size += len(line)
        if lines or not paragraphs:
            yield "".join(lines).removesuffix("\n" * paragraphs), True

    def records(self) -> Iterator[Any]:
        """Each record, or a BadRecord in the place of a line that does not parse."""
        if self.source.format == "jsonl":
            yield from self._json_lines()
            return
        records = self._json() if self.source.format == "json" else self._parquet()
        for number in count(1):
            self.where = f"{self.source.name}, record {number}"
            try:
                yield next(records)
            except StopIteration:
                return

    def _json_lines(self) -> Iterator[Any]:
        for line in self._lines(MAX_RECORD + 1):
            if len(line) > MAX_RECORD:
                raise WaggleError(
                    f"{self.where} is over {MAX_RECORD >> 20} Mi characters. Put one record on each line."
                )
            try:
                if line.strip():
                    yield json.loads(line)
            except (ValueError, RecursionError) as error:
                yield BadRecord(f"it is not JSON ({str(error).replace('line 1 ', '')})")

    def _json(self) -> Iterator[Any]:
        """The items of a list, or else each top-level value."""
        pending = 0  # characters that have been read since the last record ended

        def read(size: int) -> bytes:
            """The parser starts a long string again with each piece that it is given, so the pieces grow."""
            nonlocal pending
            if pending > MAX_RECORD:
                raise WaggleError(
                    f"{self.where} is over {MAX_RECORD >> 20} Mi characters. "
                    "Make the file one list of smaller records, with no object around the list."
                )
            text = self._text.read(size and max(size, min(pending // 4, 1 << 20)))
            pending += len(text)
            return text.encode()

        events = _shallow(ijson.basic_parse(SimpleNamespace(read=read), multiple_values=True))
        first = next(events)
        for record in ijson.items(ijson.parse(chain([first], events)), "item" if first[0] == "start_array" else ""):
            pending = 0
            yield record

    def _parquet(self) -> Iterator[Any]:
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(self._file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256):
            yield from batch.to_pylist()

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Name this reader's place in any failure to read on."""
        with hub_errors(f"read {self.source.name}") if self.source.name.startswith(HUB) else nullcontext():
            try:
                yield
            except (BadRecord, ijson.JSONError, ValueError, EOFError, OSError, zlib.error) as error:
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                raise WaggleError(f"{self.where}: {cause}. Correct the file, or leave it out.") from error


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord("it is not UTF-8 text; save it as UTF-8") from error
    return text
