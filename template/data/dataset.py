"""Prepared data: which rows a seed draws, and reading them from shards."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np

from template.data.shards import Row, decode_shard
from template.errors import BadMessage, WaggleError
from template.protocol import Blob, DataIndex, Shard, digest_of
from template.spec import Spec

INDEX_FILE = "index.json"
SHARD_FOLDER = "shards"
MIN_SHARDS = 4  # that a stream mixes

RowId = tuple[int, int]  # a training shard's place in the index, and a row's place in that shard


def shuffled(count: int, *seed: object) -> list[int]:
    """A permutation of `range(count)`. SHAKE-256 gives the same one on every machine and library version."""
    keys = hashlib.shake_256("/".join(map(str, seed)).encode()).digest(8 * count)
    order: list[int] = np.argsort(np.frombuffer(keys, dtype="<u8"), kind="stable").tolist()
    return order


class Dataset:
    """`read` returns a shard's bytes, and may block while it fetches them."""

    def __init__(self, index: DataIndex, read: Callable[[Blob], bytes]) -> None:
        self.index = index
        self.read = read
        self.train_rows = sum(shard.rows for shard in index.train)
        self._load = lru_cache(maxsize=64)(lambda shard: decode_shard(read(shard), shard.rows, index))

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open what `waggle data prepare` wrote. Raises WaggleError if it is missing or damaged."""
        again = "Make it with: waggle data prepare FILE... --out DIR"
        if not (folder / INDEX_FILE).is_file():
            raise WaggleError(f"{folder} is not a folder of prepared data: it has no {INDEX_FILE}. {again}")
        try:
            index = DataIndex.decode((folder / INDEX_FILE).read_bytes())
        except BadMessage as error:
            raise WaggleError(f"{folder / INDEX_FILE}: {error}. {again}") from error
        for shard in index.blobs:
            path = folder / SHARD_FOLDER / shard.digest
            if not path.is_file() or path.stat().st_size != shard.size:
                raise WaggleError(f"The shard {path} is missing or cut short. {again}")

        def read(shard: Blob) -> bytes:
            data = (folder / SHARD_FOLDER / shard.digest).read_bytes()
            if digest_of(data) != shard.digest:
                raise WaggleError(f"The shard {folder / SHARD_FOLDER / shard.digest} is damaged. {again}")
            return data

        return cls(index, read)

    def draw(self, count: int, *seed: object) -> list[RowId]:
        """`count` distinct training rows from a few shards. Rows were shuffled across shards, so it is a fair draw."""
        pool: list[RowId] = []
        for taken, place in enumerate(shuffled(len(self.index.train), "shards", *seed)):
            if taken >= MIN_SHARDS and len(pool) >= count:
                break
            pool += [(place, row) for row in range(self.index.train[place].rows)]
        return [pool[at] for at in shuffled(len(pool), "rows", *seed)[:count]]

    def stream(self, spec: Spec, block_hash: str, hotkey: str, round_number: int) -> list[RowId]:
        """A miner's rows for a round. It trains on a prefix of them."""
        return self.draw(spec.inner.max_rows, "stream", block_hash, hotkey, round_number)

    def epochs(self, seed: int, start: int, count: int) -> list[RowId]:
        """Rows `start` to `start + count` of an endless order that has each row once in each epoch."""
        ids: list[RowId] = []
        epoch, skip = divmod(start, self.train_rows)
        while len(ids) < count:
            places = shuffled(len(self.index.train), "epoch", seed, epoch)
            for at in range(0, len(places), MIN_SHARDS):
                sizes = {place: self.index.train[place].rows for place in places[at : at + MIN_SHARDS]}
                if skip < sum(sizes.values()) and len(ids) < count:
                    pool = [(place, row) for place, size in sizes.items() for row in range(size)]
                    ids += [pool[row] for row in shuffled(len(pool), "epoch", seed, epoch, at)[skip:]]
                skip = max(0, skip - sum(sizes.values()))
            epoch += 1
        return ids[:count]

    def rows(self, ids: Iterable[RowId]) -> list[Row]:
        return [self._load(self.index.train[place])[row] for place, row in ids]

    def held_out(self, shards: Sequence[Shard], count: int | None = None) -> list[Row]:
        """The first `count` rows of a held-out split."""
        return list(islice(chain.from_iterable(map(self._load, shards)), count))

    def check_fits(self, spec: Spec) -> None:
        """Work is told from rows that a miner has seen and rows that it has not, so most must be unseen."""
        needed = 10 * spec.inner.max_rows
        if self.train_rows < needed:
            raise WaggleError(
                f"The data has {self.train_rows:,} training rows, and the run needs {needed:,}: one miner may get at "
                "most a tenth of them in a round. Prepare more data, or lower inner.steps or inner.max_batch."
            )
