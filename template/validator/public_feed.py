"""What a validator gives to anyone: the figures of each round of its run, and the model."""

import asyncio
import math
import threading
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from template.chain.client import Chain
from template.consensus import Round
from template.data.dataset import sample_rows
from template.errors import BadMessage
from template.node.health import MAY_PASS
from template.node.run import Head
from template.protocol import Charter, Chronicle, Manifest, Member, RoundFigures
from template.report.journal import EventReader
from template.storage.blobs import Blobs
from template.swarm.limits import PublicQuota
from template.swarm.server import Server


class PublicFeed:
    """Answers strangers' requests for the chronicle. Its figures come from the event log, and outlast a restart."""

    def __init__(
        self,
        head: Callable[[], Head],
        offered: Callable[[], Charter | None],
        chain: Chain,
        blobs: Blobs,
        folder: Path,
        bucket: str | None,
    ) -> None:
        self._head = head
        self._offered = offered
        self._chain = chain
        self._blobs = blobs
        self._bucket = bucket
        self._events = EventReader(folder, "round")
        self._reading = threading.Lock()
        self._run: str | None = None  # of the rounds that have been read
        self._rounds: list[RoundFigures] = []
        self._proposed: tuple[str, float] | None = None

    def note_proposal(self, state: str, loss: float) -> None:
        """Before it is sealed, so that whoever finds the seal on chain can have its loss."""
        self._proposed = (state, loss) if math.isfinite(loss) else None

    def open(self, server: Server, share_mbps: float) -> None:
        """Serve the chronicle, and the model at up to `share_mbps` unless that is 0."""
        server.tell_the_chronicle(self._chronicle)
        if share_mbps:
            server.share_the_model(PublicQuota(share_mbps * 1e6 / 8, self._is_quiet))

    def _is_quiet(self) -> bool:
        """A validator's link has nothing to do while the miners train."""
        head = self._head()
        block = self._chain.last_seen
        return head.run.charter.ends or block < head.calendar.round_at(block).stop

    def _rows(self, member: Member, head: Head) -> int:
        """An update that only another validator has fetched counts as a stock miner's."""
        with suppress(BadMessage):
            return Manifest.decode(self._blobs.find(member.manifest) or b"").rows
        return head.run.spec.inner.stock_rows

    def _merged_tokens(self, head: Head) -> int:
        row = fmean(map(len, sample_rows(head.run.dataset, head.run.spec)))
        return round(row * sum(self._rows(member, head) for member in head.seal.roster))

    async def figures(self, round_: Round) -> dict[str, Any]:
        """Return what the round's event needs for the chronicle."""
        head = self._head()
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
        """Read the chronicle from round `first` on. It runs in a worker thread."""
        run = self._head().run
        with self._reading:
            for event in self._events.read_on():
                self._take(event)
            start = self._place_of(first)
            rounds = self._rounds[start : start + Chronicle.MOST_ROUNDS] if self._run == run.digest else []
        offered = self._offered()
        waiting = offered.encode().decode() if offered and offered != run.charter else None
        return Chronicle(run=run.digest, rounds=rounds, waiting=waiting, bucket=self._bucket, proposed=self._proposed)
