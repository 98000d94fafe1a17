"""How fast, and when, a node sends large things to strangers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

LEAST_WAIT = 0.5  # seconds, so that no caller is refused in a tight loop
LOOK_SECONDS = 0.05


class Giving:
    """One reply at a time, at `rate` bytes a second for all callers together, and only while `is_quiet`."""

    def __init__(self, rate: float, is_quiet: Callable[[], bool] = lambda: True) -> None:
        self._rate = rate
        self._is_quiet = is_quiet
        self._queue = asyncio.Lock()
        self._free_at = 0.0

    @asynccontextmanager
    async def turn(self, seconds: float) -> AsyncIterator[bool]:
        """Whether it came within that time. Callers take turns in the order in which they came."""
        async with AsyncExitStack() as stack:
            came = False
            with suppress(TimeoutError):
                async with asyncio.timeout(max(LEAST_WAIT, seconds)):
                    await stack.enter_async_context(self._queue)
                    while time.monotonic() < self._free_at or not self._is_quiet():
                        await asyncio.sleep(LOOK_SECONDS)
                    came = True
            yield came

    def count(self, size: int) -> None:
        self._free_at = time.monotonic() + size / self._rate
