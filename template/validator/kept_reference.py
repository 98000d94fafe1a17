"""A long round's reference, kept on disk once it is trained. So a validator that restarts can still seal."""

import asyncio
import logging
from pathlib import Path

from template.consensus import Round
from template.node.progress import Task
from template.protocol import Count, Message
from template.storage.parcels import Parcel
from template.training.job import Update

DELTA = "delta"
log = logging.getLogger(__name__)


class Finished(Message):
    """Which task a kept reference came of."""

    task: Task
    rows: Count


class KeptReference:
    """That of one task, in a validator's `folder`."""

    def __init__(self, folder: Path, task: Task) -> None:
        self._parcel = Parcel(folder, "reference", Finished)
        self._task = task

    async def keep(self, round_: Round, reference: Update) -> None:
        if round_.is_long:
            label = Finished(task=self._task, rows=reference.rows)
            await asyncio.to_thread(self._parcel.write, label, {DELTA: reference.delta})
        else:
            self._parcel.remove()

    async def find(self) -> Update | None:
        label = self._parcel.label()
        if label is None or label.task != self._task or not (tensors := await asyncio.to_thread(self._parcel.tensors)):
            return None
        log.info("Going on with the reference that was kept for round %d", label.task.round)
        return Update(tensors[DELTA], label.rows)
