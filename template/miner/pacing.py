"""Fitting a miner's training into the round: its batch, the steps that it takes ahead, and the block where it stops."""

import logging
import math

from template.consensus import FREE_BLOCKS, Round
from template.spec import Inner
from template.training.tuning import StepTime

THINNEST = 4  # the spec's batch is divided by at most this. A slower machine takes fewer steps.
FILL = 0.9  # of the training phase, that a miner with time to spare counts on
OVERFILL = 1.04  # of the time, that a batch is chosen for. A last step that is not taken costs less than a wait.
CAUTION = 1.25  # on the last round's timing
SPARE_SHARE = 0.02  # of the training phase, which is left over even before anything has been timed
SPARE_BLOCKS = 25  # the most that this comes to
log = logging.getLogger(__name__)


def batch_for(inner: Inner, rows: float, unit: int = 1) -> int:
    """For a miner with time for so many rows. It has whole micro-batches of `unit` rows, where that costs little."""
    fitting = rows / inner.steps
    rounded = unit * round(fitting / unit) if fitting >= 8 * unit else round(fitting)
    return max(math.ceil(inner.batch / THINNEST), min(inner.max_batch, rounded))


def rows_in(seconds: float, steps: int, step: StepTime) -> float:
    """For which a batch is chosen, if so many steps are to fill that time."""
    return steps * max(0.0, step.batch_in(OVERFILL * seconds / steps))


class Pacer:
    """Chooses a miner's batch. It learns a step's time from each round's training, with all that goes with it."""

    def __init__(self, inner: Inner, step: StepTime) -> None:
        self._inner = inner
        self._step = step
        self._last: int | None = None

    def observe(self, rows: int, batch: int, seconds: float) -> None:
        if rows > 0 and seconds > 0:
            self._step *= seconds / (rows / batch * self._step.of(batch))

    def batch(self, seconds: float, unit: int) -> int:
        """The batch whose steps fill `seconds`, as nearly as the spec allows."""
        inner = self._inner
        rows = rows_in(seconds, inner.steps, self._step)
        batch = batch_for(inner, rows, unit)
        if batch != self._last:
            said = "Batch: %d rows (a stock miner's is %d, the run allows %d, and %.0f s have time for %d)"
            log.info(said, batch, inner.batch, inner.max_batch, seconds, rows / inner.steps)
        self._last = batch
        return batch

    def steps_past(self, seconds: float, batch: int) -> int:
        """How many of a round's steps do not fit in `seconds`."""
        return max(0, self._inner.steps - int(FILL * seconds / self._step.of(batch)))


def last_try(round_: Round) -> int:
    """The block after which training that has failed is not worth starting again."""
    return round_.stop - min(SPARE_BLOCKS, (round_.stop - round_.start) // 2)


class TrainingDeadline:
    """Works out when to stop training, for the commitment to land in time.

    After the stop come the step in hand, encoding, hashing, and the wait for a block. A large model needs longer.
    """

    def __init__(self) -> None:
        self._step = 0.0  # seconds, as is the next
        self._committing = 0.0
        self._early = 0  # blocks

    def note_step(self, seconds: float) -> None:
        self._step = seconds

    def note_commit(self, seconds: float, block_time: float) -> None:
        """Note the time from the end of training until the commitment was in a block. One block is the chain's own."""
        self._committing = max(0.0, seconds - block_time)

    def stop(self, round_: Round, block_time: float) -> int:
        """The block at which to stop. One stall must not cost the next round, so half of the time is always left."""
        needed = math.ceil(CAUTION * (self._step + self._committing) / block_time) - FREE_BLOCKS
        needed = max(needed, min(SPARE_BLOCKS, int(SPARE_SHARE * (round_.stop - round_.start))))
        early = min(needed, (round_.stop - round_.start) // 2)
        if early != self._early:
            log.info("Training stops %d blocks early, to leave time for the last step and the commitment", early)
        self._early = early
        return round_.stop - early
