"""Where a round's time went."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Phases:
    """The seconds that a neuron spends in each phase of a round."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._since = time.monotonic()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.add(phase, time.monotonic() - began)

    def add(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def take(self) -> dict[str, float]:
        """The seconds in each phase since the last call. What is left over was spent waiting for blocks."""
        spent = dict(self._seconds)
        now = time.monotonic()
        spent["wait"] = max(0.0, now - self._since - sum(spent.values()))
        self._seconds.clear()
        self._since = now
        return spent
