"""What a validator gives to anyone: the figures of each round of its run, and the model."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from template.consensus import Round
from template.errors import BadMessage
from template.node.follower import Follower
from template.node.head import Head
from template.node.obstacles import MAY_PASS
from template.protocol import Charter, Chronicle, Manifest, Member, RoundFigures
from template.report.journal import EventReader
from template.swarm.giving import Giving


class Chronicler:
    """Making one opens both to strangers. The figures are those of the event log, so they outlast a restart."""

    def __init__(self, follower: Follower, offered: Callable[[], Charter | None]) -> None:
        self._follower = follower
        self._node = node = follower.node
        self._offered = offered
        self._events = EventReader(node.folder, "round")
        self._reading = threading.Lock()
        self._run: str | None = None  # of the rounds that have been read
        self._rounds: list[RoundFigures] = []
        node.server.tell_the_chronicle(self._chronicle)
        if node.settings.share_mbps:
            node.server.share_the_model(Giving(node.settings.share_mbps * 1e6 / 8, self._is_quiet))

    def _is_quiet(self) -> bool:
        """A validator's link has nothing to do while the miners train."""
        head = self._follower.head
        block = self._node.chain.last_seen
        return head.run.charter.ends or block < head.calendar.round_at(block).stop

    def _rows(self, member: Member, head: Head) -> int:
        """An update that only another validator has fetched counts as a stock miner's."""
        with suppress(BadMessage):
            return Manifest.decode(self._node.blobs.find(member.manifest) or b"").rows
        return head.run.spec.inner.steps * head.run.spec.inner.batch

    def _merged_tokens(self, head: Head) -> int:
        dataset = head.run.dataset
        row = fmean(map(len, dataset.held_out(dataset.index.validation[:1])))
        return round(row * sum(self._rows(member, head) for member in head.seal.roster))

    async def figures(self, round_: Round) -> dict[str, Any]:
        """For the round's event."""
        head = self._follower.head
        tokens = 0
        with suppress(*MAY_PASS):
            tokens = await asyncio.to_thread(self._merged_tokens, head) if head.seal.round == round_.number else 0
        return {"run": head.run.digest, "merged_tokens": tokens}

    def _take(self, event: dict[str, Any]) -> None:
        if event.get("run") != self._run:
            self._run = event.get("run")
            self._rounds = []
        with suppress(ValidationError, KeyError):  # an event of an earlier release, or a loss that is no number
            figures = RoundFigures(merged=len(event["roster"]), **event | {"tokens": event["merged_tokens"]})
            del self._rounds[self._place_of(figures.round) :]
            self._rounds.append(figures)

    def _place_of(self, number: int) -> int:
        return bisect_left(self._rounds, number, key=lambda figures: figures.round)

    def _chronicle(self, first: int) -> Chronicle:
        """For a worker thread."""
        run = self._follower.head.run
        with self._reading:
            for event in self._events.read_on():
                self._take(event)
            start = self._place_of(first)
            rounds = self._rounds[start : start + Chronicle.MOST_ROUNDS] if self._run == run.digest else []
        offered = self._offered()
        mirror = self._node.mirror
        waiting = offered.encode().decode() if offered and offered != run.charter else None
        return Chronicle(run=run.digest, rounds=rounds, waiting=waiting, bucket=mirror.url if mirror else None)
