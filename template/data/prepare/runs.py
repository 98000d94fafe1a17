"""Rows on their way through the shuffle. A *run* is an Arrow file of them, with one section for each range of keys."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow
from numpy.typing import NDArray

from template.data.places import Place, reading, writing
from template.data.prepare.rows import Cells

SCHEMA = pyarrow.schema([("key", pyarrow.uint64()), ("cells", pyarrow.large_list(pyarrow.uint32()))])
MOST_SECTIONS = 256
REMOTE_READS = 16  # at once

Rows = Any  # an Arrow table of SCHEMA


def keyed(cells: Cells, starts: NDArray[np.int64], first: int) -> Rows:
    """The rows that begin at `starts`. Each one's key is a hash of its number in the whole split, from `first` on."""
    hashes = b"".join(hashlib.sha256(number.to_bytes(8)).digest()[:8] for number in range(first, first + len(starts)))
    rows = pyarrow.LargeListArray.from_arrays(np.append(starts, len(cells)), cells)
    return pyarrow.table([np.frombuffer(hashes, ">u8").astype(np.uint64), rows], schema=SCHEMA)


@dataclass(frozen=True)
class Fan:
    """Each of `levels` passes parts a range of keys into `width` ranges. Those of the last are the buckets."""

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
class Run:
    """What a run holds."""

    name: str
    tokens: int
    rows: list[int]  # in each section


def write_run(folder: Place, name: str, rows: Rows, fan: Fan, level: int) -> Run:
    """Within a section, rows keep their order."""
    sections = fan.sections(rows["key"].to_numpy(), level)
    sizes = np.bincount(sections, minlength=fan.width)
    whole = pyarrow.record_batch([column.combine_chunks() for column in rows.columns], schema=SCHEMA)
    with writing(folder / name) as file, pyarrow.ipc.new_file(file, SCHEMA) as run:
        for chosen in np.split(np.argsort(sections, kind="stable"), np.cumsum(sizes)[:-1]):
            run.write_batch(whole.take(chosen))
    return Run(name, len(whole["cells"].flatten()), sizes.tolist())


def read_section(folder: Place, names: Sequence[str], section: int) -> Rows:
    """That section of each run, in their order."""

    def read(name: str) -> Any:
        with reading(folder / name, ahead=False) as file:
            return pyarrow.ipc.open_file(file).get_batch(section)

    with ThreadPoolExecutor(1 if isinstance(folder, Path) else REMOTE_READS) as pool:
        return pyarrow.Table.from_batches(list(pool.map(read, names)), SCHEMA)
