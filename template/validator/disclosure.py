"""Delayed receipts: each goes to its own miner at once, and to anyone, with its tally, once the delay is over."""

import asyncio
from dataclasses import dataclass, replace

from template.consensus import Calendar
from template.node.node import Node, surviving
from template.protocol import Tally
from template.storage.blobs import PUBLIC
from template.storage.delayed import DelayedRound, delayed_path, read_delayed


@dataclass(frozen=True)
class _Held:
    tally: Tally
    opens_in: int
    is_open: bool = False


class Disclosure:
    """Holds the delayed rounds. Each is served for `kept_rounds` after it has opened.

    All are closed at a start. Only the chain's height opens one, so no restart can do that early.
    """

    def __init__(self, node: Node, kept_rounds: int) -> None:
        self._node = node
        self._kept_rounds = kept_rounds
        self._held: dict[int, _Held] = {}  # by round
        for delayed in read_delayed(node.folder):
            self.hold(delayed)

    def hold(self, delayed: DelayedRound) -> None:
        self._held[delayed.tally.round] = _Held(delayed.tally, delayed.opens_in)
        self._node.server.offer_delayed(delayed.tally.round, delayed.receipts)

    async def open_what_is_due(self, calendar: Calendar) -> None:
        """Rounds go on when a run has ended or has no seals, so its last receipts open like any others."""
        if not self._held:
            return
        passed = calendar.last_deadline_by(self._node.chain.last_seen)
        with surviving("make delayed receipts public"):
            for number, held in list(self._held.items()):
                if held.opens_in <= passed and not held.is_open:
                    await self._open(number, held)
            self._drop_the_oldest(passed)

    async def _open(self, number: int, held: _Held) -> None:
        node = self._node
        node.server.open_delayed(number)
        node.publish([await asyncio.to_thread(node.blobs.put, held.tally.encode(), PUBLIC)])
        if self._held[number] is held:
            self._held[number] = replace(held, is_open=True)

    def _drop_the_oldest(self, passed: int) -> None:
        """The last of a run stay until later ones take their place."""
        newest = min(passed, max(held.opens_in for held in self._held.values()))
        for number, held in list(self._held.items()):
            if held.opens_in + self._kept_rounds <= newest:
                delayed_path(self._node.folder, number).unlink(missing_ok=True)
                self._node.server.forget_delayed(number)
                del self._held[number]
