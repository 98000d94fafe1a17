"""How much earlier than the round says a miner must stop training, for its commitment to land in time."""

import logging
import math

from template.consensus import Round

CAUTION = 1.25  # on the last round's timing
FREE_BLOCKS = 1  # that the round's own margin leaves, when finality is three blocks late
LONG_ROUND_SHARE = 0.02  # of a long round's training, which is left over even before anything has been timed
LONG_ROUND_BLOCKS = 25  # the most that this comes to
log = logging.getLogger(__name__)


class Margin:
    """After the stop come the step in hand, encoding, hashing, and the wait for a block. A large model needs longer."""

    def __init__(self) -> None:
        self._step = 0.0  # seconds, as is the next
        self._committing = 0.0
        self._early = 0  # blocks

    def note_step(self, seconds: float) -> None:
        self._step = seconds

    def note_commit(self, seconds: float, block_time: float) -> None:
        """From the end of training until the commitment was in a block, of which one block is the chain's own."""
        self._committing = max(0.0, seconds - block_time)

    def stop(self, round_: Round, block_time: float) -> int:
        """The block at which to stop. One stall must not cost the next round, so half of the time is always left."""
        needed = math.ceil(CAUTION * (self._step + self._committing) / block_time) - FREE_BLOCKS
        if round_.is_long:
            needed = max(needed, min(LONG_ROUND_BLOCKS, int(LONG_ROUND_SHARE * (round_.stop - round_.start))))
        early = min(max(0, needed), (round_.stop - round_.start) // 2)
        if early != self._early:
            log.info("Training stops %d blocks early, to leave time for the last step and the commitment", early)
        self._early = early
        return round_.stop - early
