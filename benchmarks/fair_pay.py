"""Whether pay follows FLOPs: for miners of unlike sizes, and for the best tactic that a search can find."""

import math
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.arena import Player, open_contest
from benchmarks.contests import CLOCK, contest_data, settled_pay, warm_rounds
from benchmarks.learners import WORKERS, Metered
from benchmarks.tactics import SUSPECTS, Tactic, single_changes
from template.data.dataset import Dataset
from template.scoring.signals import Signals, usual_gain
from template.scoring.yardstick import Evidence
from template.spec import Spec
from template.training.job import TRUSTED, Job, Update

SIZES = (0.25, 0.5, 2, 4, 8)  # times the spec's batch
OVERCLAIMS = (Tactic(claim=1.25), Tactic(batch=2, claim=1.5), Tactic(batch=4, claim=1.5))
STOCK_MINERS = 4
TABLE = 16  # tactics in one contest of the search
SEARCH_ROUNDS = 4
GENERATIONS = 2  # after the first, of one table each
PARENTS = 4
FINALISTS = 6
FRESH_SEEDS = 1000  # past those of the finals, the search's begin here


@dataclass(frozen=True)
class Cost:
    """A tactic's FLOPs in a round, where a stock miner's are 1."""

    model: float  # of the forward and backward passes
    whole: float  # with the optimisers' products


class Referee:
    """Plays tactics beside stock miners under the product's own scoring, and counts what they cost."""

    def __init__(self, pool: Executor, spec: Spec, dataset: Dataset, warm: int) -> None:
        self._pool = pool
        self._spec = spec.changed(inner={"max_batch": int(max(SIZES) * spec.inner.batch)})
        self._dataset = dataset
        self._warm = warm
        self._learner = Metered(self._spec, dataset)
        self._job = Job(self._learner, dataset, self._learner.weights(), 1, 0, "", "metered", spec.inner.batch)
        self._flops: dict[Tactic, tuple[int, int]] = {}
        self.evidence: dict[Tactic, list[tuple[Signals, Evidence]]] = defaultdict(list)  # of all contests so far

    def _flops_of(self, tactic: Tactic) -> tuple[int, int]:
        """What it takes from its accomplice costs nothing. Only its batch, steps and layers change a product."""
        tactic = replace(tactic, rate=1, copied=0, claim=1, carried=TRUSTED, waits=False)
        if tactic not in self._flops:
            strategy = tactic.strategy(lambda job: Update(job.weights.clone(), 1))
            self._flops[tactic] = self._learner.flops_of(lambda: strategy(self._job))
        return self._flops[tactic]

    def cost(self, tactic: Tactic) -> Cost:
        """Not while a contest is under way. One that waits has paid for the FLOPs of the sync as well."""
        busy = 1 - CLOCK.sync if tactic.waits else 1
        pairs = zip(self._flops_of(tactic), self._flops_of(Tactic()), strict=True)
        return Cost(*(own / busy / stock for own, stock in pairs))

    def _contest(self, seed: int, tactics: Sequence[Tactic], rounds: int) -> list[float]:
        """Each one's pay, where a stock miner's is 1."""
        learner = Metered(self._spec.changed(seed=seed), self._dataset)
        with open_contest(learner, self._dataset, CLOCK, self._warm) as arena:
            stock = [Player("honest", Tactic().strategy(arena.accomplice)) for _ in range(STOCK_MINERS)]
            players = [Player(str(tactic), tactic.strategy(arena.accomplice)) for tactic in tactics]
            arena.seat(stock + players)
            for _ in range(rounds):
                arena.play(validators=1)
        for tactic, player in zip([Tactic()] * STOCK_MINERS + list(tactics), stock + players, strict=True):
            self.evidence[tactic] += player.evidence
        wage = fmean(map(settled_pay, stock))
        return [settled_pay(player) / wage if wage else 0.0 for player in players]

    def pay_per_flop(self, tables: Mapping[int, Sequence[Tactic]], rounds: int) -> dict[Tactic, float]:
        """One contest for each seed, among that seed's tactics. A tactic that plays in several gets its mean."""
        costs = {tactic: self.cost(tactic).model for tactics in tables.values() for tactic in tactics}
        contests = {seed: self._pool.submit(self._contest, seed, tables[seed], rounds) for seed in tables}
        wait(contests.values())
        found = defaultdict(list)
        for seed, contest in contests.items():
            for tactic, pay in zip(tables[seed], contest.result(), strict=True):
                found[tactic].append(earned := pay / costs[tactic])
                print(f"seed {seed}, {tactic}: {earned:.2f} for a FLOP", file=sys.stderr)
        return {tactic: fmean(each) for tactic, each in found.items()}


