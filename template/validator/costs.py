"""What each part of a validator's round has taken of late."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean, median_low

KEPT = 12  # timings of each kind
OUTLIER = 4  # times the median
SEAL_MARGIN = 1.5  # on the time that is kept back for the seal


class Timing:
    """The latest timings of one thing, in seconds. The `guess` stands in until there is one.

    One freeze, or a stall of the chain, must not shrink the next dozen rounds. So outliers are pulled in.
    """

    def __init__(self, guess: float = 0.0) -> None:
        self._guess = guess
        self._seconds: deque[float] = deque(maxlen=KEPT)

    def add(self, seconds: float) -> None:
        self._seconds.append(max(0.0, seconds))

    @contextmanager
    def timing(self) -> Iterator[None]:
        """A block that raises is not counted."""
        began = time.monotonic()
        yield
        self.add(time.monotonic() - began)

    def _usual(self) -> list[float]:
        seconds = list(self._seconds) or [self._guess]
        return [min(each, OUTLIER * median_low(seconds)) for each in seconds]

    @property
    def mean(self) -> float:
        return fmean(self._usual())

    @property
    def most(self) -> float:
        return max(self._usual())


@dataclass(frozen=True)
class Costs:
    """Those of an update are on one lane. A rehearsal gives a guess at each."""

    opening: Timing = field(default_factory=Timing)  # measuring the reference
    test: Timing = field(default_factory=Timing)  # what an update takes before the seal
    work: Timing = field(default_factory=Timing)  # measuring work that was owed
    whole: Timing = field(default_factory=Timing)  # what an update takes in all
    member: Timing = field(default_factory=Timing)  # adding one more update to the average
    deciding: Timing = field(default_factory=Timing)  # the rest of the average, the step and its check
    publishing: Timing = field(default_factory=Timing)  # building the seal and committing it, beyond one block
    reference: Timing = field(default_factory=Timing)  # training it, at the spec's batch
    closing: Timing = field(default_factory=Timing)  # the books

    def sealing(self, members: float, block_time: float) -> float:
        """The seconds to keep back. A member whose port is closed can cost half a block."""
        return SEAL_MARGIN * (self.deciding.most + self.publishing.most + members * self.member.mean) + block_time / 2

    def note_decision(self, seconds: float, members: int) -> None:
        """What took less than its members were thought to cost shows that they cost less."""
        if seconds < members * self.member.mean:
            self.member.add(seconds / members)
        self.deciding.add(seconds - members * self.member.mean)
