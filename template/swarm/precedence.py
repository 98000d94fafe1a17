"""A miner's uplink during the reveal: its pay depends on the validators, so they go first."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from template.protocol import Manifest, Peer, digest_of


class Precedence:
    """Others get only as many parts as every validator is ahead of a pace that would end halfway through the reveal.

    It lasts for the reveal's `seconds`, and for as long again from when a validator first asks, which may be late.

    A part counts once it is asked for, so the lead is overstated by those in flight, and an update of no more parts
    than a peer has streams is not protected.
    """

    def __init__(self, manifest: bytes, validators: Iterable[Peer], seconds: float) -> None:
        parts = Manifest.decode(manifest).parts
        self._began = time.monotonic()
        self._seconds = seconds
        self._lasts = seconds
        self._parts = set(parts)
        self.first_parts = dict(zip([digest_of(manifest)], parts, strict=False))
        self._taken: dict[int | None, set[str]] = {}  # by each validator
        self._lent = 0  # parts sent to others
        self._changed = asyncio.Event()
        self.expect(validators)

    def expect(self, validators: Iterable[Peer]) -> None:
        self._taken = {peer.uid: set() for peer in validators} | self._taken
        self._changed.set()

    def end(self) -> None:
        self._seconds = 0
        self._lasts = 0
        self._changed.set()

    def _may_lend(self, spent: float) -> bool:
        taken = min(map(len, self._taken.values()), default=len(self._parts))
        if spent >= self._lasts or taken == len(self._parts):
            return True
        return taken - len(self._parts) * spent / (self._seconds / 2) >= self._lent + 1

    async def turn(self, uid: int | None, digest: str) -> None:
        """Return when that peer may be sent that blob."""
        if digest not in self._parts:
            return
        while uid not in self._taken and not self._may_lend(spent := time.monotonic() - self._began):
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._lasts - spent):
                    await self._changed.wait()
        if uid in self._taken:
            if self._seconds and not self._taken[uid]:
                self._lasts = time.monotonic() - self._began + self._seconds
            self._taken[uid].add(digest)
            self._changed.set()
        else:
            self._lent += 1
