"""Shuffling a split of any size on disk, and writing it as shards.

1. `PartitionTask` cuts cells into rows, gives each row a key, and writes them to spill files.
   A spill file is an Arrow file with one section for each range of keys.
2. `RepartitionTask` splits those ranges further, if the split is too large for one pass.
3. `ShardTask` sorts each of the final ranges, called buckets, in memory and writes its shards.

A row's key depends only on its position in the input.
So neither the pieces, the buckets nor the workers change a byte of the result.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray

from template.data.output import holds, put_blob
from template.data.paths import AnyPath, open_to_read, open_to_write, remove
from template.data.prepare.rows import CELL_BYTES, Cells, flags_of, tokens_of
from template.data.prepare.workers import StageRunner, StageTask, key_of
from template.data.shards import STARTS, TRAINED, encode_joined, rows_in_a_shard
from template.protocol import Shard

SCHEMA = pyarrow.schema([("key", pyarrow.uint64()), ("cells", pyarrow.large_list(pyarrow.uint32()))])
MOST_SECTIONS = 256
REMOTE_READS = 16  # at once

Rows = Any  # an Arrow table of SCHEMA
LEAST_BUCKET = 1 << 21  # tokens, which one worker holds at once
MOST_BUCKET = 1 << 26
BUCKETS = 4096  # about so many, within those limits
BUCKETS_IN_A_TASK = 4  # of writing shards. The one at each end is read by the next task too.
T = TypeVar("T")


def keyed_rows(cells: Cells, starts: NDArray[np.int64], first: int) -> Rows:
    """The rows that begin at `starts`. A row's key is a hash of its number in the split, counted from `first`."""
    hashes = b"".join(hashlib.sha256(number.to_bytes(8)).digest()[:8] for number in range(first, first + len(starts)))
    rows = pyarrow.LargeListArray.from_arrays(np.append(starts, len(cells)), cells)
    return pyarrow.table([np.frombuffer(hashes, ">u8").astype(np.uint64), rows], schema=SCHEMA)


@dataclass(frozen=True)
class Fanout:
    """The shuffle's shape: each of `levels` passes splits a range of keys into `width` ranges."""

    width: int
    levels: int

    @classmethod
    def into(cls, buckets: int) -> Self:
        levels = max(1, math.ceil(math.log(buckets, MOST_SECTIONS)))
        return cls(math.ceil(buckets ** (1 / levels)), levels)

    def sections(self, keys: NDArray[np.uint64], level: int) -> NDArray[np.int64]:
        buckets = (keys >> np.uint64(32)) * np.uint64(self.width**self.levels) >> np.uint64(32)
        in_a_section: int = self.width ** (self.levels - 1 - level)
        return buckets.astype(np.int64) // in_a_section % self.width


@dataclass(frozen=True)
class SpillFile:
    """What a spill file holds."""

    name: str
    tokens: int
    rows: list[int]  # in each section


def write_spill(folder: AnyPath, name: str, rows: Rows, fanout: Fanout, level: int) -> SpillFile:
    """Write rows to a spill file, in one section for each range of keys. Within a section they keep their order."""
    sections = fanout.sections(rows["key"].to_numpy(), level)
    sizes = np.bincount(sections, minlength=fanout.width)
    whole = pyarrow.record_batch([column.combine_chunks() for column in rows.columns], schema=SCHEMA)
    with open_to_write(folder / name) as file, pyarrow.ipc.new_file(file, SCHEMA) as spill:
        for chosen in np.split(np.argsort(sections, kind="stable"), np.cumsum(sizes)[:-1]):
            spill.write_batch(whole.take(chosen))
    return SpillFile(name, len(whole["cells"].flatten()), sizes.tolist())


def read_section(folder: AnyPath, names: Sequence[str], section: int) -> Rows:
    """The rows in one section of each of the named spill files, in the files' order."""

    def read(name: str) -> Any:
        with open_to_read(folder / name, ahead=False) as file:
            return pyarrow.ipc.open_file(file).get_batch(section)

    with ThreadPoolExecutor(1 if isinstance(folder, Path) else REMOTE_READS) as pool:
        return pyarrow.Table.from_batches(list(pool.map(read, names)), SCHEMA)


@dataclass(frozen=True)
class CellFile:
    """A span of one piece's cells."""

    file: AnyPath
    span: range
    rows: int = 0  # if they are answers

    def read(self, span: range) -> Cells:
        with open_to_read(self.file, ahead=False) as file:
            file.seek(CELL_BYTES * span.start)
            return np.frombuffer(file.read(CELL_BYTES * len(span)), "<u4", len(span))


