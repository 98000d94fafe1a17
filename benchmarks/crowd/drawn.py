"""A validator whose measurements are drawn at random, around what the real judge shows."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from template.metagraph import Neuron
from template.protocol import Verdict, digest_of
from template.scoring.order import screening_order
from template.scoring.signals import Estimate, Signals
from template.scoring.standings import Standings
from template.spec import load_spec

SPEC = load_spec("demo")
WINDOW = SPEC.scoring.window


class Usual(NamedTuple):
    """An honest update's signals, where a stock miner's work and the reference's gain are 1."""

    work: float
    error: float
    gain: float
    likeness: float


# By size, from `python -m benchmarks cheats --sizes`.
USUAL = {
    0.25: Usual(0.46, 0.045, 0.73, 0.030),
    0.5: Usual(0.69, 0.058, 0.91, 0.042),
    1: Usual(1.03, 0.086, 1.04, 0.051),
    2: Usual(1.48, 0.161, 1.49, 0.063),
    4: Usual(2.03, 0.312, 1.92, 0.078),
    8: Usual(2.60, 0.606, 2.34, 0.088),
}
STOCK_WORK = 54  # as it is measured
GAIN_ERROR = 0.07
LIKENESS_SPREAD = 0.015


@dataclass(frozen=True)
class Sent:
    """What a miner commits in one round."""

    trained: float  # the size of what it has trained. With 0, it is a copy of a stock update.
    claimed: float
    rubbish: bool = False  # it gains nothing
    withheld: bool = False

    @classmethod
    def honest(cls, size: float) -> "Sent":
        return cls(size, size)


@dataclass
class DrawnValidator:
    """It tests the first `room` updates of the product's order, and keeps the product's standings."""

    name: str  # which seeds its noise
    room: int
    noise: float = 1.0  # times the demo's
    standings: Standings = field(default_factory=lambda: Standings(run=digest_of(b"crowd")))

    def chosen(self, committed: Sequence[Neuron], block_hash: str) -> list[Neuron]:
        return screening_order(committed, self.standings, block_hash)[: self.room]

    def _signals(self, number: int, miner: Neuron, sent: Sent) -> Signals:
        chance = random.Random(f"{self.name}/{number}/{miner.hotkey}")

        def drawn(mean: float, error: float) -> Estimate:
            return Estimate(chance.gauss(mean, error), error)

        if sent.rubbish:
            return Signals(drawn(0, GAIN_ERROR), None, size=sent.claimed)
        usual = USUAL[sent.trained or 1]
        nearest = min(USUAL, key=lambda size: max(size / sent.claimed, sent.claimed / size))
        error = USUAL[nearest].error * sent.claimed / nearest * self.noise
        work = drawn(usual.work if sent.trained else 0, error) * STOCK_WORK
        likeness = chance.gauss(usual.likeness, LIKENESS_SPREAD)
        return Signals(drawn(usual.gain, GAIN_ERROR), work, size=sent.claimed, likeness=likeness)

    def after(
        self, number: int, miners: Sequence[Neuron], sent: Mapping[int, Sent], tested: Sequence[Neuron]
    ) -> "DrawnValidator":
        """`sent` is by UID, and lacks the miners that committed nothing."""
        verdicts = dict.fromkeys(sent, Verdict.SKIPPED)
        verdicts |= {miner.uid: Verdict.WITHHELD if sent[miner.uid].withheld else Verdict.MERGED for miner in tested}
        signals = {
            miner.uid: self._signals(number, miner, sent[miner.uid]) for miner in tested if not sent[miner.uid].withheld
        }
        reference = Estimate(random.Random(f"{self.name}/{number}").gauss(1, GAIN_ERROR), GAIN_ERROR)
        return replace(self, standings=self.standings.after(number, miners, verdicts, signals, reference, SPEC))
