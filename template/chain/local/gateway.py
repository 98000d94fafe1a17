"""What stands before a public endpoint: it counts each caller's requests, and may limit them."""

import asyncio
from collections import Counter


class Gateway:
    """Each caller has a bucket of requests, which refills at a steady rate."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()  # refused ones too
        self.refusals: Counter[str] = Counter()
        self._per_second: float | None = None
        self._burst = 0
        self._buckets: dict[str, tuple[float, float]] = {}  # what each held, and when

    def limit(self, per_second: float | None, burst: int) -> None:
        self._per_second = per_second
        self._burst = burst
        self._buckets.clear()

    def admit(self, caller: str, requests: int) -> float:
        """Zero if they may pass, and else the seconds to wait. Several pass as one does, and leave a debt."""
        if self._per_second is not None and requests:
            now = asyncio.get_running_loop().time()
            held, then = self._buckets.get(caller, (self._burst, now))
            held = min(self._burst, held + (now - then) * self._per_second)
            if held < 1:
                self.requests[caller] += 1
                self.refusals[caller] += 1
                return round((1 - held) / self._per_second + 0.002, 3)
            self._buckets[caller] = (held - requests, now)
        self.requests[caller] += requests
        return 0.0
