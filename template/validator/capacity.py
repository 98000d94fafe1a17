"""How many updates a validator can test in a round, and what limits that."""

import math
import os
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from template.averaging.parts import Layout
from template.averaging.state import BYTES_PER_VALUE
from template.validator.budget import Budget, Load

SPARE_STATES = 3  # for which the disk keeps room: an anchor, a checkpoint and the best weights
TRIAL_BYTES = 16 << 20  # by which a disk is timed
MOST = 1 << 16  # updates, which no subnet has
SKIPPED = {
    "device": "the validator's device had no time for it",
    "link": "the validator's link had no time for it",
    "disk": "the validator's disk had no room for it",
    "spec": "the round had as many updates as the spec screens",
}


@dataclass(frozen=True)
class Disk:
    """The one that holds a validator's folder."""

    folder: Path
    rate: float  # bytes a second

    @classmethod
    def timed(cls, folder: Path) -> Self:
        data = os.urandom(TRIAL_BYTES)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            began = time.monotonic()
            file.write(data)
            os.fsync(file.fileno())
            return cls(folder, TRIAL_BYTES / (time.monotonic() - began))

    def room(self, layout: Layout) -> float:
        """For how many updates. A round takes at most half of what is free, so the next has some too."""
        free = shutil.disk_usage(self.folder).free - SPARE_STATES * BYTES_PER_VALUE * layout.size
        return free / 2 / layout.update_size


@dataclass(frozen=True)
class Capacity:
    """The updates that each thing allows in a round. `link` is None until some have been fetched."""

    device: int
    link: int | None
    disk: int
    spec: int

    @classmethod
    def of(cls, budget: Budget, layout: Layout, link_rate: float, disk: Disk, max_screened: int) -> Self:
        """`budget` is as it stands at a commit deadline."""

        def whole(count: float) -> int:
            return int(max(0, min(MOST, count)))

        room = budget.room(Load(opening=budget.costs.opening.mean))
        device = 1 if 0 < room < 1 else room  # a round's first test may take the time that is kept back
        per_byte_a_second = budget.seconds_to_fetch(Load()) / layout.update_size
        link = whole(link_rate * per_byte_a_second) if math.isfinite(link_rate) else None
        return cls(whole(device), link, whole(min(disk.room(layout), disk.rate * per_byte_a_second)), max_screened)

    @property
    def by_limit(self) -> dict[str, int]:
        return {name: count for name, count in asdict(self).items() if count is not None}

    @property
    def limit(self) -> str:
        return min(self.by_limit, key=self.by_limit.__getitem__)

    @property
    def updates(self) -> int:
        return self.by_limit[self.limit]

    @property
    def skip_reason(self) -> str:
        return f"{SKIPPED[self.limit]}, so its standing stays as it is"

    @property
    def fields(self) -> dict[str, Any]:
        """For a round's event."""
        return {"capacity": self.updates, "limit": self.limit, "capacity_by_limit": self.by_limit}

    def __str__(self) -> str:
        each = ", ".join(f"{name} {count}" for name, count in self.by_limit.items())
        return f"can test {self.updates} updates in a round, limited by the {self.limit} ({each})"
