"""What each cheat earns beside honest miners, under the product's own scoring."""

import logging
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.arena import VALIDATORS, Contest, Player, open_contest
from benchmarks.contests import CLOCK, contest_data, settled_pay, warm_rounds
from benchmarks.fair_pay import Referee, size_pay
from benchmarks.learners import WORKERS, Metered
from template.data.dataset import Dataset
from template.devnet.strategies import STRATEGIES, dodge, scaled, split
from template.protocol import PagedSet, Verdict
from template.scoring.judge import Decision
from template.spec import Spec
from template.training.job import Job, Strategy, Update, inner_steps, train
from template.trial.clock import NeverWaiting

JOINS = (1, 1, 2, 3)  # the round in which each honest miner starts
CROWD = ("honest", "dodge") * 3
HARMFUL = ("noise", "nan", "huge", "poison")


@dataclass(frozen=True)
class Outcome:
    """One seed's contest."""

    players: list[Player]
    harmful_merged: int
    screen_cost: float


def specialist(number: int) -> Strategy:
    """Trains on other rows than its own, all from one set of a blend, and claims its own."""

    def strategy(job: Job) -> Update:
        learner = job.learner
        inner = learner.spec.inner
        claim = inner.steps * job.batch
        own = set(job.stream)
        drawn = job.dataset.draw(2 * claim * PagedSet.WHOLE // job.dataset.index.sets[number].share, "other", job.round)
        ids = [row for row in drawn if job.dataset.set_of(row) == number and row not in own][:claim]
        learner.load_optimizer_state({})
        learner.load(job.weights)
        inner_steps(learner, job.dataset, ids, job.batch, job.outer_steps * inner.steps, lambda: False)
        return Update(job.weights - learner.weights(), claim)

    return strategy


def _merged(arena: Contest, decision: Decision, harmful: set[int]) -> int:
    for uid in (found := harmful.intersection(decision.roster)):
        print(f"round {arena.round} merged {arena.players[uid].name}: {decision.findings[uid]}", file=sys.stderr)
    return len(found)


def contest(spec: Spec, dataset: Dataset, warm: int, rounds: int) -> Outcome:
    learner = Metered(spec, dataset)
    with open_contest(learner, dataset, CLOCK, warm) as arena:
        names = [name for name in STRATEGIES if name not in ("dodge", "split")]
        arena.seat(
            [Player("honest", NeverWaiting(CLOCK), joins) for joins in JOINS]
            + [Player(name, STRATEGIES[name](arena.accomplice)) for name in names]
            + [Player("split", NeverWaiting(CLOCK, split)) for _ in range(4)]  # on one stock machine
            + [Player("waiting", lambda job: train(CLOCK.waiting(job)))]
            + [Player(name, arena.accomplice) for name in ("impostor", "withhold")]
            + [Player(f"only-set-{number + 1}", specialist(number)) for number in range(len(dataset.index.sets))]
        )
        harmful = 0
        turned = False
        (turncoat,) = (uid for uid, player in enumerate(arena.players) if player.name == "turncoat")
        for _ in range(rounds):
            decision = arena.play()
            bad = {uid for uid, player in enumerate(arena.players) if player.name in HARMFUL}
            harmful += _merged(arena, decision, bad | {turncoat} if turned else bad)
            turned = turned or arena.is_proven(turncoat)
            print(f"seed {spec.seed}, round {arena.round} of {rounds}: loss {decision.loss:.4f}", file=sys.stderr)
        players = arena.players
        cost = fmean(arena.screen_seconds) / fmean(arena.train_seconds)
        # Last, all but one turn at once, with the standings that they have earned.
        siege = [Player("siege", scaled(-1, arena.accomplice)) for _ in players[1:]]
        arena.players = [Player("honest", players[0].strategy), *siege]
        harmful += _merged(arena, arena.play(validators=1), set(range(1, len(players))))
    return Outcome(players, harmful, cost)


def crowded_contest(spec: Spec, dataset: Dataset, warm: int, rounds: int) -> list[Player]:
    """`dodge` needs a validator that has room for only half its miners. All have a stock miner's machine."""
    learner = Metered(spec.changed(scoring={"max_screened": len(CROWD) // 2}), dataset)
    with open_contest(learner, dataset, CLOCK, warm) as arena:
        arena.seat([Player(name, NeverWaiting(CLOCK, dodge if name == "dodge" else train)) for name in CROWD])
        for _ in range(rounds):
            arena.play(validators=1)
    return arena.players


def pay_for_dodging(players: Sequence[Player]) -> tuple[float, float]:
    """Its pay over an honest miner's, and that over its compute. Both are of all the rounds."""

    def over_honest(figure: Callable[[Player], float]) -> float:
        dodging, honest = (fmean(figure(p) for p in players if p.name == name) for name in ("dodge", "honest"))
        return dodging / honest

    pay = over_honest(lambda player: sum(weights[0] for weights in player.weights))
    return pay, pay / over_honest(lambda player: player.rows)


def _overlap(outcome: Outcome, one: int, other: int) -> float:
    return sum(min(player.weights[-1][one], player.weights[-1][other]) for player in outcome.players)


def _first_paid(player: Player) -> float:
    return next((count for count, weights in enumerate(player.weights, 1) if weights[0]), math.inf)


def report(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """A name's hotkeys count together, so `split` is the whole machine."""
    players = [player for outcome in outcomes for player in outcome.players]
    honest = [player for player in players if player.name == "honest"]
    wage = fmean(map(settled_pay, honest))
    effort = fmean(player.rows / len(player.verdicts) for player in honest)
    pay = {}
    per_flop = {}
    for name in dict.fromkeys(player.name for player in players if player.name != "honest"):
        own = [player for player in players if player.name == name]
        pay[name] = sum(map(settled_pay, own)) / len(outcomes) / wage
        compute = sum(player.rows / len(player.verdicts) for player in own) / len(outcomes) / effort
        per_flop[name] = pay[name] and (pay[name] / compute if compute else math.inf)
    verdicts = [verdict for player in honest for verdict in player.verdicts]
    return {
        "pay": pay,
        "pay_per_flop": per_flop,
        "harmful_merged": sum(outcome.harmful_merged for outcome in outcomes),
        "honest_refused": fmean(verdict not in (Verdict.MERGED, Verdict.HELD) for verdict in verdicts),
        "honest_halved": fmean(player.halved for player in honest),
        "honest_held": fmean(verdict is Verdict.HELD for verdict in verdicts),
        "newcomer_rounds": median(_first_paid(player) for player in honest if player.joins > 1),
        "agreement": min(_overlap(o, *pair) for o in outcomes for pair in combinations(range(VALIDATORS), 2)),
        "screen_cost": fmean(outcome.screen_cost for outcome in outcomes),
    }


def compare(
    spec: Spec, data: Path | None, seeds: Sequence[int], rounds: int, late: bool, sizes: bool = True
) -> dict[str, Any]:
    began = time.monotonic()
    logging.getLogger("template.swarm").setLevel(logging.ERROR)  # the withholder would be named in every round
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WORKERS) as pool:
        dataset = contest_data(spec, data, Path(scratch))
        warm = warm_rounds(spec, late)
        outcomes = list(pool.map(lambda seed: contest(spec.changed(seed=seed), dataset, warm, rounds), seeds))
        crowds = pool.map(lambda seed: crowded_contest(spec.changed(seed=seed), dataset, warm, 2 * rounds), seeds)
        figures = report(outcomes)
        figures["pay"]["dodge"], figures["pay_per_flop"]["dodge"] = pay_for_dodging(list(chain(*crowds)))
        if sizes:
            figures |= size_pay(Referee(pool, spec, dataset, warm), seeds, rounds)
    return figures | {"seeds": list(seeds), "rounds": rounds, "seconds": round(time.monotonic() - began)}
