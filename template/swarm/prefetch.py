"""Fetching the all-reduce's inputs before the seal, while the links would otherwise be idle."""

import logging
from collections.abc import Iterable
from functools import partial

from template.averaging.parts import Layout
from template.errors import BadMessage, Setback
from template.metagraph import Neuron
from template.protocol import Commitment, Kind, Manifest, Peer, Seal
from template.storage.blobs import round_shelf
from template.swarm.allreduce import manifest_size
from template.swarm.client import STREAMS, Swarm
from template.swarm.shares import parts_of
from template.tasks import each, together

log = logging.getLogger(__name__)


class Prefetch:
    """A guess that round `number` has the roster and the shares of the `last` seal. A wrong one costs only bytes.

    No one outside that roster can make a reducer download anything.
    """

    def __init__(self, swarm: Swarm, layout: Layout, last: Seal, number: int) -> None:
        self._swarm, self._layout, self._number = swarm, layout, number
        self._members = {member.peer.uid: member.peer for member in last.roster}
        self._mine = [index for index in parts_of(last.reducers, swarm.peer_id) if index < len(layout)]

    async def run(self, neurons: Iterable[Neuron], seconds: float) -> None:
        """`neurons` are as they stood at the commit deadline. Cancel it before the all-reduce starts."""
        await together(
            self._update(neuron, seconds) for neuron in neurons if self._mine and neuron.uid in self._members
        )

    async def _update(self, neuron: Neuron, seconds: float) -> None:
        layout, peer = self._layout, self._members[neuron.uid]
        fetch = partial(self._fetch, peer, seconds)
        try:
            commitment = Commitment.decode(neuron.commitment or b"")
            if commitment != Commitment(Kind.UPDATE, self._number, peer.peer_id, commitment.digest):
                return
            if peer.peer_id == self._swarm.peer_id:
                return
            await fetch(commitment.digest, manifest_size(layout))
            if len(parts := Manifest.decode(self._swarm.blobs.get(commitment.digest)).parts) == len(layout):
                await each(lambda i: fetch(parts[i], layout.update.size(layout.counts[i])), self._mine, STREAMS)
        except (Setback, BadMessage) as error:
            log.debug("Could not fetch ahead from %s: %s", peer, error)

    async def _fetch(self, peer: Peer, seconds: float, digest: str, size: int) -> None:
        await self._swarm.fetch(digest, size, [peer], seconds, round_shelf(self._number), patience=seconds, wait=True)
