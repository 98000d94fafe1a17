"""How much of a node's attention each peer may have."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache

from aiolimiter import AsyncLimiter


@dataclass(frozen=True)
class Allowance:
    """The streams and requests that one caller, or a group, may use."""

    streams: int  # at once
    rate: int  # requests a second


MEMBER = Allowance(32, 500)
STRANGER = Allowance(16, 20)
ALL_STRANGERS = Allowance(64, 200)  # a peer ID costs nothing, so they share this as well


class Gate:
    """Limits the streams and requests of each peer, and of all strangers together."""

    def __init__(self, is_member: Callable[[str], bool]) -> None:
        self._is_member = is_member
        self._open: Counter[str] = Counter()
        self._limiter = lru_cache(maxsize=8192)(lambda _, rate: AsyncLimiter(rate, 1))

    @asynccontextmanager
    async def entering(self, peer_id: str) -> AsyncIterator[bool]:
        """Whether the stream may go on. One that may holds its place until the block ends."""
        allowances = {peer_id: MEMBER} if self._is_member(peer_id) else {peer_id: STRANGER, "": ALL_STRANGERS}
        limiters = {name: self._limiter(name, allowance.rate) for name, allowance in allowances.items()}
        if not all(self._open[name] < a.streams and limiters[name].has_capacity() for name, a in allowances.items()):
            yield False
            return
        for limiter in limiters.values():
            await limiter.acquire()
        self._open += Counter(list(allowances))
        try:
            yield True
        finally:
            self._open -= Counter(list(allowances))
