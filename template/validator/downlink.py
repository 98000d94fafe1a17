"""A validator's downlink: how many updates it carries at once, and whether a slow one is the miner's fault.

Nothing here reads a clock or a socket. `Downlink.tick` is told how much time has passed.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

FEW = 4  # updates at once, unless it takes more to fill the link
MOST = 64
GROWTH = 1.25
FULL = 0.75  # of the best rate seen, from which the link counts as full
MOST_PATIENCE = 2.0  # seconds for which a silent miner keeps its place
MOST_INTERVAL = 5.0  # seconds over which a rate is measured


class Transfer:
    """One update of `size` bytes on its way. A miner has `seconds` to send it, counted only while the link has room.

    `count` gives the bytes that have come from its miner so far.
    """

    def __init__(self, size: int, seconds: float, count: Callable[[], int]) -> None:
        self.size = size
        self.seconds = seconds
        self.received = 0
        self.paused_for = 0.0
        self.silent_for = math.inf  # seconds since its last bytes
        self._count = count
        self._counted_before = count()
        self._in_parts = 0
        self._had_room_for = 0.0
        self._most_patience = min(MOST_PATIENCE, seconds / 4)
        self._patience = self._most_patience  # time drains it, and bytes fill it again
        self._placed = asyncio.Event()
        self._placed.set()
        self._timeout: asyncio.Timeout | None = None

    @property
    def stalled(self) -> bool:
        """It comes at under half the pace that it needs. It is still listened to, but holds no place."""
        return self._patience <= 0

    @property
    def placed(self) -> bool:
        return self._placed.is_set()

    @property
    def overdue(self) -> bool:
        return self._had_room_for >= self.seconds

    def place(self, placed: bool) -> None:
        if placed:
            self._placed.set()
        else:
            self._placed.clear()

    async def turn(self) -> None:
        """Return when another part may be asked for."""
        await self._placed.wait()

    def got_part(self, size: int) -> None:
        """One that came from a bucket is not in `count`."""
        self._in_parts += size

    def take_news(self) -> int:
        """The bytes that have come since the last call."""
        new = max(0, min(self.size, max(self._in_parts, self._count() - self._counted_before)) - self.received)
        self.received += new
        return new

    def pass_time(self, seconds: float, room: float, new: int) -> None:
        """`room` is from 0, for a link that had none for it, to 1. `new` bytes came in that time."""
        self.silent_for = 0.0 if new else self.silent_for + seconds
        if not self.placed:
            self.paused_for += seconds
            return
        self._had_room_for += seconds * room
        earned = 2 * self.seconds * new / self.size
        self._patience = max(0.0, min(self._most_patience, self._patience + earned - seconds * room))
        if self.overdue and self._timeout is not None and self._timeout.when() is None:
            self._timeout.reschedule(0)

    @asynccontextmanager
    async def timed(self) -> AsyncIterator[None]:
        """The block ends with TimeoutError once the transfer is overdue."""
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        finally:
            self._timeout = None


class Downlink:
    """Finds how many transfers fill the link, and gives those places to the earliest that are not stalled.

    It keeps its rate from round to round. Its width starts afresh, so that one bad round cannot spoil the next.
    """

    def __init__(self) -> None:
        self.rate = math.inf  # bytes a second: the best that it has been seen to carry
        self.begin_round(1, 1.0)

    def begin_round(self, size: int, seconds: float) -> None:
        """An update has `size` bytes, and a miner `seconds` to send it."""
        self.width = FEW
        self.tick_seconds = min(0.25, seconds / 32)
        self._size = size
        self._least_rate = size / seconds
        self._interval = min(MOST_INTERVAL, seconds / 6)
        self._now = 0.0
        self._bytes = 0
        self._busy_for = 0.0
        self._recent = deque([(0.0, 0)])  # times, and the bytes that had come by then
        self._flow = 0.0  # the rate over the last interval
        self._best = 0.0  # of the intervals that have been reviewed
        self._reviewed_at = 0.0
        self._trying = 0  # places that are given whatever the rate, while more transfers keep raising it

    def _measure(self, seconds: float, new: int) -> None:
        self._now += seconds
        self._bytes += new
        self._recent.append((self._now, self._bytes))
        while self._recent[1][0] <= self._now - self._interval:
            self._recent.popleft()
        since, before = self._recent[0]
        self._flow = (self._bytes - before) / max(self._interval, self._now - since)

    def _sharing(self, transfers: Sequence[Transfer]) -> int:
        """Those that hold a place, and any other that takes some of the link all the same."""
        return sum((each.placed and not each.stalled) or each.silent_for < self._interval for each in transfers)

    @property
    def _is_full(self) -> bool:
        return self._flow > FULL * self._best

    def _room(self, sharing: int) -> float:
        """1 if a transfer could have had twice the rate that it needs, by its fair share or by what lay idle."""
        if self._flow < self._least_rate / 16:  # a link that carries nothing holds no one up
            return 1.0
        fair_share = max(self._best, self._flow) / max(1, sharing)
        return min(1.0, max(fair_share, FULL * self._best - self._flow) / (2 * self._least_rate))

    def tick(self, seconds: float, transfers: Sequence[Transfer], crowded: bool) -> None:
        """Account for the `seconds` since the last call. It is `crowded` if others are waiting for a place."""
        news = [transfer.take_news() for transfer in transfers]
        sharing = self._sharing(transfers)
        self._measure(seconds, sum(news))
        self._busy_for += seconds * any(each.placed and not each.stalled for each in transfers)
        room = self._room(sharing)
        for transfer, new in zip(transfers, news, strict=True):
            # A long gap means that this process was frozen or starved, which is no miner's fault.
            transfer.pass_time(min(seconds, 4 * self.tick_seconds), room, new)
        if self._now >= self._reviewed_at + self._interval:
            self._review(sharing, crowded and sharing >= self.width)
        if self._bytes >= self._size or self._best:
            self.rate = max(self._best, self._bytes / max(self._busy_for, 1e-6))

    def _review(self, sharing: int, crowded: bool) -> None:
        """Widen while that brings more, or while the link is not full. Narrow once it is."""
        brought_more = self._flow > self._best * (1 + 0.5 / self.width)
        if crowded and (brought_more or not self._is_full):
            self.width = min(MOST, math.ceil(GROWTH * self.width))
        elif self._is_full and not brought_more:
            self.width = max(FEW, math.floor(self.width / GROWTH))
        self._trying = math.ceil(GROWTH * sharing) if brought_more else 0  # slow miners look like a slow link
        self._best = max(self._best, self._flow)
        self._reviewed_at = self._now

    def deal(self, transfers: Sequence[Transfer], seconds: float) -> bool:
        """Give places, in order, to as many as can arrive within `seconds`. Returns whether one more could."""
        places = 0
        due = 0  # bytes

        def fits(left: int) -> bool:
            return places < self.width and (places < self._trying or (due + left) / self.rate <= seconds)

        for transfer in transfers:
            left = transfer.size - transfer.received
            transfer.place(transfer.stalled or not places or fits(left))
            if not transfer.stalled:
                places += 1
                due += left
        # On a full link a stall may be the link's doing, and each one that was replaced would stall more.
        if self._is_full and self._sharing(transfers) >= self.width:
            return False
        return fits(self._size) or not (places or self._bytes)