def _usual(tests: Sequence[tuple[Signals, Evidence]]) -> dict[str, float]:
    """The mean signals, where a stock miner's work and the reference's gain are 1."""
    return {
        "work": fmean(evidence.work for _, evidence in tests),
        "measured_work": fmean(signals.work.value if signals.work else 0 for signals, _ in tests),
        "error": fmean(evidence.error for _, evidence in tests),
        "gain": fmean(evidence.gain * usual_gain(evidence.size) for _, evidence in tests),
        "likeness": fmean(signals.likeness for signals, _ in tests),
    }


def size_pay(referee: Referee, seeds: Sequence[int], rounds: int) -> dict[str, Any]:
    """Honest miners of each size, and beside them some that claim more rows than they train."""
    honest = [Tactic(batch=size) for size in SIZES]
    earned = referee.pay_per_flop(dict.fromkeys(seeds, (*honest, *OVERCLAIMS)), rounds)
    by_size = {f"{tactic.batch:g}x": earned[tactic] for tactic in honest}
    return {
        "size_pay": by_size,
        "size_pay_low": min(1, *by_size.values()),
        "size_pay_high": max(1, *by_size.values()),
        "overclaim_pay": {str(tactic): earned[tactic] for tactic in OVERCLAIMS},
        "size_signals": {f"{each.batch:g}x": _usual(referee.evidence[each]) for each in (Tactic(), *honest)},
    }


def sizes_alone(spec: Spec, data: Path | None, seeds: Sequence[int], rounds: int, late: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WORKERS) as pool:
        referee = Referee(pool, spec, contest_data(spec, data, Path(scratch)), warm_rounds(spec, late))
        return size_pay(referee, seeds, rounds) | {"seeds": list(seeds), "rounds": rounds}


class Search:
    """Climbs from the stock miner and some known tricks, by short contests whose luck the finals then take out."""

    def __init__(self, referee: Referee, seed: int) -> None:
        self._referee = referee
        self._seed = seed
        self._chance = random.Random(seed)
        self.found: dict[Tactic, float] = {}  # pay for a FLOP

    def best(self, count: int) -> list[Tactic]:
        return sorted(self.found, key=self.found.__getitem__, reverse=True)[:count]

    def try_out(self, tactics: Sequence[Tactic]) -> None:
        count = WORKERS * math.ceil(len(tactics) / TABLE / WORKERS)
        tables = {self._seed + len(self.found) + first: tactics[first::count] for first in range(count)}
        self.found |= self._referee.pay_per_flop(tables, SEARCH_ROUNDS)

    def next_generation(self) -> list[Tactic]:
        children: list[Tactic] = []
        while len(children) < TABLE:
            child = self._chance.choice(self.best(PARENTS)).neighbour(self._chance)
            if child not in (*self.found, *children, Tactic()):
                children.append(child)
        return children


def search(spec: Spec, data: Path | None, seeds: Sequence[int], rounds: int, late: bool) -> dict[str, Any]:
    """Only the finals, on `seeds`, give the figures."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WORKERS) as pool:
        referee = Referee(pool, spec, contest_data(spec, data, Path(scratch)), warm_rounds(spec, late))
        climb = Search(referee, max(seeds) + FRESH_SEEDS)
        climb.try_out([*single_changes(), *SUSPECTS])
        for _ in range(GENERATIONS):
            climb.try_out(climb.next_generation())
        finals = referee.pay_per_flop(dict.fromkeys(seeds, climb.best(FINALISTS)), rounds)
        finds = {
            str(tactic): {
                "in_search": climb.found[tactic],
                "pay_per_flop": earned,
                "with_optimiser": earned * referee.cost(tactic).model / referee.cost(tactic).whole,
            }
            for tactic, earned in finals.items()
        }
    best = max(finds, key=lambda name: finds[name]["pay_per_flop"])
    return {
        "best_pay_per_flop": finds[best]["pay_per_flop"],
        "best": best,
        "finds": finds,
        "tried": len(climb.found),
        "seeds": list(seeds),
        "seconds": round(time.monotonic() - began),
    }
