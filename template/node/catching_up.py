"""Reaching the state of any seal: after a late start, a restart or a rollback."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from template.averaging.state import BYTES_PER_VALUE, State
from template.errors import BadMessage, Setback, WaggleError
from template.node.anchors import REPLAY_ROUNDS, is_anchor, step_rounds, store_state
from template.node.node import Node
from template.node.run import FETCH_BLOCKS, Run
from template.protocol import Peer, Seal, StateIndex
from template.spec import Spec
from template.storage.blobs import PUBLIC, Blobs, step_shelf
from template.storage.checkpoints import Checkpoints, read_group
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

    def __init__(
        self,
        node: Node,
        run: Run,
        sources: Sequence[Peer],
        held: State | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._swarm = node.swarm
        self._blobs = node.blobs
        self._run = run
        self._sources = list(sources)
        self._block_time = node.chain.block_time
        self._held = held  # the node's own state, if it is under the same charter
        self._saved = checkpoints.by_state() if checkpoints else {}

    async def to(self, seal: Seal) -> State:
        """Replay from a state that is here, or fetch the seal's own, or replay from an anchor.

        Replaying is chosen unless the averages that it lacks are more bytes than a state.
        """
        lineage = await self._lineage(seal, until_here=True)
        lacking = sum(any(part not in self._blobs for part in each.parts) for each in lineage[:-1])
        if len(lineage) > 1 and self._is_here(lineage[-1]) and lacking <= REPLAY_ROUNDS:
            with suppress(Setback, BadMessage):
                return await self._replay(lineage)
        try:
            return await self._replay([seal])
        except (Setback, BadMessage) as error:
            failure = error
        with suppress(Setback, BadMessage):
            if (state := await self._from_an_anchor(await self._lineage(seal))) is not None:
                return state
        raise Setback(f"the state of round {seal.round} cannot be had: {failure}")

    async def _from_an_anchor(self, lineage: Sequence[Seal]) -> State | None:
        """The newest that can be had. It gives up at the first average that no one has, which all older ones need."""
        for at in range(1, len(lineage)):
            await self._fetch_average(lineage[at - 1])
            is_last = at == len(lineage) - 1
            if is_last or self._is_here(lineage[at]) or is_anchor(lineage[at], lineage[at + 1], self._run.spec):
                with suppress(Setback, BadMessage):
                    return await self._replay(lineage[: at + 1])
        return None

    def _is_here(self, seal: Seal) -> bool:
        return seal.state_after in self._blobs or seal.state_after in self._saved

    async def _fetch(self, digest: str, size: int, shelf: str, turn: int = 0) -> None:
        """Each turn starts with another source. Those that have failed of late come last."""
        turn %= len(self._sources) or 1
        sources = sorted(self._sources[turn:] + self._sources[:turn], key=self._swarm.conduct.benched)
        await self._swarm.fetch(
            digest, size, sources, FETCH_BLOCKS * self._block_time, shelf, patience=self._block_time
        )

    async def _lineage(self, seal: Seal, *, until_here: bool = False) -> list[Seal]:
        """The seal and its forebears under the same charter, newest first. Digests vouch for each."""
        lineage = [seal]
        most = step_rounds(self._run.spec)
        with suppress(Setback, BadMessage):
            while len(lineage) <= most and seal.parent and not (until_here and self._is_here(seal)):
                await self._fetch(seal.parent, Seal.MAX_BYTES, PUBLIC)
                if (seal := Seal.decode(self._blobs.get(seal.parent))).charter != lineage[0].charter:
                    break
                lineage.append(seal)
        return lineage

    async def _replay(self, lineage: Sequence[Seal]) -> State:
        """It leaves on disk what a restart needs: a whole state, and every average since."""
        spec = self._run.spec
        anchor = next((seal for seal, parent in pairwise(lineage) if is_anchor(seal, parent, spec)), None)
        for seal in lineage[:-1]:  # first, since a step is wasted if a later average cannot be had
            await self._fetch_average(seal)
        state = await self._state(lineage[-1], step_shelf(lineage[-1].round))
        for seal in reversed(lineage[:-1]):
            state = await asyncio.to_thread(stepped, state, seal, spec, self._blobs)
            if seal is anchor:
                await asyncio.to_thread(store_state, self._blobs, state, step_shelf(seal.round))
        if len(lineage) > 1:
            log.info("Replayed rounds %d to %d", lineage[-2].round, lineage[0].round)
        return state

    async def _fetch_average(self, seal: Seal) -> None:
        layout = self._run.layout
        check_shape(seal, len(layout))
        await self._fetch_all(seal.parts, [layout.average.size(n) for n in layout.counts], step_shelf(seal.round))

    async def _fetch_all(self, digests: Sequence[str], sizes: Sequence[int], shelf: str) -> None:
        async def fetch(at: int) -> None:
            await self._fetch(digests[at], sizes[at], shelf, turn=at)
            if at % 50 == 49:
                log.info("Catching up: part %d of %d", at + 1, len(digests))

        await each(fetch, range(len(digests)), AT_ONCE)

    async def _state(self, seal: Seal, shelf: str) -> State:
        if self._held is not None and self._held.hash == seal.state_after:
            return self._held
        return await self.whole(seal.state_after, shelf)

    async def whole(self, state_hash: str, shelf: str) -> State:
        """From a checkpoint, or from those who have all its parts. It is left on `shelf`."""
        if (path := self._saved.get(state_hash)) is not None:
            state = await asyncio.to_thread(self._read_checkpoint, path)
            if state is not None and state.hash == state_hash:
                await asyncio.to_thread(store_state, self._blobs, state, shelf)
                return state
        layout = self._run.layout
        await self._fetch(state_hash, StateIndex.MAX_BYTES, shelf)
        index = StateIndex.decode(self._blobs.get(state_hash))
        if len(index.parts) != len(layout):
            raise BadMessage(f"the sealed state has {len(index.parts)} parts, and the spec's model has {len(layout)}")
        await self._fetch_all(index.parts, [count * BYTES_PER_VALUE for count in layout.counts], shelf)
        return await asyncio.to_thread(State.assemble, layout, index, self._blobs.get)

    def _read_checkpoint(self, path: Path) -> State | None:
        """None for the best weights, which are saved with no momentum."""
        with suppress(WaggleError, FileNotFoundError):
            weights, momentum = (self._run.learner.flat(read_group(path, name)) for name in ("weights", "momentum"))
            return State(self._run.layout, weights, momentum)
        return None
