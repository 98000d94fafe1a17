"""A validator's collection of the updates that were committed for a round."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from template.chain.keys import verify
from template.consensus import Round
from template.errors import BadMessage, Setback
from template.incentive.judge import Submission
from template.incentive.screen import Refusal, check_manifest
from template.incentive.standings import Standings
from template.metagraph import Neuron
from template.node.run import Run
from template.protocol import Commitment, Kind, Manifest, Peer, Verdict
from template.storage.blobs import round_shelf
from template.swarm.allreduce import manifest_size
from template.swarm.client import STREAMS, Swarm
from template.tasks import together


@dataclass(frozen=True)
class Entry:
    """What one miner brought to a round."""

    miner: Neuron
    outcome: Submission | Refusal
    peer: Peer | None = None  # set once both keys have vouched for it
    manifest: Manifest | None = None
    digest: str | None = None  # of the manifest's bytes, as committed
    auxiliary: bool = False

    @property
    def verdict(self) -> Verdict | None:
        """If it was refused before any measurement."""
        return self.outcome.verdict if isinstance(self.outcome, Refusal) else None


class Collector:
    """Fetches one round's updates in its reveal phase, and refuses those that break the protocol."""

    def __init__(self, swarm: Swarm, run: Run, base: str, round_: Round, rows_hash: str, block_time: float) -> None:
        self._swarm = swarm
        self._run = run
        self._base = base
        self._round = round_
        self._rows_hash = rows_hash
        self._seconds = (round_.reveal - round_.commit) * block_time

    async def collect(self, miners: list[Neuron], standings: Standings) -> dict[int, Entry]:
        """Every miner's entry, by UID. Each has the whole reveal phase to itself, whatever the others do."""
        committed = []
        for miner in miners:
            with suppress(Refusal, BadMessage):
                if self._commitment(miner).kind is Kind.UPDATE:
                    committed.append(miner)
        places = standings.places(committed, self._run.spec.scoring.max_screened, self._round.number)
        return {entry.miner.uid: entry for entry in await together(self._entry(m, m.uid in places) for m in miners)}

    async def _entry(self, miner: Neuron, has_place: bool) -> Entry:
        peer = manifest = digest = None
        try:
            commitment = self._commitment(miner)
            if commitment.kind is Kind.AUXILIARY:
                return await self._auxiliary(miner, commitment.peer_id)
            if not has_place:
                raise Refusal(Verdict.SKIPPED, "the round's places were full, so its standing stays as it is")
            async with asyncio.timeout(self._seconds):
                peer = await self._bound_peer(miner, commitment.peer_id)
                digest = commitment.digest
                first = asyncio.create_task(self._first_part(peer, digest))
                try:
                    manifest = await self._manifest(miner, peer, digest)
                    outcome: Submission | Refusal = await self._submission(peer, manifest, first)
                finally:
                    first.cancel()
        except Refusal as refusal:
            outcome = refusal
        except BadMessage as error:
            outcome = Refusal(Verdict.INVALID, str(error))
        except (Setback, TimeoutError) as error:
            cause = str(error) or f"it took over {self._seconds:.0f} s"
            outcome = Refusal(Verdict.WITHHELD, f"it committed an update and did not deliver it: {cause}")
        return Entry(miner, outcome, peer, manifest, digest)

    def _commitment(self, miner: Neuron) -> Commitment:
        commitment = None if miner.commitment is None else Commitment.decode(miner.commitment)
        if commitment is None or commitment.kind is Kind.SEAL or commitment.round != self._round.number:
            raise Refusal(Verdict.ABSENT, f"it committed no update by block {self._round.commit}")
        return commitment

    async def _auxiliary(self, miner: Neuron, peer_id: str) -> Entry:
        outcome = Refusal(Verdict.ABSENT, "it is an auxiliary peer, which does not train")
        with suppress(Refusal):
            return Entry(miner, outcome, await self._bound_peer(miner, peer_id), auxiliary=True)
        return Entry(miner, outcome)

    async def _bound_peer(self, miner: Neuron, peer_id: str) -> Peer:
        peer = Peer(uid=miner.uid, peer_id=peer_id, address=miner.address)
        swarm = self._swarm
        if not swarm.peers.is_bound(miner.hotkey, peer_id):
            await swarm.greet(peer, self._seconds / 2)
        if not swarm.peers.is_bound(miner.hotkey, peer_id):
            raise Refusal(Verdict.UNBOUND, f"the peer {peer_id} that it named has not vouched for its hotkey")
        return peer

    async def _fetch(self, peer: Peer, digest: str, size: int) -> None:
        shelf = round_shelf(self._round.number)
        seconds = self._seconds
        await self._swarm.fetch(digest, size, [peer], seconds, shelf, patience=seconds / 2, wait=True)

    async def _first_part(self, peer: Peer, manifest: str) -> None:
        """It keeps the link busy while the manifest is read and the other parts are asked for."""
        if len(self._run.layout) <= STREAMS:  # it would be too much of the update to lose, if it came late
            return
        size = self._run.layout.update.size(self._run.layout.counts[0])
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds / 8):
                await self._swarm.fetch_first_part(peer, manifest, size, round_shelf(self._round.number))

    async def _manifest(self, miner: Neuron, peer: Peer, digest: str) -> Manifest:
        await self._fetch(peer, digest, manifest_size(self._run.layout))
        return Manifest.decode(self._swarm.blobs.get(digest)).verified(verify, miner.hotkey)

    async def _submission(self, peer: Peer, manifest: Manifest, first: asyncio.Task[None]) -> Submission:
        run = self._run
        number = self._round.number
        layout = self._run.layout
        check_manifest(
            manifest,
            run=run.digest,
            round_number=number,
            peer_id=peer.peer_id,
            base=self._base,
            inner=run.spec.inner,
            parts=len(layout),
        )
        sizes = [layout.update.size(values) for values in layout.counts]
        began = time.monotonic()
        norms = await together(self._part(peer, first, *part) for part in zip(count(), manifest.parts, sizes))
        self._swarm.conduct.delivered(peer, sum(sizes), time.monotonic() - began)
        stream = run.dataset.stream(run.spec, self._rows_hash, manifest.signer, number)
        norm = math.hypot(*norms)
        return replace(
            Submission.of(manifest, stream, self._swarm.blobs.get), norm=norm if math.isfinite(norm) else None
        )

    async def _part(self, peer: Peer, first: asyncio.Task[None], index: int, digest: str, size: int) -> float:
        """Returns its norm, or NaN if it is malformed. The screen refuses it then, from bytes that an audit has too."""
        if not index:
            await first
        await self._fetch(peer, digest, size)
        layout = self._run.layout.at(self._round.number)
        with suppress(BadMessage):
            return await asyncio.to_thread(lambda: layout.part_norm(index, self._swarm.blobs.get(digest)))
        return math.nan
