"""The order in which a validator asks for a round's updates. It may stop anywhere in it."""

import hashlib
import math
from collections import deque
from collections.abc import Sequence

from template.incentive.standings import Standing, Standings
from template.metagraph import Neuron

NEWCOMERS_SHARE = 0.25  # of the places, which go to miners that are not proven
DOUBTED_WEIGHT = 0.2  # in the draw for those places, of a miner that has shown no work. Any other has 1.


def _chance(seed: str, *names: object) -> float:
    """A number over 0 and under 1 that only the seed foretells. It is the same on every machine."""
    digest = hashlib.sha256("/".join(map(str, ("order", seed, *names))).encode()).digest()
    return (int.from_bytes(digest[:6]) + 0.5) / 2**48


def _weight(standing: Standing) -> float:
    return DOUBTED_WEIGHT if standing.rounds and standing.shows_no_work and not standing.proven else 1.0


def screening_order(miners: Sequence[Neuron], standings: Standings, seed: str) -> list[Neuron]:
    """Three proven miners for each one that is not, and both kinds drawn by the validator's secret `seed`.

    A proven miner's chance does not depend on when it was last tested, or it could tell when rubbish is safe.
    """

    def drawn_at(miner: Neuron) -> float:
        return -math.log(_chance(seed, miner.uid)) / _weight(standings.of(miner))

    drawn = sorted(miners, key=drawn_at)
    proven = deque(miner for miner in drawn if standings.of(miner).proven)
    rest = deque(miner for miner in drawn if not standings.of(miner).proven)
    order = []
    due = _chance(seed, "start")  # so that even the first place can be a newcomer's
    while proven and rest:
        turn, due = divmod(due + NEWCOMERS_SHARE, 1)
        order.append((rest if turn else proven).popleft())
    return [*order, *proven, *rest]
