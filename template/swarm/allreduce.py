"""The butterfly all-reduce: each reducer averages its own parts, and everyone fetches each part from its reducer."""

import asyncio
import logging
from collections.abc import Sequence

from template.averaging.parts import Layout
from template.errors import BadMessage, Setback
from template.protocol import Manifest, Member, Peer, Reducer, Seal, digest_of
from template.storage.blobs import round_shelf
from template.swarm.client import Swarm, together

log = logging.getLogger(__name__)


def share_parts(peers: Sequence[Peer], parts: int) -> tuple[Reducer, ...]:
    """Give each peer an even run of the parts."""
    cuts = [parts * place // max(1, len(peers)) for place in range(len(peers) + 1)]
    shares = zip(peers, cuts, cuts[1:], strict=False)
    return tuple(Reducer(peer=peer, start=start, stop=stop) for peer, start, stop in shares if start < stop)


def manifest_size(layout: Layout) -> int:
    """The most bytes that an honest manifest needs."""
    return 1024 + 70 * len(layout)


class AllReduce:
    """One node's part in one seal's all-reduce, which has `seconds` in all.

    Every part is checked against the seal. So a dead or lying peer costs time, never correctness: the part comes
    from the sealing validator or another reducer instead, which counts as a repair.
    """

    def __init__(self, swarm: Swarm, layout: Layout, seal: Seal, sealer: Peer, seconds: float) -> None:
        self._swarm, self._layout, self._seal, self._sealer, self._seconds = swarm, layout, seal, sealer, seconds
        self._shelf = round_shelf(seal.round)
        self.reduced: list[int] = []
        self.repairs = 0

    async def run(self) -> None:
        """Leave every averaged part of the seal among this node's blobs. Raises Setback."""
        seal, me = self._seal, self._swarm.peer_id
        missing = {index for index, digest in enumerate(seal.parts) if digest not in self._swarm.blobs}
        others = [reducer.peer for reducer in seal.reducers if reducer.peer.peer_id != me]
        # Calling every reducer lets them fetch from a member behind NAT.
        greetings = asyncio.ensure_future(together(self._swarm.greet(peer) for peer in others))
        try:
            mine = {i for r in seal.reducers if r.peer.peer_id == me for i in range(r.start, r.stop)}
            if mine & missing:
                await self._reduce(sorted(mine & missing))
            await together(self._gather(index, others) for index in missing.difference(self.reduced))
        finally:
            greetings.cancel()

    async def _fetch(self, digest: str, size: int, sources: Sequence[Peer], share_of_time: float) -> None:
        source = await self._swarm.fetch(digest, size, sources, self._seconds * share_of_time, self._shelf)
        self.repairs += source not in (None, sources[0])

    async def _reduce(self, indices: list[int]) -> None:
        try:
            manifests = await together(self._collect(member, indices) for member in self._seal.roster)
            for index in indices:
                await asyncio.to_thread(self._average, index, manifests)
                self.reduced.append(index)
        except (Setback, BadMessage) as error:
            log.error("Could not reduce this node's parts, so they come from %s: %s", self._sealer, error)

    async def _collect(self, member: Member, indices: list[int]) -> Manifest:
        layout, sources = self._layout, [member.peer, self._sealer]
        source = await self._swarm.fetch(
            member.manifest, manifest_size(layout), sources, self._seconds / 6, self._shelf
        )
        if source == self._sealer:  # no use waiting for that member again
            self.repairs, sources = self.repairs + 1, [self._sealer]
        manifest = Manifest.decode(self._swarm.blobs.get(member.manifest))
        if len(manifest.parts) != len(layout):
            raise BadMessage(f"the sealed manifest of {member.peer} has the wrong number of parts")
        await together(
            self._fetch(manifest.parts[index], layout.update.size(layout.counts[index]), sources, 1 / 3)
            for index in indices
        )
        return manifest

    def _average(self, index: int, manifests: Sequence[Manifest]) -> None:
        blobs, scales = self._swarm.blobs, [member.scale for member in self._seal.roster]
        data = self._layout.reduce(index, (blobs.get(manifest.parts[index]) for manifest in manifests), scales)
        if digest_of(data) != self._seal.parts[index]:
            raise BadMessage(f"the average of part {index} is not the one that {self._sealer} sealed")
        blobs.put(data, self._shelf)

    async def _gather(self, index: int, others: Sequence[Peer]) -> None:
        owner = next((r.peer for r in self._seal.reducers if r.start <= index < r.stop), self._sealer)
        sources = list(dict.fromkeys([owner, self._sealer, *others]))
        await self._fetch(self._seal.parts[index], self._layout.average.size(self._layout.counts[index]), sources, 0.6)
