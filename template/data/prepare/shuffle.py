"""Shuffling a split of any size by buckets on disk, and writing it as shards.

Rows end in the order of their keys, which depend only on their order in the input. So neither the pieces, the buckets
nor the workers change a byte of the result.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TypeVar

import pyarrow
import pyarrow.compute

from template.data.pages import put_blob
from template.data.places import Place, remove
from template.data.prepare.dealing import CellFile, Dealing, text_stretches
from template.data.prepare.rows import flags_of, tokens_of
from template.data.prepare.runs import SCHEMA, Fan, Rows, Run, read_section, write_run
from template.data.prepare.stages import Job, Stages, key_of
from template.data.shards import encode_joined, rows_in_a_shard
from template.protocol import Shard

LEAST_BUCKET = 1 << 21  # tokens, which one worker holds at once
MOST_BUCKET = 1 << 26
BUCKETS = 4096  # about so many, within those limits
BUCKETS_IN_A_TASK = 4  # of writing shards. The one at each end is read by the next task too.
T = TypeVar("T")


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
class Parting(Job[Run]):
    """A later pass: one section of some runs becomes a run, with finer sections."""

    RESULT = Run
    runs: Sequence[str]
    section: int
    fan: Fan
    level: int
    folder: Place

    @property
    def key(self) -> str:
        return key_of("part", self.runs, self.section)

    @property
    def weight(self) -> int:
        return 1

    def run(self) -> Run:
        rows = read_section(self.folder / str(self.level - 1), self.runs, self.section)
        return write_run(self.folder / str(self.level), self.key, rows, self.fan, self.level)


@dataclass(frozen=True)
class Bucket:
    """One range of keys, which fits in memory."""

    runs: Sequence[str]
    section: int
    rows: int


@dataclass(frozen=True)
class Sharding(Job[list[Shard]]):
    """Writes `rows` of the shuffled split. They lie in `buckets`, after their first `skip`."""

    RESULT = list[Shard]
    rows: range
    buckets: Sequence[Bucket]
    skip: int
    shard_rows: int
    folder: Place
    staged: Place

    @property
    def key(self) -> str:
        return key_of("shard", str(self.folder), self.rows, self.shard_rows, str(self.staged))

    @property
    def weight(self) -> int:
        return len(self.rows)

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
            rows = read_section(self.folder, bucket.runs, bucket.section)
            order = pyarrow.compute.sort_indices(rows["key"])[skip : skip + left]  # a stable sort
            waiting = pyarrow.concat_tables([waiting, rows.take(order)])
            skip = 0
            left -= len(order)
            while len(waiting) >= (self.shard_rows if left else 1):
                shards.append(self._shard(waiting[: self.shard_rows]))
                waiting = waiting[self.shard_rows :]
        return shards


class Shuffled:
    """One split, in buckets. Making it runs the shuffle's passes, in `folder`."""

    def __init__(
        self, text: Sequence[CellFile], answers: Sequence[CellFile], length: int, stages: Stages, folder: Place
    ) -> None:
        self._length = length
        self._stages = stages
        self._folder = folder
        tokens = sum(len(file.span) for file in (*text, *answers))
        self._bucket_tokens = min(MOST_BUCKET, max(LEAST_BUCKET, length, tokens // BUCKETS))
        self._fan = Fan.into(max(1, math.ceil(tokens / self._bucket_tokens)))
        dealt = stages.run("Shuffling", self._dealings(text, answers), tokens, folder)
        ranges = [list(chain.from_iterable(dealt))]  # the runs of each range of keys
        self.tokens = sum(run.tokens for run in ranges[0])
        for level in range(1, self._fan.levels):
            ranges = self._parted(ranges, level)
            remove(folder / str(level - 1))
        self._buckets = [bucket for runs in ranges for bucket in self._buckets_of(runs) if bucket.rows]
        self._starts = [0, *accumulate(bucket.rows for bucket in self._buckets)]
        self.rows = self._starts[-1]

    def _dealings(self, text: Sequence[CellFile], answers: Sequence[CellFile]) -> Iterator[Dealing]:
        same = (self._bucket_tokens, self._fan, self._folder / "0")
        number = 0
        for files in text_stretches(text, self._bucket_tokens // self._length * self._length):
            yield (dealing := Dealing(files, number, self._length, *same))
            number += math.ceil(dealing.weight / self._length)
        for files in _groups((file for file in answers if file.rows), lambda file: len(file.span), self._bucket_tokens):
            yield Dealing(files, number, None, *same)
            number += sum(file.rows for file in files)

    def _parted(self, ranges: list[list[Run]], level: int) -> list[list[Run]]:
        fan = self._fan
        jobs: list[tuple[int, Parting]] = []  # each with the finer range that it adds a run to
        for at, runs in enumerate(ranges):
            for group in _groups(runs, lambda run: run.tokens / fan.width, self._bucket_tokens):
                names = [run.name for run in group]
                jobs += [(at * fan.width + n, Parting(names, n, fan, level, self._folder)) for n in range(fan.width)]
        finer: list[list[Run]] = [[] for _ in range(len(ranges) * fan.width)]
        made = self._stages.run(f"Shuffling, pass {level + 1}", (job for _, job in jobs), len(jobs), self._folder)
        for (at, _), run in zip(jobs, made, strict=True):
            finer[at].append(run)
        return finer

    def _buckets_of(self, runs: Sequence[Run]) -> Iterator[Bucket]:
        names = [run.name for run in runs]
        return (Bucket(names, at, sum(run.rows[at] for run in runs)) for at in range(self._fan.width))

    def _sharding(self, rows: range, staged: Place) -> Sharding:
        first = bisect_right(self._starts, rows.start) - 1
        buckets = self._buckets[first : bisect_right(self._starts, rows[-1])]
        folder = self._folder / str(self._fan.levels - 1)
        return Sharding(rows, buckets, rows.start - self._starts[first], rows_in_a_shard(self._length), folder, staged)

    def shards(self, rows: range, staged: Place, work: Place) -> Iterator[Shard]:
        """Write those rows into `staged`. What has been written is noted in `work`."""
        size = rows_in_a_shard(self._length)
        step = size * math.ceil(BUCKETS_IN_A_TASK * self.rows / len(self._buckets) / size)
        jobs = (self._sharding(rows[at : at + step], staged) for at in range(0, len(rows), step))
        return chain.from_iterable(self._stages.run("Writing shards", jobs, len(rows), work))
