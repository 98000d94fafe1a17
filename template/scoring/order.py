"""The order in which a validator asks for a round's updates. It may stop anywhere in it."""

import hashlib
import math
from collections.abc import Callable, Sequence

from template.metagraph import Neuron
from template.scoring.standings import Standing, Standings

NEWCOMERS_FOR_EACH_OTHER = 3  # while there are any, they get three places in four
UNTESTED_WEIGHT = 2.0  # in the draw for those places, where a stock miner that is short of proof has 1
DOUBTED_WEIGHT = 0.2  # in the same, of one that has failed or shown no work
NEWEST_SHARE = 0.1  # of the miners, that registered last. They must be paid before their immunity ends.
NEWEST_FACTOR = 20.0  # on such a miner's weight in that draw


def _chance(seed: str, *names: object) -> float:
    """A number over 0 and under 1 that only the seed foretells. It is the same on every machine."""
    digest = hashlib.sha256("/".join(map(str, ("order", seed, *names))).encode()).digest()
    return (int.from_bytes(digest[:6]) + 0.5) / 2**48


def _usual_weight(standing: Standing) -> float:
    """Tests go where the pay goes, as a large miner's work is harder to measure and its update is worth more."""
    return max(1.0, standing.compute) if standing.proven else 1.0


def _newcomer_weight(standing: Standing, *, is_newest: bool) -> float:
    """When a run starts everyone is a newcomer, and the newest could not wait for them all."""
    if standing.rounds and (standing.rounds[-1].failed or standing.shows_no_work):
        return DOUBTED_WEIGHT
    weight = max(1.0, standing.size) if standing.rounds else UNTESTED_WEIGHT
    return weight * NEWEST_FACTOR if is_newest else weight


def screening_order(miners: Sequence[Neuron], standings: Standings, seed: str) -> list[Neuron]:
    """Two lotteries, one among all miners and one among newcomers, whose winners take turns.

    The `seed` is the hash of the block at the commit deadline. No miner knows it when it commits, and all validators
    do afterwards, so they test much the same miners.

    A miner's chance never depends on when it was last tested, or it could tell when rubbish is safe. Nor does it rise
    when its pay falls, or it could work only while it is tested often. It is a newcomer only once.
    """

    def drawn(among: Sequence[Neuron], weight: Callable[[Neuron], float]) -> list[Neuron]:
        return sorted(among, key=lambda miner: -math.log(_chance(seed, miner.uid)) / weight(miner))

    def newcomer_weight(miner: Neuron) -> float:
        is_newest = miner.registered_at > registrations[int(NEWEST_SHARE * len(miners))]
        return _newcomer_weight(standings.of(miner), is_newest=is_newest)

    registrations = sorted((miner.registered_at for miner in miners), reverse=True)
    start = 2 * _chance(seed, "start")  # so that either kind can have the first place
    everyone = drawn(miners, lambda miner: _usual_weight(standings.of(miner)))
    places = {miner.uid: start + turn * NEWCOMERS_FOR_EACH_OTHER for turn, miner in enumerate(everyone)}
    newcomers = [miner for miner in miners if standings.of(miner).probation]
    for turn, miner in enumerate(drawn(newcomers, newcomer_weight)):
        places[miner.uid] = min(places[miner.uid], turn + 0.5)
    return sorted(everyone, key=lambda miner: places[miner.uid])
