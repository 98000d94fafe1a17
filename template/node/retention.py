"""What a node keeps of the rounds that it has followed, on disk and in its bucket, and for how long."""

from __future__ import annotations

import asyncio
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from template.node.anchors import HELD, is_anchor, lend_state, step_rounds, store_state
from template.node.head import Head
from template.protocol import Seal
from template.storage.blobs import round_shelf, step_shelf
from template.storage.checkpoints import About, Checkpoints

if TYPE_CHECKING:  # it brings in the SDK and hivemind, which the GPU benchmark does without
    from template.node.node import Node


@dataclass(frozen=True)
class _Best:
    about: About
    weights: dict[str, Tensor]


def _about(head: Head, loss: float | None) -> About:
    return About(spec=head.run.spec, round=head.seal.round, loss=loss, state_hash=head.state.hash)


class Retention:
    """Writes a whole state only every `save_every` rounds. In between, the averaged parts on disk lead to it.

    The loss of a young run is its best so far in nearly every round. So the best weights wait in memory too, and are
    written with the next checkpoint.
    """

    def __init__(self, node: Node, validating: bool) -> None:
        self._node = node
        self._validating = validating
        self._checkpoints = Checkpoints(node.folder, node.settings.checkpoints)
        self._last: About | None = None  # of the last round that was finished
        self._best: _Best | None = None  # if it is better than the best on disk
        self._saving = threading.Lock()  # a stop cancels the wait for a save, but not its thread

    async def joined(self, head: Head) -> None:
        await asyncio.to_thread(lend_state, self._node.blobs, head.state, HELD)
        if self._validating and head.seal.parent is None:
            await self.anchor(head)

    async def adopted(self, head: Head, before: Seal) -> None:
        """Serve the new head's state, and drop what has grown too old."""
        node = self._node
        seal = head.seal
        await asyncio.to_thread(lend_state, node.blobs, head.state, HELD)
        if self._validating and seal.signer != node.wallet.hotkey:
            node.publish([seal.digest, *seal.parts])
        if anchored := is_anchor(seal, before, head.run.spec):
            await self.anchor(head)
        kept = node.settings.keep_rounds
        await asyncio.to_thread(node.blobs.drop_before, round_shelf(max(0, seal.round + 1 - kept)))
        steps = step_rounds(head.run.spec, kept)
        await asyncio.to_thread(node.blobs.drop_before, step_shelf(max(0, seal.round + 1 - steps)))
        if anchored and node.mirror:
            node.mirror.tidy(node.settings.checkpoints)

    async def anchor(self, head: Head) -> None:
        digests = await asyncio.to_thread(store_state, self._node.blobs, head.state, step_shelf(head.seal.round))
        if self._validating:
            self._node.publish([head.seal.charter, head.run.charter.data, *digests])

    async def finished(self, head: Head, loss: float | None) -> None:
        """Note a round's end, and write a checkpoint if one is due."""
        about = _about(head, loss)
        if about == self._last:
            return
        self._last = about
        if self._best and not self._best.about.spec.same_run(about.spec):
            await asyncio.to_thread(self._save_best)
        if about.beats(self._best.about) if self._best else self._checkpoints.improves(about):
            self._best = _Best(about, head.run.learner.named(head.state.weights))
        if not head.seal.round % head.run.spec.save_every:
            await asyncio.to_thread(self._save, head, about)
            if self._validating and self._node.mirror:
                self._node.mirror.publish_checkpoint(self._checkpoints.folder / about.name)

    def save(self, head: Head) -> None:
        """Write a checkpoint now."""
        loss = self._last.loss if self._last and self._last.state_hash == head.state.hash else None
        self._save(head, _about(head, loss))

    def _save_best(self, unless: About | None = None) -> None:
        with self._saving:
            best = self._best
            self._best = None
            if best is not None and best.about != unless:
                self._checkpoints.save(best.about, {"weights": best.weights})

    def _save(self, head: Head, about: About) -> None:
        self._save_best(unless=about)
        named = head.run.learner.named
        groups = {"weights": named(head.state.weights), "momentum": named(head.state.momentum)}
        with self._saving:
            self._checkpoints.save(about, groups)
