"""A contest for pay among honest miners and cheats, before several validators, in the product's own arena."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.learners import Metered
from template.averaging.parts import Layout
from template.averaging.state import State
from template.data.dataset import Dataset
from template.errors import Setback
from template.metagraph import Neuron
from template.protocol import Receipt, Verdict
from template.scoring.judge import Decision, Settlement
from template.scoring.measure import checked_norm
from template.scoring.signals import Signals
from template.scoring.yardstick import Evidence
from template.training.job import Job, Strategy, Update, train
from template.trial.arena import Arena
from template.trial.clock import Clock

VALIDATORS = 3
WARMING_MINERS = 4
SOME_WORK = 2.0  # standard errors, which is half of what a miner needs to be paid


@dataclass
class Player:
    """One seat in the arena, with what it has done and earned."""

    name: str
    strategy: Strategy
    joins: int = 1  # its first round
    rows: int = 0  # that it has trained, which is its compute
    verdicts: list[Verdict] = field(default_factory=list)  # the leading validator's, from its first round on
    weights: list[list[float]] = field(default_factory=list)  # in each of those rounds, from each validator
    evidence: list[tuple[Signals, Evidence]] = field(default_factory=list)  # the leader's, where it measured work
    halved: bool = False  # whether the leader has ever halved its pay for a harmful update


class Contest:
    """The first validator's state is the one that counts."""

    def __init__(self, arena: Arena, learner: Metered) -> None:
        self._arena = arena
        self._learner = learner
        self._made: dict[int, Update] = {}
        self.players: list[Player] = []
        self.round = 0  # the last that was played
        self.train_seconds: list[float] = []  # of each reference update, for a stock miner's rows
        self.screen_seconds: list[float] = []  # of each update that was measured in full, its share of the round's

    def accomplice(self, job: Job) -> Update:
        """The first player's update, which costs whoever takes it nothing."""
        return self._made[0]

    def is_proven(self, uid: int) -> bool:
        return self._arena.standings[0].of(self._arena.neurons[uid]).proven

    def seat(self, players: Sequence[Player]) -> None:
        self.players = list(players)
        self._arena.seat(len(players))

    def _commit(self, uid: int, player: Player) -> Neuron:
        arena = self._arena
        before = self._learner.rows_trained
        last: dict[str, Any] = {"round": self.round - 1, "verdict": player.verdicts[-1] if player.verdicts else None}
        receipt = Receipt.model_construct(proven=self.is_proven(uid), **last)
        try:
            update = self._made[uid] = player.strategy(replace(arena.job(arena.neurons[uid].hotkey), receipt=receipt))
        except Setback:
            return arena.neurons[uid]
        player.rows += self._learner.rows_trained - before
        peer_of = 0 if player.name == "impostor" else uid
        return arena.commit(uid, update, serves=player.name != "withhold", peer_of=peer_of)

    def _validate(self, validator: int, miners: list[Neuron], asked: Sequence[Neuron]) -> tuple[Decision, Settlement]:
        began = time.monotonic()
        reference = self._arena.reference(validator)
        trained = time.monotonic()
        self.train_seconds.append((trained - began) / self._learner.spec.inner.size_of(reference.rows))
        decision, settlement = self._arena.judge(validator, reference, miners, asked)
        if validator:  # who test only updates that are likely to pass, which are the dearest
            measured = sum(bool(finding.signals and finding.signals.work) for finding in settlement.findings.values())
            self.screen_seconds += [(time.monotonic() - trained) / max(1, measured)] * measured
        return decision, settlement

    def play(self, validators: int = VALIDATORS) -> Decision:
        """One round. To save time, only the leader tests a cheat that shows it no work, and that it has never paid."""
        arena = self._arena
        self.round = arena.round
        self._made = {}
        seated = {uid: player for uid, player in enumerate(self.players) if player.joins <= self.round}
        miners = [self._commit(uid, player) for uid, player in seated.items()]
        decision, leading = self._validate(0, miners, miners)
        working = {miner.uid for miner in miners if leading.standings.of(miner).certainty >= SOME_WORK}
        likely = [
            miner
            for miner, player in zip(miners, seated.values(), strict=True)
            if player.name == "honest" or miner.uid in working or any(weights[0] for weights in player.weights)
        ]
        for validator in range(1, validators):
            self._validate(validator, miners, likely)
        shares = [arena.standings[validator].shares(miners) for validator in range(VALIDATORS)]
        for uid, player in seated.items():
            player.verdicts.append(leading.findings[uid].verdict)
            player.weights.append([share[uid] for share in shares])
            standing = leading.standings.of(arena.neurons[uid])
            player.halved |= bool(standing.harms)
            if (signals := leading.findings[uid].signals) and signals.work:
                player.evidence.append((signals, standing.rounds[-1]))
        arena.step(decision)
        return decision


def unjudged_rounds(learner: Metered, dataset: Dataset, miners: int, rounds: int) -> State:
    """The miners' own training, codecs, average and outer step, with every update merged at one norm."""
    spec = learner.spec
    layout = Layout(spec.codec, learner.size)
    state = State.at_rest(layout, learner.weights())
    for number in range(rounds):
        layout = layout.at(number)
        jobs = (
            Job(learner, dataset, state.weights, number, number, str(spec.seed), str(miner), spec.inner.batch)
            for miner in range(miners)
        )
        updates = [layout.encode_update(train(job).delta) for job in jobs]
        norms = [checked_norm(update, layout, spec.inner) for update in updates]
        scales = [norms[0] / norm / miners for norm in norms]
        averaged = [layout.reduce(index, parts, scales) for index, parts in enumerate(zip(*updates, strict=True))]
        state = state.step(averaged, spec.outer, number)
    return state


@contextmanager
def open_contest(learner: Metered, dataset: Dataset, clock: Clock, warm: int) -> Iterator[Contest]:
    """One whose run is `warm` rounds old."""
    state = unjudged_rounds(learner, dataset, WARMING_MINERS, warm)
    with Arena.open(learner, dataset, state, clock, warm) as arena:
        yield Contest(arena, learner)
