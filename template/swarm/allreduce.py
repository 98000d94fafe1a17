"""The butterfly all-reduce: each reducer averages its own parts, and everyone fetches each part from its reducer."""

import asyncio
import logging
import math
import secrets
import time
from bisect import insort
from collections.abc import Callable, Iterable, Sequence

from template.averaging.parts import Layout, workers
from template.errors import BadMessage, Setback
from template.protocol import Manifest, Member, Peer, Seal, digest_of
from template.storage.blobs import round_shelf, step_shelf
from template.swarm.client import STREAMS, Source, Swarm
from template.swarm.shares import parts_of, peers_of
from template.tasks import each, together

CHECKED_UPDATES = 2  # about how many updates' bytes a validator fetches to check another's average
log = logging.getLogger(__name__)


def manifest_size(layout: Layout) -> int:
    """The most bytes that an honest manifest needs."""
    return 1024 + 70 * len(layout)


class WrongAverage(BadMessage):
    """The roster's updates do not average to what was sealed."""


class AllReduce:
    """One node's part in one seal's all-reduce, which has `seconds` in all.

    Every part is checked against the seal. So a dead or lying peer costs time, never correctness: the part comes
    from one of the `validators`, the sealer first, or from another reducer instead, which counts as a repair.
    """

    def __init__(self, swarm: Swarm, layout: Layout, seal: Seal, validators: Sequence[Peer], seconds: float) -> None:
        self._swarm = swarm
        self._layout = layout.at(seal.round)
        self._seal = seal
        self._validators = validators
        self._seconds = seconds
        self._began = time.monotonic()
        self._others = [peer for peer in peers_of(seal.reducers) if peer.peer_id != swarm.peer_id]
        self._given_up: set[Peer] = set()  # members that it is no use waiting for again
        self.reduced: list[int] = []
        self.repairs = 0
        self.wrong = False  # whether this node has found the sealed average to be wrong

    async def run(
        self,
        *,
        check_all: bool = False,
        publish: Callable[[Iterable[str]], None] = lambda _: None,
        take: Callable[[int, bytes], object] | None = None,
    ) -> None:
        """Leave every averaged part of the seal among this node's blobs. Raises Setback.

        With `check_all`, as for a validator that did not seal, parts are averaged here and not taken on trust.
        `take` is given each part once, in a thread, while later ones are on their way.
        """
        seal = self._seal
        mine = set(parts_of(self._seal.reducers, self._swarm.peer_id))
        own = sorted(self._parts_to_check() if check_all else mine, key=lambda index: (index not in mine, index))
        taking = asyncio.Semaphore(workers())  # which leaves threads for those that serve and store parts

        async def reduce() -> None:
            await self._reduce(own, mine, publish)
            await together(map(gather, own))

        async def gather(index: int) -> None:
            await self._gather(index)
            if take is not None:
                async with taking:
                    await asyncio.to_thread(lambda: take(index, self._swarm.blobs.get(seal.parts[index])))

        # Calling every reducer lets them fetch from a member behind NAT. Others need only swap bindings, once.
        hidden = any(m.peer.peer_id == self._swarm.peer_id and not m.peer.address for m in seal.roster)
        strangers = [peer for peer in self._others if hidden or self._swarm.peers.uid(peer.peer_id) is None]
        greetings = asyncio.ensure_future(together(self._swarm.greet(peer) for peer in strangers))
        try:
            await together([reduce(), *map(gather, sorted(set(range(len(seal.parts))).difference(own)))])
        finally:
            greetings.cancel()

    def _parts_to_check(self) -> list[int]:
        """All of them, unless this node lacks many of the updates, as it does if it tested another sample."""
        count = len(self._seal.parts)
        lacking = sum(member.manifest not in self._swarm.blobs for member in self._seal.roster)
        checked = math.ceil(count * CHECKED_UPDATES / max(CHECKED_UPDATES, lacking))
        return secrets.SystemRandom().sample(range(count), checked)

    async def test_reducers(self) -> None:
        """Ask each reducer for one of its parts at random, which benches those that lie or stall."""

        async def test(peer: Peer) -> None:
            index = secrets.choice(parts_of(self._seal.reducers, peer.peer_id))
            await self._swarm.test(peer, self._seal.parts[index], self._average_size(index), self._seconds / 2)

        await together(map(test, peers_of(self._seal.reducers)))

    def _average_size(self, index: int) -> int:
        return self._layout.average.size(self._layout.counts[index])

    async def _fetch(self, digest: str, size: int, sources: Sequence[Peer], shelf: str, due: float) -> Source | None:
        """The first source has until the share `due` of the phase is over, before others are asked as well."""
        spent = time.monotonic() - self._began
        seconds = self._seconds
        patience = max(seconds * due - spent, seconds / 8)
        left = max(seconds - spent, seconds / 2)
        source = await self._swarm.fetch(digest, size, sources, left, shelf, patience=patience, wait=True)
        self.repairs += source not in (None, sources[0])
        return source

    async def _reduce(self, indices: Sequence[int], mine: set[int], publish: Callable[[Iterable[str]], None]) -> None:
        """Each part is averaged and served as soon as it is complete, while later ones are on their way."""
        averaging = asyncio.Semaphore(workers())

        async def reduce(index: int) -> None:
            size = self._layout.update.size(self._layout.counts[index])
            await together(
                self._from_member(member, manifest.parts[index], size, 1 / 2)
                for member, manifest in zip(self._seal.roster, manifests, strict=True)
            )
            async with averaging:  # in turn, so that the first is served soon
                await asyncio.to_thread(self._average, index, manifests)
            if index in mine:
                insort(self.reduced, index)
                publish([self._seal.parts[index]])

        try:
            manifests = await together(map(self._manifest, self._seal.roster if indices else ()))
            await each(reduce, indices, STREAMS)
        except WrongAverage as error:
            self.wrong = True
            log.critical("%s SEALED A WRONG AVERAGE in round %d: %s", self._validators[0], self._seal.round, error)
        except (Setback, BadMessage) as error:
            log.error("Could not average this node's parts, so they come from %s: %s", self._validators[0], error)

    async def _from_member(self, member: Member, digest: str, size: int, due: float) -> None:
        sources = [*([] if member.peer in self._given_up else [member.peer]), *self._validators]
        if await self._fetch(digest, size, sources, round_shelf(self._seal.round), due) in self._validators:
            self._given_up.add(member.peer)

    async def _manifest(self, member: Member) -> Manifest:
        await self._from_member(member, member.manifest, manifest_size(self._layout), 1 / 8)
        manifest = Manifest.decode(self._swarm.blobs.get(member.manifest))
        if len(manifest.parts) != len(self._layout):
            raise WrongAverage(f"the manifest of {member.peer} has the wrong number of parts")
        return manifest

    def _average(self, index: int, manifests: Sequence[Manifest]) -> None:
        blobs = self._swarm.blobs
        scales = [member.scale for member in self._seal.roster]
        data = self._layout.reduce(index, (blobs.get(manifest.parts[index]) for manifest in manifests), scales)
        if digest_of(data) != self._seal.parts[index]:
            raise WrongAverage(f"its roster's updates do not average to its part {index}")
        blobs.put(data, step_shelf(self._seal.round), self._seal.parts[index])

    async def _gather(self, index: int) -> None:
        owner = [reducer.peer for reducer in self._seal.reducers if reducer.start <= index < reducer.stop]
        sources = [*owner, *self._validators, *self._others]
        shelf = step_shelf(self._seal.round)
        await self._fetch(self._seal.parts[index], self._average_size(index), sources, shelf, 0.7)
