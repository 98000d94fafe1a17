"""What a node keeps of the rounds that it has followed, on disk and in its bucket, and for how long."""

from __future__ import annotations

import asyncio
import logging
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from template.data.dataset import kept_blobs
from template.node.anchors import HELD, is_anchor, lend_state, step_rounds, store_state
from template.node.head import Head
from template.protocol import Seal
from template.storage.blobs import round_shelf, step_shelf
from template.storage.checkpoints import About, Checkpoints
from template.storage.history import forget_old_rounds

if TYPE_CHECKING:  # it brings in the SDK and hivemind, which the GPU benchmark does without
    from template.node.node import Node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Best:
    about: About
    weights: dict[str, Tensor]


def _about(head: Head, loss: float | None) -> About:
    seal = head.seal
    return About(spec=head.run.spec, round=seal.round, loss=loss, state_hash=head.state.hash, run=seal.run)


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
        self._saving = threading.RLock()  # a stop cancels the wait for a save, but not its thread
        self._run: str | None = None  # whose checkpoints the folder is known to hold
        self._owes_anchor = False  # which a full disk can leave so for many rounds
        self._owes_checkpoint = False
        self._left: str | None = None  # the seal of the last head that was kept for good

    async def joined(self, head: Head) -> None:
        await asyncio.to_thread(lend_state, self._node.blobs, head.state, HELD)
        self._owes_anchor = self._validating and head.seal.parent is None
        await self._store(head)

    async def adopted(self, head: Head, before: Seal) -> None:
        """Serve the new head's state, and drop what has grown too old."""
        node = self._node
        seal = head.seal
        await asyncio.to_thread(lend_state, node.blobs, head.state, HELD)
        if self._validating and seal.signer != node.wallet.hotkey:
            node.publish([seal.digest, *seal.parts])
        anchored = self._owes_anchor = self._owes_anchor or is_anchor(seal, before, head.run.spec)
        kept = node.settings.keep_rounds
        await asyncio.to_thread(node.blobs.drop_before, round_shelf(max(0, seal.round + 1 - kept)))
        await self._store(head)  # before any older anchor goes
        steps = step_rounds(head.run.spec, kept)
        await asyncio.to_thread(node.blobs.drop_before, step_shelf(max(0, seal.round + 1 - steps)))
        if anchored and node.mirror:
            node.mirror.tidy(node.settings.checkpoints)

    async def _store(self, head: Head) -> None:
        """After it, not even a power cut loses the head's state."""
        if self._owes_anchor:
            await self.anchor(head)
            self._owes_anchor = False
        await asyncio.to_thread(self._node.blobs.flush_steps)
        await asyncio.to_thread(self._begin_run, head)

    def _begin_run(self, head: Head) -> None:
        with self._saving:
            if self._run != head.seal.run:
                self._save_best()
                if home := self._checkpoints.begin(_about(head, None)):
                    log.info("The last and best weights of the run before are kept in %s", home)
                self._run = head.seal.run

    def leave(self, head: Head | None) -> None:
        """Keep a head for good, with the best before it. Its run is over, or has gone far back."""
        with self._saving:
            if head is not None and head.seal.digest != self._left:  # as on a second try
                self.save(head)
                self._left = head.seal.digest
            if home := self._checkpoints.set_aside():
                log.info("The last and best weights so far are kept in %s", home)
            self._last = None

    async def sweep(self, head: Head, playing: int) -> None:
        """Drop what rounds with no seal have left: their updates, and the averages that this node proposed.

        Drop the oldest seals and tallies too.
        """
        blobs = self._node.blobs
        oldest = max(0, playing + 1 - self._node.settings.keep_rounds)
        newest = max(playing, head.seal.round)
        needed = step_rounds(head.run.spec, self._node.settings.keep_rounds)

        def is_stale(shelf: str) -> bool:
            return not round_shelf(oldest) <= shelf <= round_shelf(newest)

        def came_to_nothing(shelf: str) -> bool:
            return step_shelf(head.seal.round) < shelf < step_shelf(max(0, playing - needed))

        await asyncio.to_thread(blobs.drop, "round", is_stale)
        await asyncio.to_thread(blobs.drop, "step", came_to_nothing)
        await asyncio.to_thread(forget_old_rounds, blobs, head.seal.round, needed)

    async def anchor(self, head: Head) -> None:
        digests = await asyncio.to_thread(store_state, self._node.blobs, head.state, step_shelf(head.seal.round))
        if self._validating:
            inputs = [blob.digest for blob in kept_blobs(head.run.dataset.index)]
            self._node.publish([head.seal.charter, head.run.charter.data, *inputs, *digests])

    async def finished(self, head: Head, loss: float | None) -> None:
        """Note a round's end, and write a checkpoint if one is due."""
        about = _about(head, loss)
        if about != self._last:
            self._last = about
            self._owes_checkpoint |= not head.seal.round % head.run.spec.save_every
            await asyncio.to_thread(self._note_if_best, head, about)
        if self._owes_checkpoint:
            await asyncio.to_thread(self._save, head, about)
            if self._validating and self._node.mirror:
                self._node.mirror.publish_checkpoint(self._checkpoints.folder / about.name)

    def _note_if_best(self, head: Head, about: About) -> None:
        self._begin_run(head)
        if self._best and not self._best.about.spec.same_run(about.spec):
            self._save_best()
        if about.beats(self._best.about) if self._best else self._checkpoints.improves(about):
            self._best = _Best(about, head.run.learner.named(head.state.weights))

    def save(self, head: Head) -> None:
        """Write a checkpoint now."""
        loss = self._last.loss if self._last and self._last.state_hash == head.state.hash else None
        self._save(head, _about(head, loss))

    def _save_best(self, unless: About | None = None) -> None:
        with self._saving:
            best = self._best
            if best is not None and best.about != unless:
                self._checkpoints.save(best.about, {"weights": best.weights})
                self._best = None

    def _save(self, head: Head, about: About) -> None:
        named = head.run.learner.named
        groups = {"weights": named(head.state.weights), "momentum": named(head.state.momentum)}
        with self._saving:
            self._begin_run(head)
            self._save_best(unless=about)
            self._checkpoints.save(about, groups)
            self._best = None
            self._owes_checkpoint = False
