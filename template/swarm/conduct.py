"""What this node has seen of its peers: how fast they send, and whether they have failed it of late."""

import logging
from collections.abc import Sequence
from statistics import median

from template.protocol import Peer

BENCH_ROUNDS = 2  # for which a peer that failed is asked last, and gets no parts to reduce
LIAR_ROUNDS = 8  # the same, for one that sent wrong bytes
LATENCY = 0.25  # seconds added to each timing, so that small transfers, which measure nothing, come out alike
RATE_RANGE = 4  # no peer counts as more than this many times faster or slower than the median
log = logging.getLogger(__name__)


class Conduct:
    """By UID, since a new peer ID costs nothing."""

    def __init__(self) -> None:
        self.round = 0
        self._rates: dict[int, float] = {}
        self._failed_in: dict[int, int] = {}
        self._benched_until: dict[int, int] = {}

    def begin_round(self, number: int) -> None:
        if number < self.round:  # a run that begins anew counts from 1
            self._benched_until.clear()
        self.round = number

    def delivered(self, peer: Peer, size: int, seconds: float) -> None:
        rate = size / (seconds + LATENCY)
        self._rates[peer.uid] = (self._rates.get(peer.uid, rate) + rate) / 2

    def failed(self, peer: Peer, what: str, *, lied: bool) -> None:
        log.log(logging.DEBUG if self._failed_in.get(peer.uid) == self.round else logging.WARNING, "%s %s", peer, what)
        until = self.round + (LIAR_ROUNDS if lied else BENCH_ROUNDS)
        self._failed_in[peer.uid] = self.round
        self._benched_until[peer.uid] = max(until, self._benched_until.get(peer.uid, 0))

    def benched(self, peer: Peer) -> bool:
        return self.round <= self._benched_until.get(peer.uid, -1)

    def bandwidths(self, peers: Sequence[Peer]) -> list[float]:
        """In bytes a second. A peer that has not been measured gets the median."""
        usual = median([self._rates[peer.uid] for peer in peers if peer.uid in self._rates] or [1.0])
        return [min(usual * RATE_RANGE, max(usual / RATE_RANGE, self._rates.get(peer.uid, usual))) for peer in peers]
