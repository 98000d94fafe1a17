"""One round's deadlines in seconds, and how many updates fit before them."""

import time
from dataclasses import dataclass
from typing import Any, Self

from template.chain.client import Chain
from template.consensus import Round
from template.validator.costs import SEAL_MARGIN, Costs

REFERENCE_MARGIN = 1.2  # on the time that is kept back for the next reference
INSTANT = 1e-6  # seconds, in place of a timing of zero


class Countdown:
    """Calling it tells whether its seconds have passed. A copy in another process has the time that was left."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def __call__(self) -> bool:
        return time.monotonic() >= self._end

    def __reduce__(self) -> tuple[Any, ...]:
        return Countdown, (self._end - time.monotonic(),)


@dataclass(frozen=True)
class BlockClock:
    """When later blocks will be final, if none comes sooner than its time."""

    block: int
    final_at: float  # by `time.monotonic`
    block_time: float

    @classmethod
    async def waiting_for(cls, chain: Chain, block: int) -> Self:
        """Wait for it. One who did not see a block arrive must take the next to be due at once."""
        in_time = await chain.block() < block
        await chain.wait_for(block)
        now = time.monotonic()
        return cls(await chain.block() + (not in_time), now, chain.block_time)

    def seconds_until(self, block: int) -> float:
        return self.final_at + (block - self.block) * self.block_time - time.monotonic()


@dataclass(frozen=True)
class Load:
    """How many of a round's updates are at each stage."""

    tested: int = 0
    untested: int = 0  # they have arrived, or are being tested
    owed: int = 0  # of those tested, whose work is yet to be measured
    opening: float = 0.0  # seconds until the reference has been measured, and tests can begin


@dataclass(frozen=True)
class Budget:
    """There are two deadlines. Tests must end by the cut-off, and all else in time to train the next reference."""

    costs: Costs
    clock: BlockClock
    round_: Round
    lanes: int = 1

    def until_the_cut_off(self, members: float) -> float:
        """Seconds, with that many updates to average. One test is kept back too, for a pass that is under way."""
        kept = self.costs.sealing(members, self.clock.block_time) + self.costs.test.mean
        return self.clock.seconds_until(self.round_.last_call) - kept

    def until_the_books_close(self) -> float:
        """The next reference may have the whole training phase, but no more."""
        round_ = self.round_
        training = (round_.commit - round_.start) * self.clock.block_time
        kept = self.costs.closing.mean + min(training, REFERENCE_MARGIN * self.costs.reference.mean)
        return self.clock.seconds_until(round_.end) + training - kept

    def may_try_another_step(self, members: int) -> bool:
        attempt = self.costs.deciding.mean + self.costs.publishing.most + members * self.costs.member.mean
        return self.clock.seconds_until(self.round_.last_call) > attempt

    def room_before_the_seal(self, load: Load) -> float:
        """For how many more updates the device has time."""
        each = self.costs.test.mean / self.lanes + SEAL_MARGIN * self.costs.member.mean
        return (self.until_the_cut_off(load.tested) - load.opening) / max(each, INSTANT) - load.untested

    def room_in_the_round(self, load: Load, *, sealed: bool = False, overdraft: float = 0.0) -> float:
        """The same, for all their measurements. `overdraft` is seconds more."""
        costs = self.costs
        sealing = 0.0 if sealed else costs.deciding.mean + (load.tested + load.untested) * costs.member.mean
        on_each_lane = self.until_the_books_close() + overdraft - sealing - load.opening
        seconds = on_each_lane * self.lanes - load.owed * costs.work.mean
        return seconds / max(costs.whole.mean, INSTANT) - load.untested

    def room(self, load: Load) -> float:
        return min(self.room_before_the_seal(load), self.room_in_the_round(load))

    def seconds_to_fetch(self, load: Load) -> float:
        """In which an update must arrive if it is to be tested before the seal."""
        return self.until_the_cut_off(load.tested + load.untested + 1) - self.costs.test.mean

    @classmethod
    def at_the_deadline(cls, costs: Costs, round_: Round, block_time: float, lanes: int) -> Self:
        """As it would stand if the commit deadline were now."""
        return cls(costs, BlockClock(round_.commit, time.monotonic(), block_time), round_, lanes)


def overrun_blocks(round_: Round) -> int:
    """By which a validator's own work may run past a commit deadline: a third of the time to screen."""
    return (round_.last_call - round_.commit) // 3
