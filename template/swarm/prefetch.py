"""Fetching the all-reduce's inputs before the seal, while the links would otherwise be idle."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from typing import Self

from template.averaging.parts import Layout
from template.errors import BadMessage, Setback
from template.metagraph import Neuron
from template.protocol import Commitment, Kind, Manifest, Peer, Seal
from template.storage.blobs import round_shelf
from template.swarm.allreduce import manifest_size
from template.swarm.client import STREAMS, Swarm
from template.swarm.shares import parts_of
from template.tasks import each, together

GRACE = 1 / 16  # of the all-reduce, for parts that are on their way at the seal
log = logging.getLogger(__name__)


class Prefetch:
    """A guess that round `number` has the roster and the shares of the `last` seal. A wrong one costs only bytes.

    No one outside that roster can make a reducer download anything.
    """

    task: asyncio.Task[list[None]]

    def __init__(self, swarm: Swarm, layout: Layout, last: Seal, number: int) -> None:
        self._swarm = swarm
        self._layout = layout
        self._number = number
        self._members = {member.peer.uid: member.peer for member in last.roster}
        self._mine = [index for index in parts_of(last.reducers, swarm.peer_id) if index < len(layout)]
        self._stopped = False

    def start(self, neurons: Iterable[Neuron], seconds: float) -> Self:
        """`neurons` are as they stood at the commit deadline."""
        members = [neuron for neuron in neurons if self._mine and neuron.uid in self._members]
        self.task = asyncio.create_task(together(self._update(member, seconds) for member in members))
        return self

    def stop(self, seconds: float) -> None:
        """Ask for no more, as an all-reduce of `seconds` is about to start.

        Parts on their way get a moment to arrive, or they would be sent twice. The all-reduce waits for them.
        """
        self._stopped = True
        asyncio.get_running_loop().call_later(seconds * GRACE, self.task.cancel)

    async def _update(self, neuron: Neuron, seconds: float) -> None:
        layout = self._layout
        peer = self._members[neuron.uid]
        fetch = partial(self._fetch, peer, seconds)
        try:
            commitment = Commitment.decode(neuron.commitment or b"")
            if commitment != Commitment(Kind.UPDATE, self._number, peer.peer_id, commitment.digest):
                return
            if peer.peer_id == self._swarm.peer_id:
                return
            await fetch(commitment.digest, manifest_size(layout))
            if len(parts := Manifest.decode(self._swarm.blobs.get(commitment.digest)).parts) == len(layout):
                wanted = takewhile(lambda _: not self._stopped, self._mine)
                await each(lambda i: fetch(parts[i], layout.update.size(layout.counts[i])), wanted, STREAMS)
        except (Setback, BadMessage, OSError) as error:
            log.debug("Could not fetch ahead from %s: %s", peer, error)

    async def _fetch(self, peer: Peer, seconds: float, digest: str, size: int) -> None:
        await self._swarm.fetch(digest, size, [peer], seconds, round_shelf(self._number), patience=seconds, wait=True)
