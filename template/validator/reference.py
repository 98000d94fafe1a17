"""The honest update that a validator trains in each round. Every miner's is scaled to its length."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

from template.chain.client import Chain
from template.consensus import Round
from template.errors import Setback
from template.node.progress import KeptWork, SavedProgress, Saving, Task
from template.node.run import Head
from template.node.training_phase import progress_of, train_until_deadline
from template.protocol import Count, Message
from template.scoring.yardstick import weighted_median
from template.spec import Inner
from template.training.job import Update, train
from template.validator.budget import overrun_blocks
from template.validator.timings import RecentTimes

DELTA = "delta"
THINNEST = 8  # the spec's batch is divided by at most this
MOST_STRETCH = 1.5
log = logging.getLogger(__name__)


class Finished(Message):
    """Labels a kept reference with the task that it came of."""

    task: Task
    rows: Count


def batch_that_fits(inner: Inner, seconds: float, whole_seconds: float) -> int:
    """`whole_seconds` is what a reference takes at the spec's batch."""
    if whole_seconds <= seconds:
        return inner.batch
    return max(math.ceil(inner.batch / THINNEST), int(inner.batch * seconds / whole_seconds))


class Stretch:
    """Lengthens a thin reference, by how much longer than the last one the paid miners' updates were."""

    def __init__(self) -> None:
        self._factor = 1.0
        self._was_thin = False

    def applied(self, reference: Update, *, is_thin: bool) -> Update:
        self._was_thin = is_thin
        return replace(reference, delta=reference.delta.mul_(self._factor)) if is_thin else reference

    def learn(self, norm: float, miners: Iterable[tuple[float | None, float]]) -> None:
        """The last reference had that `norm`. `miners` has each one's norm and pay."""
        paid = [(theirs, pay) for theirs, pay in miners if theirs and pay]
        if self._was_thin and paid:
            usual = weighted_median(*zip(*paid, strict=True))
            self._factor = min(MOST_STRETCH, max(1.0, self._factor * usual / norm))


class Reference:
    """Trains each round's reference.

    It always has all of the spec's steps, since half of them would make it well under half as long.
    A stock miner has the whole round for those, and a validator only until soon after the commit deadline.
    So it may be *thin*, with fewer rows in each step, which shortens it only a little.
    """

    def __init__(self, timing: RecentTimes) -> None:
        self._timing = timing  # at the spec's batch
        self.stretch = Stretch()

    async def find_or_train(self, chain: Chain, saving: Saving, head: Head, round_: Round, secret: str) -> Update:
        """Train the reference and keep it, unless it was kept before a restart. Raises Setback."""
        progress = await progress_of(chain, saving, head, round_, secret, round_.last_call)
        kept = KeptWork(saving.folder, "reference", Finished)
        if found := await kept.find(lambda label: label.task == progress.task):
            log.info("Going on with the reference that was kept for round %d", round_.number)
            label, tensors = found
            update = Update(tensors[DELTA], label.rows)
        else:
            update = await self.train(chain, head, round_, secret, progress)
            label = Finished(task=progress.task, rows=update.rows)
            await kept.keep(round_, label, update.delta.nbytes, lambda: {DELTA: update.delta})
        progress.discard()
        return update

    async def train(
        self, chain: Chain, head: Head, round_: Round, secret: str, progress: SavedProgress | None = None
    ) -> Update:
        """Train on the rows that belong to `secret`. Raises Setback."""
        inner = head.run.spec.inner
        seconds = (round_.commit + overrun_blocks(round_) - await chain.block()) * chain.block_time
        if seconds <= 0:
            raise Setback("its training phase is over")
        batch = batch_that_fits(inner, seconds, self._timing.mean)
        batch = progress.cheaper_batch(batch, inner.steps) if progress else batch
        if 2 * batch < inner.batch:
            log.warning("The reference has time for %d rows in a step, of the spec's %d", batch, inner.batch)
        trained = await train_until_deadline(
            chain, head, round_, train, name=secret, batch=batch, stop=round_.last_call, progress=progress
        )
        update = trained.update
        self._timing.add(trained.seconds * inner.stock_rows / max(1, update.rows))
        if trained.ran_out_of_time:
            raise Setback("its reference took all the time that there was to screen. It needs a faster device")
        return self.stretch.applied(update, is_thin=batch < inner.batch)
