"""Which reducer averages which parts."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from template.protocol import Peer, Reducer

SLACK = 1.1  # bandwidths are noisy, and a part that moves has its inputs fetched after the seal


def parts_of(reducers: Sequence[Reducer], peer_id: str) -> list[int]:
    return sorted({i for r in reducers if r.peer.peer_id == peer_id for i in range(r.start, r.stop)})


def peers_of(reducers: Sequence[Reducer]) -> list[Peer]:
    """Each once, however many runs of parts it has."""
    return list({reducer.peer.peer_id: reducer.peer for reducer in reducers}.values())


def _deal(parts: int, bandwidths: Sequence[float], held: Counter[int]) -> list[int]:
    """The places in `bandwidths` that take `parts` more. Each goes to the peer that would be done soonest."""
    counts = held.copy()
    takers = []
    heapq.heapify(queue := [((counts[at] + 1) / rate, at) for at, rate in enumerate(bandwidths)])
    for _ in range(parts):
        takers.append(at := queue[0][1])
        counts[at] += 1
        heapq.heapreplace(queue, ((counts[at] + 1) / bandwidths[at], at))
    return sorted(takers)


def share_parts(
    peers: Sequence[Peer], parts: int, bandwidths: Sequence[float], before: Sequence[Reducer] = ()
) -> tuple[Reducer, ...]:
    """Share the parts out in proportion to bandwidth.

    A peer has fetched ahead for the parts that it had `before`, so it keeps as many as it can serve within SLACK
    times the shortest all-reduce.
    """
    if not peers or not parts:
        return ()
    shortest = max(count / bandwidths[at] for at, count in Counter(_deal(parts, bandwidths, Counter())).items())
    owners: dict[int, int] = {}  # each part's place in `peers`
    for at, peer in enumerate(peers):
        kept = [index for index in parts_of(before, peer.peer_id) if index < parts]
        owners |= dict.fromkeys(kept[: int(SLACK * shortest * bandwidths[at])], at)
    free = sorted(set(range(parts)).difference(owners))
    owners.update(zip(free, _deal(len(free), bandwidths, Counter(owners.values())), strict=True))
    runs = (list(run) for _, run in groupby(range(parts), owners.get))
    return tuple(Reducer(peer=peers[owners[run[0]]], start=run[0], stop=run[-1] + 1) for run in runs)
