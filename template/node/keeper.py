"""What a node keeps of the rounds that it has followed, on disk and in its bucket, and for how long."""

from __future__ import annotations

import asyncio
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from template.averaging.state import State
from template.node.anchors import HELD, PROPOSED, is_anchor, lend_state, step_rounds, store_state
from template.protocol import Seal
from template.storage.blobs import round_shelf, step_shelf
from template.storage.checkpoints import About, Checkpoints

if TYPE_CHECKING:  # they bring in the SDK and hivemind, which the GPU benchmark does without
    from template.node.node import Node
    from template.node.run import Run


@dataclass(frozen=True)
class _Best:
    about: About
    weights: dict[str, Tensor]


class Keeper:
    """Writes a whole state only every `save_every` rounds. In between, the averaged parts on disk lead to it.

    The loss of a young run is its best so far in nearly every round. So the best weights wait in memory too, and are
    written with the next checkpoint.
    """

    def __init__(self, node: Node, validating: bool) -> None:
        self._node, self._validating = node, validating
        self._checkpoints = Checkpoints(node.folder, node.settings.checkpoints)
        self._last: About | None = None  # of the last round that was finished
        self._best: _Best | None = None  # if it is better than the best on disk
        self._saving = threading.Lock()  # a stop cancels the wait for a save, but not its thread

    async def joined(self, run: Run, seal: Seal, state: State) -> None:
        await asyncio.to_thread(lend_state, self._node.blobs, state, HELD)
        if self._validating and seal.parent is None:
            await self.anchor(run, seal, state)

    async def adopted(self, run: Run, seal: Seal, before: Seal, state: State) -> None:
        node, anchor, kept = self._node, is_anchor(seal, before, run.spec), self._node.settings.keep_rounds
        await asyncio.to_thread(lend_state, node.blobs, state, HELD)
        lend_state(node.blobs, None, PROPOSED)
        if self._validating:
            node.publish([seal.digest, *seal.parts] if seal.signer != node.wallet.hotkey else [])
        if anchor:
            await self.anchor(run, seal, state)
        await asyncio.to_thread(node.blobs.drop_before, round_shelf(max(0, seal.round + 1 - kept)))
        steps = step_rounds(run.spec, kept)
        await asyncio.to_thread(node.blobs.drop_before, step_shelf(max(0, seal.round + 1 - steps)))
        if anchor and node.mirror:
            node.mirror.tidy(node.settings.checkpoints)

    async def anchor(self, run: Run, seal: Seal, state: State) -> None:
        digests = await asyncio.to_thread(store_state, self._node.blobs, state, step_shelf(seal.round))
        if self._validating:
            self._node.publish([seal.charter, run.charter.data, *digests])

    async def finished(self, run: Run, seal: Seal, state: State, loss: float | None) -> None:
        about = About(spec=run.spec, round=seal.round, loss=loss, state_hash=state.hash)
        before, self._last = self._last, about
        if about == before:
            return
        if self._best and not self._best.about.spec.same_run(about.spec):
            await asyncio.to_thread(self._save_best)
        if about.beats(self._best.about) if self._best else self._checkpoints.improves(about):
            self._best = _Best(about, run.learner.named(state.weights))
        if not seal.round % run.spec.save_every:
            await asyncio.to_thread(self._save, run, state, about)
            if self._validating and self._node.mirror:
                self._node.mirror.publish_checkpoint(self._checkpoints.folder / about.name)

    def save(self, run: Run, seal: Seal, state: State) -> None:
        loss = self._last.loss if self._last and self._last.state_hash == state.hash else None
        self._save(run, state, About(spec=run.spec, round=seal.round, loss=loss, state_hash=state.hash))

    def _save_best(self, unless: About | None = None) -> None:
        with self._saving:
            best, self._best = self._best, None
            if best is not None and best.about != unless:
                self._checkpoints.save(best.about, {"weights": best.weights})

    def _save(self, run: Run, state: State, about: About) -> None:
        self._save_best(unless=about)
        named = run.learner.named
        with self._saving:
            self._checkpoints.save(about, {"weights": named(state.weights), "momentum": named(state.momentum)})
