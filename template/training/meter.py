"""How much a learner has trained, and a line in the log while that takes long."""

import logging
import time

NOTE_SECONDS = 30
log = logging.getLogger(__name__)


class Meter:
    """Counts the tokens and the seconds of training."""

    def __init__(self) -> None:
        self._tokens = 0
        self._seconds = 0.0
        self._since = self._noted = time.monotonic()

    def start(self) -> None:
        self._since = self._noted = time.monotonic()

    def count(self, tokens: int, done: int, steps: int) -> None:
        """Add the time since the last call."""
        now = time.monotonic()
        self._tokens = self._tokens + tokens
        self._seconds = self._seconds + now - self._since
        self._since = now
        if now > self._noted + NOTE_SECONDS:
            self._noted = now
            log.info("Training: step %d of %d", done, steps)

    def take(self) -> dict[str, float]:
        """The figures since the last call."""
        tokens = self._tokens
        seconds = self._seconds
        self._tokens = 0
        self._seconds = 0.0
        return {"tokens": tokens, "training_seconds": seconds, "tokens_per_second": tokens / (seconds or 1)}
