"""The batch that a miner takes: the largest that the spec allows and the training phase has time for."""

import logging

from template.spec import Inner

FILL = 0.9  # of the time, which leaves some for a step that is slower than the last
log = logging.getLogger(__name__)


class Pacer:
    """Learns how long a row takes from each stretch of training, with all that goes with it."""

    def __init__(self, inner: Inner, rows: int, seconds: float) -> None:
        self._inner = inner
        self._seconds_a_row = seconds / rows
        self._last: int | None = None

    def observe(self, rows: int, seconds: float) -> None:
        if rows > 0 and seconds > 0:
            self._seconds_a_row = seconds / rows

    def batch(self, seconds: float, unit: int) -> int:
        """For a round with `seconds` to train in. Whole micro-batches of `unit` rows, where that costs little.

        Never under the spec's own: a machine that is too slow for that takes some of its steps ahead instead.
        """
        inner = self._inner
        fitting = int(FILL * seconds / inner.steps / self._seconds_a_row)
        rounded = fitting - fitting % unit if 8 * unit <= fitting < inner.max_batch else fitting
        batch = max(inner.batch, min(inner.max_batch, rounded))
        if batch != self._last:
            said = "Batch: %d rows (the run allows %d to %d, and %.0f s have time for %d)"
            log.info(said, batch, inner.batch, inner.max_batch, seconds, fitting)
        self._last = batch
        return batch
