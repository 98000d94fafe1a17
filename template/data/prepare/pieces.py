"""Cutting the input into pieces, each of which one worker tokenizes. The cuts change no byte of the data."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain, count

import pyarrow

from template.data.paths import AnyPath, open_to_read, open_to_write
from template.data.prepare.columnar import row_groups
from template.data.prepare.examples import KINDS, Broken, Example, RecordParser
from template.data.prepare.formats import DEFAULT_ENCODING
from template.data.prepare.reader import Reader, naming_failures
from template.data.prepare.sources import Source
from template.data.prepare.workers import StageRunner, StageTask, key_of
from template.errors import WaggleError

LEAST_PIECE = 4 << 20  # bytes of input
MOST_PIECE = 1 << 30
PIECES = 1024  # about so many, within those limits
COARSEST_GROUP = 4  # pieces' worth in one row group of Parquet, beyond which the file is unpacked

Where = Callable[[], str]  # the file and line of the example that came with it, until the next is taken


def refusal(where: str, broken: Broken) -> WaggleError:
    return WaggleError(f"{where}: {broken.reason}. Correct it, or pass --skip-bad.")


def _terms(source: Source) -> tuple[object, ...]:
    return source.identity, source.size, source.stamp, source.format, source.given_format, source.encoding


@dataclass(frozen=True)
class FileSpan:
    """A whole file, or a span of one that a Reader can seek to."""

    source: Source
    size: int
    span: range | None = None

    @property
    def terms(self) -> object:
        return _terms(self.source), self.span

    def examples(self, parser: RecordParser) -> Iterator[tuple[Example, Where]]:
        with naming_failures(self.source, lambda: self.source.name):
            raw = self.source.open()
        with raw:
            reader = Reader(self.source, raw, self.span)
            for example in parser.examples(reader):
                yield example, lambda: reader.where

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around its reading. If the file has changed, that is the cause of whatever else went wrong."""
        try:
            yield
        except WaggleError:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        with naming_failures(self.source, lambda: self.source.name):
            self.source.check_unchanged()


@dataclass(frozen=True)
class UnpackedFile:
    """Examples from a large file that can be read only from its start. They wait in the scratch folder."""

    file: AnyPath
    size: int  # its share of that file

    @property
    def terms(self) -> object:
        return self.file.name

    def examples(self, parser: RecordParser) -> Iterator[tuple[Example, Where]]:
        with open_to_read(self.file) as raw:
            for line in TextIOWrapper(pyarrow.CompressedInputStream(raw, "zstd"), "ascii"):
                kind, fields, where = json.loads(line)
                yield KINDS[kind](**fields), where.__str__

    def unchanged(self) -> AbstractContextManager[None]:
        return nullcontext()


Piece = Sequence[FileSpan | UnpackedFile]


@dataclass(frozen=True)
class Cuts:
    """How a large file is cut: at these row groups, or into so many unpacked files."""

    groups: list[int]
    files: int = 0


@dataclass(frozen=True)
class CutTask(StageTask[Cuts]):
    """Makes one large file ready for several workers."""

    RESULT = Cuts
    source: Source
    parser: RecordParser
    piece_bytes: int
    skip_bad: bool
    scratch: AnyPath

    @property
    def key(self) -> str:
        return key_of("cut", _terms(self.source), self.parser, self.piece_bytes)

    @property
    def weight(self) -> int:
        return self.source.size

    def _file(self, number: int) -> AnyPath:
        return self.scratch / "unpacked" / f"{self.key}-{number}"

    def _group_cuts(self) -> list[int]:
        """The row groups at which to cut a Parquet file. Empty for other files, and if the groups are too large."""
        if self.source.format != "parquet" or self.source.packed:
            return []
        with naming_failures(self.source, lambda: self.source.name), self.source.open() as raw:
            groups = len(row_groups(raw))
        if groups * COARSEST_GROUP * self.piece_bytes < self.source.size:
            return []
        return [*range(0, groups, max(1, groups * self.piece_bytes // self.source.size)), groups]

    def _lines(self) -> Iterator[bytes]:
        whole = FileSpan(self.source, self.source.size)
        with whole.unchanged():
            for example, where in whole.examples(self.parser):
                if isinstance(example, Broken) and not self.skip_bad:
                    raise refusal(where(), example)
                yield f"{json.dumps([type(example).__name__, vars(example), where()])}\n".encode()

    def written(self, result: Cuts) -> list[AnyPath]:
        return list(map(self._file, range(result.files)))

    def run(self) -> Cuts:
        if groups := self._group_cuts():
            return Cuts(groups)
        lines = self._lines()
        for number in count():
            if (first := next(lines, None)) is None:
                return Cuts([], number)
            with open_to_write(self._file(number)) as raw, pyarrow.CompressedOutputStream(raw, "zstd") as file:
                size = 0
                for line in chain([first], lines):
                    if (size := size + file.write(line)) >= self.piece_bytes:
                        break
        raise AssertionError

    def pieces(self, cuts: Cuts) -> list[Piece]:
        size = self.source.size
        if spans := list(map(range, cuts.groups, cuts.groups[1:])):
            return [[FileSpan(self.source, size * len(span) // cuts.groups[-1], span)] for span in spans]
        return [[UnpackedFile(self._file(number), size // cuts.files)] for number in range(cuts.files)]


def piece_bytes_for(sources: Iterable[Source]) -> int:
    """The size of a piece. It is a power of two, so it seldom changes when a file is corrected or left out."""
    wanted = sum(source.size for source in sources) // PIECES
    return min(MOST_PIECE, max(LEAST_PIECE, 1 << wanted.bit_length()))


def _has_lines(source: Source) -> bool:
    return source.format == "jsonl" and not source.packed and source.encoding == DEFAULT_ENCODING


def _ends_a_piece(source: Source, gathered: int, piece_bytes: int) -> bool:
    """Whether a piece of small files ends after `source`.

    Some file names always end one, so a change to one file moves the cuts only as far as the next such name.
    """
    by_its_name = zlib.crc32(source.identity.encode(errors="replace")) < (source.size << 32) // (4 * piece_bytes)
    return gathered >= piece_bytes or (by_its_name and 4 * gathered >= piece_bytes)


def cut(
    sources: Sequence[Source],
    parser: RecordParser,
    piece_bytes: int,
    skip_bad: bool,
    runner: StageRunner,
    scratch: AnyPath,
) -> list[Piece]:
    """Group small files into pieces, and cut large ones into several."""
    large = [source for source in sources if source.size > piece_bytes and not _has_lines(source)]
    tasks = [CutTask(source, parser, piece_bytes, skip_bad, scratch) for source in large]
    results = runner.run("Unpacking", tasks, sum(task.weight for task in tasks), scratch) if tasks else []
    ready = iter([task.pieces(cuts) for task, cuts in zip(tasks, results, strict=True)])
    pieces: list[Piece] = []
    small: list[FileSpan] = []
    gathered = 0
    for source in sources:
        is_small = source.size <= piece_bytes
        if is_small:
            small.append(FileSpan(source, source.size))
            gathered += source.size
        if small and (not is_small or _ends_a_piece(source, gathered, piece_bytes)):
            pieces.append(small)
            small = []
            gathered = 0
        if not is_small and _has_lines(source):
            spans = (range(at, min(source.size, at + piece_bytes)) for at in range(0, source.size, piece_bytes))
            pieces += [[FileSpan(source, len(span), span)] for span in spans]
        elif not is_small:
            pieces += next(ready)
    return [*pieces, small] if small else pieces
