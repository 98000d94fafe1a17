"""A long round's packed update, kept on disk from before its commitment. No peer can fetch it from there."""

import asyncio
import logging
from collections.abc import Sequence

import numpy as np
import torch

from template.consensus import Round
from template.miner.packing import shelve_update
from template.node.head import Head
from template.node.node import Node, surviving
from template.protocol import Count, Manifest, Message
from template.storage.parcels import Parcel

log = logging.getLogger(__name__)


class Window(Message):
    """When a kept update is served. Its manifest says all else."""

    round: Count
    commit: int  # blocks, as is the next
    end: int

    @classmethod
    def of(cls, round_: Round) -> "Window":
        return cls(round=round_.number, commit=round_.commit, end=round_.end)


class KeptUpdate:
    """That of the last long round in which this miner trained."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._parcel = Parcel(node.folder, "update", Window)

    async def keep(self, round_: Round, blobs: Sequence[bytes]) -> None:
        if round_.is_long:
            await asyncio.to_thread(self._write, round_, blobs)
        else:
            self._parcel.remove()

    def _write(self, round_: Round, blobs: Sequence[bytes]) -> None:
        tensors = {f"{at:08d}": torch.from_numpy(np.frombuffer(blob, np.uint8).copy()) for at, blob in enumerate(blobs)}
        self._parcel.write(Window.of(round_), tensors)

    def _blobs(self) -> list[bytes]:
        return [values.numpy().tobytes() for _, values in sorted((self._parcel.tensors() or {}).items())]

    async def of(self, round_: Round, head: Head) -> list[bytes] | None:
        """Its manifest and parts, if it is this miner's for that round, on the head's state. Raises BadMessage."""
        node = self._node
        if self._parcel.label() != Window.of(round_) or not (blobs := await asyncio.to_thread(self._blobs)):
            return None
        found = Manifest.decode(blobs[0])
        wanted = (head.run.digest, head.state.hash, node.wallet.hotkey, node.swarm.peer_id)
        if (found.run, found.base, found.signer, found.peer_id) != wanted:
            return None
        log.info("Going on with the update that was kept for round %d", round_.number)
        return blobs

    async def serve_when_due(self) -> None:
        """For a miner that has just started. Joining can take minutes, and validators need not wait for that."""
        node = self._node
        if (window := self._parcel.label()) is None or node.metagraph.block >= window.end:
            return
        async with node.chain.deadline(window.commit) as passed:
            await passed.wait()
        is_due = node.chain.last_seen >= window.commit and self._parcel.label() == window
        if is_due and (blobs := await asyncio.to_thread(self._blobs)):
            with surviving("serve the update that was kept"):
                node.publish(await asyncio.to_thread(shelve_update, node.blobs, blobs, window.round))
