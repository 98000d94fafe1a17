"""What each miner has shown over recent rounds, and the pay that follows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from template.incentive.signals import Estimate, Signals
from template.metagraph import Neuron
from template.protocol import Message, Record
from template.spec import Digest

PROOF_ERRORS = 3.5  # work is significant at this many standard errors above zero
PROOF_SHARE = 0.25  # of the cohort's work
NOISE_ERRORS = 3.0  # a difference of fewer standard errors than this is noise
GAIN_CAP = 2.0
FLOOR = -2.0  # of one round's relative signal, so that a miner can recover from one terrible round
MERGE_RANGE = (0.5, 1.5)  # a member's weight in the average


def weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    """The plain median when no weight is positive. At an exact tie, the higher value."""
    pairs = sorted(zip(values, weights if any(weights) else [1.0] * len(values), strict=True))
    half, below = sum(weight for _, weight in pairs) / 2, 0.0
    for value, weight in pairs:
        below += weight
        if below > half:
            return value
    raise ValueError("the median of nothing")


class Evidence(Record):
    """One round's signals, where the cohort's are 1. A missed or refused round is all zeros."""

    gain: float = 0.0
    work: float = 0.0
    error: float = 0.0  # of the work


@dataclass(frozen=True)
class Cohort:
    """A round's typical signals: medians weighted by last round's pay, so that idle hotkeys cannot move them."""

    gain: Estimate
    work: Estimate

    @classmethod
    def of(cls, signals: Sequence[Signals], pay: Sequence[float]) -> Self:
        def typical(estimates: list[Estimate]) -> Estimate:
            values, errors = [e.value for e in estimates], [e.error for e in estimates]
            return Estimate(weighted_median(values, pay), max(weighted_median(errors, pay), 1e-12))

        return cls(typical([s.gain for s in signals]), typical([s.work for s in signals]))

    def refuses(self, gain: Estimate) -> bool:
        """Whether an update raises the loss, and is clearly worse than a cohort that lowers it or does nothing."""
        return gain.value < min(0.0, max(0.0, self.gain.value) - NOISE_ERRORS * min(gain.error, self.gain.error))

    def relative(self, signals: Signals) -> Evidence:
        """As the cohort's gain sinks into the noise, gain stops telling miners apart and fades to 1."""
        clarity = min(1.0, max(0.0, self.gain.value / (NOISE_ERRORS * self.gain.error)))
        gain = signals.gain.value / max(self.gain.value, self.gain.error)
        gain = min(gain, 0.0) if self.refuses(signals.gain) else clarity * gain + 1 - clarity
        work = signals.work * (1 / max(self.work.value, self.work.error))
        return Evidence(gain=max(FLOOR, gain), work=max(FLOOR, work.value), error=work.error)


class Standing(Record):
    """A miner's latest rounds, from its first measured update on. Means come first, and clamping after."""

    rounds: tuple[Evidence, ...] = ()

    @property
    def gain(self) -> float:
        return fmean(evidence.gain for evidence in self.rounds) if self.rounds else 0.0

    @property
    def work(self) -> float:
        return fmean(evidence.work for evidence in self.rounds) if self.rounds else 0.0

    @property
    def error(self) -> float:
        return math.hypot(*(evidence.error for evidence in self.rounds)) / max(1, len(self.rounds))

    @property
    def proven(self) -> bool:
        return self.work >= max(PROOF_SHARE, PROOF_ERRORS * self.error)

    @property
    def shows_no_work(self) -> bool:
        """Not merely unproven, as a newcomer is, but clearly short of the bar."""
        return self.work + 2 * self.error < PROOF_SHARE

    @property
    def score(self) -> float:
        """Work grows about as the root of compute. Squared, it makes splitting a machine over hotkeys pointless."""
        return min(GAIN_CAP, max(0.0, self.gain)) * self.work**2 if self.proven else 0.0

    @property
    def pay_reason(self) -> str:
        if self.score:
            return f"paid for {self.work:.2f} of the cohort's work and {self.gain:.2f} of its gain"
        if self.proven:
            return "unpaid, as its recent updates have not lowered the loss"
        return "unpaid, as it shows no work" if self.shows_no_work else "unpaid until more rounds prove its work"

    @property
    def merge_weight(self) -> float:
        return min(MERGE_RANGE[1], max(MERGE_RANGE[0], self.work))


def _key(miner: Neuron) -> str:
    """A standing follows a hotkey swap, and ends with deregistration."""
    return f"{miner.uid}@{miner.registered_at}"


class Standings(Message):
    MAX_BYTES = 1 << 26
    run: Digest
    round: int = 0
    miners: dict[str, Standing] = {}

    def of(self, miner: Neuron) -> Standing:
        return self.miners.get(_key(miner), Standing())

    def after(self, number: int, miners: Sequence[Neuron], evidence: Mapping[int, Evidence], window: int) -> Self:
        """The standings once round `number` is counted. `evidence` is by UID."""
        counted = {
            _key(miner): Standing(rounds=(*self.of(miner).rounds, evidence.get(miner.uid, Evidence()))[-window:])
            for miner in miners
            if miner.uid in evidence or self.of(miner).rounds
        }
        return type(self)(run=self.run, round=number, miners=counted)

    def shares(self, miners: Sequence[Neuron]) -> dict[int, float]:
        """Each UID's share of the pay. All are zero when no one has earned any."""
        scores = {miner.uid: self.of(miner).score for miner in miners}
        total = sum(scores.values())
        return {uid: score / total if total else 0.0 for uid, score in scores.items()}
