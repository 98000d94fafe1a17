"""Miners of unlike sizes. A size is the rows that an update claims, where the spec's batch and steps make 1."""

import math
from typing import Self

from pydantic import Field

from template.protocol import Record
from template.spec import Spec

SMALLEST_ALLOWED_FOR = 0.25  # a smaller claim is tested as one of this size is
LOUDNESS_POWER = -0.2  # an honest update of a small size moves predictions further, by about its size to this power


def _allowed_for(size: float) -> float:
    return min(1.0, max(SMALLEST_ALLOWED_FOR, size))


def step_length(size: float) -> float:
    """Of the spec's step, for the test of gain. A small update is mostly noise, and the whole step would overshoot."""
    return math.sqrt(_allowed_for(size))


def usual_loudness(size: float) -> float:
    return float(_allowed_for(size) ** LOUDNESS_POWER)


class Scale(Record):
    """How work turns into compute, in a run that pays for compute. A stock miner has 1 of each.

    Work grows as the root of compute. Past the stock batch, more rows add less to it, and `power` makes up for that.
    """

    stock_rows: int = Field(ge=1)
    power: float = Field(ge=2)

    @classmethod
    def of(cls, spec: Spec) -> Self | None:
        """None if the spec pays for work, as release 0.1.0 did."""
        if spec.scoring.pay == "work":
            return None
        return cls(stock_rows=spec.inner.steps * spec.inner.batch, power=spec.scoring.work_power)

    def compute_for(self, work: float) -> float:
        return float(work**self.power if work > 1 else max(0.0, work) ** 2)

    def work_for(self, compute: float) -> float:
        return float(compute ** (1 / self.power) if compute > 1 else math.sqrt(compute))


def size_of(claimed: int, scale: Scale | None) -> float:
    """With no scale, all updates are treated alike."""
    return max(1, claimed) / scale.stock_rows if scale else 1.0
