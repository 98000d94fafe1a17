"""What each miner has shown over recent rounds, and the pay that follows."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field

from template.incentive.signals import TINY, Estimate, Signals
from template.metagraph import Neuron
from template.protocol import Count, Message, Record, Signed
from template.spec import Digest

PROOF_ERRORS = 4.0  # work is significant at this many standard errors above zero
PROOF_SHARE = 0.25  # of the cohort's work
CLEAR_ERRORS = 5.0  # a yardstick counts in full once it is this many standard errors
SETTLING_ROUNDS = 3
GAIN_CAP = 2.0
FLOOR = -2.0  # of one round's relative signal, so that a miner can recover from one terrible round
MERGE_RANGE = (0.5, 1.5)  # a member's weight in the average


def weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    """The plain median when no weight is positive. At an exact tie, the higher value."""
    pairs = sorted(zip(values, weights if any(weights) else [1.0] * len(values), strict=True))
    half = sum(weight for _, weight in pairs) / 2
    below = 0.0
    for value, weight in pairs:
        below += weight
        if below > half:
            return value
    raise ValueError("the median of nothing")


class Evidence(Record):
    """One round's signals, where the yardstick's are 1. A missed or refused round is all zeros."""

    gain: float = 0.0
    work: float = 0.0
    error: float = 0.0  # of the work
    weight: float = 1.0  # of the round, the same for every miner


@dataclass(frozen=True)
class Yardstick:
    """What a round's signals are held against."""

    gain: Estimate  # of the validator's reference update
    work: Estimate  # the cohort's: a median weighted by last round's pay, so that idle hotkeys cannot move it

    @classmethod
    def of(cls, reference_gain: Estimate, works: Sequence[Estimate], pay: Sequence[float]) -> Self:
        works = works or [Estimate(0.0, 0.0)]
        pay = pay or [0.0]
        value = weighted_median([w.value for w in works], pay)
        error = weighted_median([w.error for w in works], pay)
        return cls(Estimate(reference_gain.value, max(reference_gain.error, TINY)), Estimate(value, max(error, TINY)))

    @property
    def weight(self) -> float:
        """A round in which work is hard to measure, as it is early in a run, counts for less."""
        return min(1.0, max(1.0, self.work.value / self.work.error) ** 2 / CLEAR_ERRORS**2)

    def relative(self, signals: Signals) -> Evidence:
        """As the reference's gain sinks into the noise, gain stops telling miners apart and fades to 1."""
        gain = signals.gain.value / max(self.gain.value, self.gain.error)
        if signals.work is None:
            return Evidence(gain=max(FLOOR, min(0.0, gain)), weight=self.weight)
        work = signals.work * (1 / max(self.work.value, self.work.error))
        clarity = min(1.0, max(0.0, self.gain.value / (CLEAR_ERRORS * self.gain.error)))
        gain = clarity * gain + 1 - clarity
        return Evidence(gain=max(FLOOR, gain), work=max(FLOOR, work.value), error=work.error, weight=self.weight)


def evidence_of(
    signals: Mapping[int, Signals], reference_gain: Estimate, pay: Mapping[int, float]
) -> dict[int, Evidence]:
    """Each UID's signals against the round's yardstick. Those that overflowed are left out, as a missed round is."""
    sound = {uid: measured for uid, measured in signals.items() if measured.finite}
    works = {uid: measured.work for uid, measured in sound.items() if measured.work and measured.work.error}
    yardstick = Yardstick.of(reference_gain, list(works.values()), [pay[uid] for uid in works])
    return {uid: yardstick.relative(measured) for uid, measured in sound.items()}


class Standing(Record):
    """A miner's latest rounds, from its first measured update on. Means come first, and clamping after."""

    rounds: tuple[Evidence, ...] = ()

    @property
    def _weight(self) -> float:
        return sum(evidence.weight for evidence in self.rounds) or 1.0

    @property
    def gain(self) -> float:
        return sum(evidence.gain * evidence.weight for evidence in self.rounds) / self._weight

    @property
    def work(self) -> float:
        return sum(evidence.work * evidence.weight for evidence in self.rounds) / self._weight

    @property
    def error(self) -> float:
        return math.hypot(*(evidence.error * evidence.weight for evidence in self.rounds)) / self._weight

    @property
    def significance(self) -> float:
        """Standard errors of work above zero, pooled by Stouffer's rule. The cohort's own noise cancels out of it."""
        scores = [evidence.work / evidence.error for evidence in self.rounds if evidence.error]
        return sum(scores) / math.sqrt(len(scores) or 1)

    @property
    def proven(self) -> bool:
        return self.work >= PROOF_SHARE and self.significance >= PROOF_ERRORS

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
            return f"paid for {self.work:.2f} of the cohort's work and {self.gain:.2f} of the reference's gain"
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
    """A validator's evidence on every miner of one run."""

    MAX_BYTES = 1 << 26
    run: Digest
    round: int = 0
    counted: int = 0  # rounds in all
    miners: dict[str, Standing] = Field(default_factory=dict)

    def of(self, miner: Neuron) -> Standing:
        return self.miners.get(_key(miner), Standing())

    def after(
        self,
        number: int,
        miners: Sequence[Neuron],
        evidence: Mapping[int, Evidence],
        window: int,
        skipped: Container[int] = (),
    ) -> Self:
        """The standings once round `number` is counted. `evidence` is by UID. A skipped miner's stays as it is."""
        missed = Evidence(weight=max((measured.weight for measured in evidence.values()), default=1.0))
        counted = {}
        for miner in miners:
            if (rounds := self.of(miner).rounds) or miner.uid in evidence:
                latest = () if miner.uid in skipped else (evidence.get(miner.uid, missed),)
                counted[_key(miner)] = Standing(rounds=(rounds + latest)[-window:])
        return type(self)(run=self.run, round=number, counted=self.counted + 1, miners=counted)

    def settled(self, window: int) -> bool:
        """Whether there is evidence enough to set weights on. A new validator holds them back until there is."""
        anyone_proven = any(standing.proven for standing in self.miners.values())
        return self.counted >= (min(SETTLING_ROUNDS, window) if anyone_proven else window)

    def shares(self, miners: Sequence[Neuron]) -> dict[int, float]:
        """Each UID's share of the pay. All are zero when no one has earned any."""
        scores = {miner.uid: self.of(miner).score for miner in miners}
        total = sum(scores.values())
        return {uid: score / total if total else 0.0 for uid, score in scores.items()}


class Opening(Signed):
    """The standings with which a validator began to count a round. With none counted, it is a fresh start.

    It lies in the validator's folder for an audit, and no peer is sent it.
    """

    MAX_BYTES = Standings.MAX_BYTES
    round: Count
    tally: Digest  # of that round, so that an opening counts only if its round was counted
    standings: Standings
