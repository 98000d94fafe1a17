"""Reaching the state of any seal: after a late start, a restart or a rollback."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from template.averaging.state import BYTES_PER_VALUE, State
from template.errors import BadMessage, Setback
from template.node.anchors import REPLAY_ROUNDS, is_anchor, step_rounds, store_state
from template.node.node import Node
from template.node.run import FETCH_BLOCKS, Run
from template.protocol import Peer, Seal, StateIndex
from template.spec import Spec
from template.storage.blobs import PUBLIC, Blobs, step_shelf
from template.tasks import each

AT_ONCE = 8  # parts, spread over the sources
log = logging.getLogger(__name__)


def stepped(state: State, seal: Seal, spec: Spec, blobs: Blobs) -> State:
    """The state after `seal`, whose averaged parts must be here. Raises BadMessage."""
    after = state.step(map(blobs.get, seal.parts), spec.outer, seal.round) if seal.roster else state.halted()
    return as_sealed(state, after, seal)


def as_sealed(state: State, after: State, seal: Seal) -> State:
    """Returns `after`. Raises BadMessage unless the seal leads from `state` to it."""
    if (state.hash, after.hash) != (seal.state_before, seal.state_after):
        raise BadMessage(f"round {seal.round}'s step leads to {after.hash}, and its seal says {seal.state_after}")
    return after


def check_shape(seal: Seal, parts: int) -> None:
    if len(seal.parts) != parts * bool(seal.roster) or not all(r.start < r.stop <= parts for r in seal.reducers):
        raise BadMessage(f"the seal of round {seal.round} does not fit the spec's parts")


class CatchUp:
    """Reaches a seal's state by fetching and replaying.

    It holds two states at most, however far it goes. What it has fetched stays on disk, so another try goes on.
    """

    def __init__(self, node: Node, run: Run, sources: Sequence[Peer], held: State | None = None) -> None:
        self._swarm = node.swarm
        self._blobs = node.blobs
        self._run = run
        self._sources = list(sources)
        self._block_time = node.chain.block_time
        self._held = held  # the node's own state, if it is under the same charter

    async def to(self, seal: Seal) -> State:
        """Replay from a state that is here, or fetch the seal's own, or replay from an anchor.

        Replaying is chosen unless the averages that it lacks are more bytes than a state.
        """
        lineage = await self._lineage(seal, step_rounds(self._run.spec), stop_at_held=True)
        failure = None
        lacking = sum(any(part not in self._blobs for part in each.parts) for each in lineage[:-1])
        replayable = len(lineage) > 1 and lineage[-1].state_after in self._blobs and lacking <= REPLAY_ROUNDS
        for path in [lineage, [seal]] if replayable else [[seal]]:
            try:
                return await self._replay(path)
            except (Setback, BadMessage) as error:
                failure = error
        lineage = await self._lineage(seal, step_rounds(self._run.spec), stop_at_held=False)
        anchors = (at for at, pair in enumerate(pairwise(lineage)) if is_anchor(*pair, self._run.spec))
        if not (anchor := next(anchors, len(lineage) - 1)):
            raise Setback(f"the state of round {seal.round} cannot be had: {failure}")
        return await self._replay(lineage[: anchor + 1])

    async def _fetch(self, digest: str, size: int, shelf: str, turn: int = 0) -> None:
        """Each turn starts with another source. Those that have failed of late come last."""
        turn %= len(self._sources) or 1
        sources = sorted(self._sources[turn:] + self._sources[:turn], key=self._swarm.conduct.benched)
        await self._swarm.fetch(
            digest, size, sources, FETCH_BLOCKS * self._block_time, shelf, patience=self._block_time
        )

    async def _lineage(self, seal: Seal, most: int, *, stop_at_held: bool) -> list[Seal]:
        """The seal and its forebears under the same charter, newest first. Digests vouch for each."""
        lineage = [seal]
        with suppress(Setback, BadMessage):
            while len(lineage) <= most and seal.parent and not (stop_at_held and seal.state_after in self._blobs):
                await self._fetch(seal.parent, Seal.MAX_BYTES, PUBLIC)
                if (seal := Seal.decode(self._blobs.get(seal.parent))).charter != lineage[0].charter:
                    break
                lineage.append(seal)
        return lineage

    async def _replay(self, lineage: Sequence[Seal]) -> State:
        """It leaves on disk what a restart needs: a whole state, and every average since."""
        layout = self._run.layout
        spec = self._run.spec
        anchor = next((seal for seal, parent in pairwise(lineage) if is_anchor(seal, parent, spec)), None)
        state = await self._state(lineage[-1], step_shelf(lineage[-1].round))
        for seal in reversed(lineage[:-1]):
            check_shape(seal, len(layout))
            sizes = [layout.average.size(count) for count in layout.counts]
            await self._fetch_all(seal.parts, sizes, step_shelf(seal.round))
            state = await asyncio.to_thread(stepped, state, seal, spec, self._blobs)
            if seal is anchor:
                await asyncio.to_thread(store_state, self._blobs, state, step_shelf(seal.round))
        if len(lineage) > 1:
            log.info("Replayed rounds %d to %d", lineage[-2].round, lineage[0].round)
        return state

    async def _fetch_all(self, digests: Sequence[str], sizes: Sequence[int], shelf: str) -> None:
        async def fetch(at: int) -> None:
            await self._fetch(digests[at], sizes[at], shelf, turn=at)
            if at % 50 == 49:
                log.info("Catching up: part %d of %d", at + 1, len(digests))

        await each(fetch, range(len(digests)), AT_ONCE)

    async def _state(self, seal: Seal, shelf: str) -> State:
        if self._held is not None and self._held.hash == seal.state_after:
            return self._held
        layout = self._run.layout
        await self._fetch(seal.state_after, StateIndex.MAX_BYTES, shelf)
        index = StateIndex.decode(self._blobs.get(seal.state_after))
        if len(index.parts) != len(layout):
            raise BadMessage(f"the sealed state has {len(index.parts)} parts, and the spec's model has {len(layout)}")
        await self._fetch_all(index.parts, [count * BYTES_PER_VALUE for count in layout.counts], shelf)
        return await asyncio.to_thread(State.assemble, layout, index, self._blobs.get)
