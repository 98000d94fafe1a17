"""What a node keeps of the rounds that it has followed, on disk and in its bucket, and for how long."""

import asyncio
import threading

from template.averaging.state import State
from template.node.node import Node
from template.node.run import Run
from template.node.states import is_anchor, step_rounds, store_state
from template.protocol import Seal
from template.storage.blobs import round_shelf, step_shelf
from template.storage.checkpoints import About, Checkpoints


class Keeper:
    def __init__(self, node: Node, validating: bool) -> None:
        self._node, self._validating = node, validating
        self._checkpoints = Checkpoints(node.folder, node.settings.checkpoints)
        self._last: About | None = None  # of the last round that was finished
        self._saving = threading.Lock()  # a stop cancels the wait for a save, but not its thread

    async def adopted(self, run: Run, seal: Seal, before: Seal, state: State) -> None:
        node, anchor = self._node, is_anchor(seal, before, run.spec)
        if self._validating:
            node.publish([seal.digest, *seal.parts] if seal.signer != node.wallet.hotkey else [])
            if anchor:
                await self.anchor(run, seal, state)
        kept = node.settings.keep_rounds
        await asyncio.to_thread(node.blobs.drop_before, round_shelf(max(0, seal.round + 1 - kept)))
        await asyncio.to_thread(node.blobs.drop_before, step_shelf(max(0, seal.round + 1 - step_rounds(run.spec))))
        if anchor and node.mirror:
            node.mirror.tidy(node.settings.checkpoints)

    async def anchor(self, run: Run, seal: Seal, state: State) -> None:
        digests = await asyncio.to_thread(store_state, self._node.blobs, state, step_shelf(seal.round))
        self._node.publish([seal.charter, run.charter.data, *digests])

    async def finished(self, run: Run, seal: Seal, state: State, loss: float | None) -> None:
        about = About(spec=run.spec, round=seal.round, loss=loss, state_hash=state.hash)
        before, self._last = self._last, about
        if about != before and self._checkpoints.due(about):
            await asyncio.to_thread(self._save, run, state, about)
            if self._validating and self._node.mirror and not seal.round % run.spec.save_every:
                self._node.mirror.publish_checkpoint(self._checkpoints.folder / about.name)

    def save(self, run: Run, seal: Seal, state: State) -> None:
        loss = self._last.loss if self._last and self._last.state_hash == state.hash else None
        self._save(run, state, About(spec=run.spec, round=seal.round, loss=loss, state_hash=state.hash))

    def _save(self, run: Run, state: State, about: About) -> None:
        named = run.learner.named
        with self._saving:
            self._checkpoints.save(about, {"weights": named(state.weights), "momentum": named(state.momentum)})