@dataclass(frozen=True)
class PartitionTask(StageTask[list[SpillFile]]):
    """The first pass: makes rows of some cells, numbers them from `first`, and writes them to spill files."""

    RESULT = list[SpillFile]
    files: Sequence[CellFile]
    first: int
    length: int | None  # to which running text is cut; None for answers, which are rows already
    spill_tokens: int
    fanout: Fanout
    folder: AnyPath

    @property
    def key(self) -> str:
        return key_of("deal", self.first, self.length)

    @property
    def weight(self) -> int:
        return sum(len(file.span) for file in self.files)

    def written(self, result: list[SpillFile]) -> list[AnyPath]:
        return [self.folder / spill.name for spill in result]

    def _packed(self, length: int) -> Iterator[Rows]:
        """Cut running text into rows of `length`. A row with no token to train is left out."""
        cells = np.concatenate([file.read(file.span) for file in self.files])
        starts = np.arange(0, len(cells), length)
        trained = flags_of(cells) == TRAINED
        trained[starts] = False
        rows = keyed_rows(cells, starts, self.first)
        useful = np.logical_or.reduceat(trained, starts)
        yield rows if useful.all() else rows.filter(pyarrow.array(useful))

    def _answers(self) -> Iterator[Rows]:
        """Read rows of answers. A row's first token is the only one that starts a document."""
        number = self.first
        cells = np.empty(0, np.uint32)
        for file in self.files:
            for at in range(0, len(file.span), self.spill_tokens):
                cells = np.concatenate([cells, file.read(file.span[at : at + self.spill_tokens])])
                if len(cells) >= self.spill_tokens:
                    starts = np.flatnonzero(flags_of(cells) & STARTS)  # the last row may not be whole yet
                    yield keyed_rows(cells[: starts[-1]], starts[:-1], number)
                    number += len(starts) - 1
                    cells = cells[starts[-1] :]
        yield keyed_rows(cells, np.flatnonzero(flags_of(cells) & STARTS), number)

    def run(self) -> list[SpillFile]:
        tables = self._packed(self.length) if self.length else self._answers()
        return [write_spill(self.folder, f"{self.key}-{at}", rows, self.fanout, 0) for at, rows in enumerate(tables)]


def _text_batches(files: Sequence[CellFile], tokens: int) -> Iterator[list[CellFile]]:
    """The files as one stream, in batches of so many tokens. So a row may span pieces, and files."""
    batch: list[CellFile] = []
    room = tokens
    for file in files:
        span = file.span
        while span:
            batch.append(CellFile(file.file, span[:room]))
            span = span[room:]
            room -= len(batch[-1].span)
            if not room:
                yield batch
                batch = []
                room = tokens
    if batch:
        yield batch


def _groups(items: Iterable[T], size: Callable[[T], float], enough: int) -> Iterator[list[T]]:
    group: list[T] = []
    total = 0.0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= enough:
            yield group
            group = []
            total = 0
    if group:
        yield group


@dataclass(frozen=True)
class RepartitionTask(StageTask[SpillFile]):
    """A later pass: one section of some spill files becomes a new spill file, with finer sections."""

    RESULT = SpillFile
    spills: Sequence[str]
    section: int
    fanout: Fanout
    level: int
    folder: AnyPath

    @property
    def key(self) -> str:
        return key_of("part", self.spills, self.section)

    @property
    def weight(self) -> int:
        return 1

    def written(self, result: SpillFile) -> list[AnyPath]:
        return [self.folder / str(self.level) / result.name]

    def run(self) -> SpillFile:
        rows = read_section(self.folder / str(self.level - 1), self.spills, self.section)
        return write_spill(self.folder / str(self.level), self.key, rows, self.fanout, self.level)


@dataclass(frozen=True)
class KeyRange:
    """A bucket: one range of keys, whose rows fit in memory."""

    spills: Sequence[str]
    section: int
    rows: int


@dataclass(frozen=True)
class ShardTask(StageTask[list[Shard]]):
    """Writes `rows` of the shuffled split. They lie in `buckets`, after their first `skip`."""

    RESULT = list[Shard]
    rows: range
    buckets: Sequence[KeyRange]
    skip: int
    shard_rows: int
    folder: AnyPath
    staged: AnyPath

    @property
    def key(self) -> str:
        return key_of("shard", str(self.folder), self.rows, self.shard_rows, str(self.staged))

    @property
    def weight(self) -> int:
        return len(self.rows)

    def accepts(self, kept: list[Shard]) -> bool:
        return all(holds(self.staged, shard) for shard in kept)

    def _shard(self, rows: Rows) -> Shard:
        lists = rows["cells"].combine_chunks()
        cells = lists.flatten().to_numpy()
        data = encode_joined(tokens_of(cells), flags_of(cells), lists.value_lengths().to_numpy())
        return Shard(**put_blob(self.staged, data).model_dump(), rows=len(rows))

    def run(self) -> list[Shard]:
        shards = []
        skip = self.skip
        left = len(self.rows)
        waiting = SCHEMA.empty_table()
        for bucket in self.buckets:
            rows = read_section(self.folder, bucket.spills, bucket.section)
            order = pyarrow.compute.sort_indices(rows["key"])[skip : skip + left]  # a stable sort
            waiting = pyarrow.concat_tables([waiting, rows.take(order)])
            skip = 0
            left -= len(order)
            while len(waiting) >= (self.shard_rows if left else 1):
                shards.append(self._shard(waiting[: self.shard_rows]))
                waiting = waiting[self.shard_rows :]
        return shards


class ShuffledSplit:
    """One split, in buckets. Making it runs the shuffle's passes, in `folder`."""

    def __init__(
        self, text: Sequence[CellFile], answers: Sequence[CellFile], length: int, runner: StageRunner, folder: AnyPath
    ) -> None:
        self._length = length
        self._runner = runner
        self._folder = folder
        tokens = sum(len(file.span) for file in (*text, *answers))
        self._bucket_tokens = min(MOST_BUCKET, max(LEAST_BUCKET, length, tokens // BUCKETS))
        self._fanout = Fanout.into(max(1, math.ceil(tokens / self._bucket_tokens)))
        spilled = runner.run("Shuffling", self._partition_tasks(text, answers), tokens, folder)
        ranges = [list(chain.from_iterable(spilled))]  # the spill files of each range of keys
        self.tokens = sum(spill.tokens for spill in ranges[0])
        for level in range(1, self._fanout.levels):
            ranges = self._repartitioned(ranges, level)
            remove(folder / str(level - 1))
        self._buckets = [bucket for spills in ranges for bucket in self._buckets_of(spills) if bucket.rows]
        self._starts = [0, *accumulate(bucket.rows for bucket in self._buckets)]
        self.rows = self._starts[-1]

    def _partition_tasks(self, text: Sequence[CellFile], answers: Sequence[CellFile]) -> Iterator[PartitionTask]:
        same = (self._bucket_tokens, self._fanout, self._folder / "0")
        number = 0
        for files in _text_batches(text, self._bucket_tokens // self._length * self._length):
            yield (task := PartitionTask(files, number, self._length, *same))
            number += math.ceil(task.weight / self._length)
        for files in _groups(answers, lambda file: len(file.span), self._bucket_tokens):
            yield PartitionTask(files, number, None, *same)
            number += sum(file.rows for file in files)

    def _repartitioned(self, ranges: list[list[SpillFile]], level: int) -> list[list[SpillFile]]:
        fanout = self._fanout
        tasks: list[tuple[int, RepartitionTask]] = []  # each with the finer range that it adds a spill file to
        for at, spills in enumerate(ranges):
            for group in _groups(spills, lambda spill: spill.tokens / fanout.width, self._bucket_tokens):
                names = [spill.name for spill in group]
                tasks += [
                    (at * fanout.width + n, RepartitionTask(names, n, fanout, level, self._folder))
                    for n in range(fanout.width)
                ]
        finer: list[list[SpillFile]] = [[] for _ in range(len(ranges) * fanout.width)]
        made = self._runner.run(f"Shuffling, pass {level + 1}", (task for _, task in tasks), len(tasks), self._folder)
        for (at, _), spill in zip(tasks, made, strict=True):
            finer[at].append(spill)
        return finer

    def _buckets_of(self, spills: Sequence[SpillFile]) -> Iterator[KeyRange]:
        names = [spill.name for spill in spills]
        return (KeyRange(names, at, sum(spill.rows[at] for spill in spills)) for at in range(self._fanout.width))

    def _shard_task(self, rows: range, staged: AnyPath) -> ShardTask:
        first = bisect_right(self._starts, rows.start) - 1
        buckets = self._buckets[first : bisect_right(self._starts, rows[-1])]
        folder = self._folder / str(self._fanout.levels - 1)
        return ShardTask(rows, buckets, rows.start - self._starts[first], rows_in_a_shard(self._length), folder, staged)

    def shards(self, staged: AnyPath, work: AnyPath) -> Iterator[Shard]:
        """Write the split into `staged`. What has been written is noted in `work`."""
        size = rows_in_a_shard(self._length)
        step = size * math.ceil(BUCKETS_IN_A_TASK * self.rows / len(self._buckets) / size)
        tasks = (self._shard_task(range(at, min(self.rows, at + step)), staged) for at in range(0, self.rows, step))
        return chain.from_iterable(self._runner.run("Writing shards", tasks, self.rows, work))
