"""What a round's tests are held against: the reference's gain, and the cohort's work for each size.

A `Yardstick` turns a test's signals into `Evidence`, which is comparable from one round to the next.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from template.protocol import Record, added_later
from template.scoring.signals import NOISE_ERRORS, TINY, Estimate, Signals, usual_gain

CLEAR_ERRORS = 5.0  # a yardstick counts in full once it is this many standard errors
HARM_ERRORS = 4.0  # harm is clear at this many
FLOOR = -2.0  # of one round's relative signal, so that a miner can recover from one terrible round
MOST_CORRELATION = 0.5  # of two stock updates. Near 1, work would say nothing of compute.
MOST_ROW_WORK = 1.1  # that one row could show, if it were all that an update had learned
MOST_SATURATION = 0.5  # near 1, a false claim would cost nothing
FAILING_SHARE = 1 / 3  # of the work needed. Pay ends at about a half, so a paid miner's noise seldom takes it here.
LEAST_VOTES = 3  # of paid miners in a yardstick, so that none is held against itself
ALIKE_SPREAD = 0.04  # of the work of miners that train alike, apart from noise
PARS = np.linspace(0.9, 1.5, 121)  # among which the cohort's is sought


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


def par_of(fulfilments: Sequence[Estimate], weights: Sequence[float]) -> float:
    """The share of the needed work that the heaviest group of like miners shows, or 1 if that is less.

    Claims that are too large sink each round's median. But they differ, and miners that claim the truth show the same.
    So this is the mode, which holds while those are the heaviest group, though they are under half.
    """
    values = np.array([each.value for each in fulfilments])
    spreads = np.hypot([each.error for each in fulfilments], ALIKE_SPREAD)
    nearness = np.exp(-(((PARS[:, None] - values) / spreads) ** 2) / 2)  # of each miner to each par
    mode = (nearness @ np.array(weights)).argmax()
    is_a_group = nearness[mode].sum() > LEAST_VOTES - 1
    return max(1.0, float(PARS[mode])) if is_a_group else 1.0


def clearly_harms(signals: Signals, reference_gain: Estimate) -> bool:
    """It overflows, raises the loss by more than the reference does, or has unlearned its own rows."""
    if not signals.finite:
        return True
    excess = signals.gain - Estimate(min(0.0, reference_gain.value), reference_gain.error)
    return any(each.value < -HARM_ERRORS * each.error for each in (excess, signals.work) if each)


def falls_far_short(work: Estimate, needed: float) -> bool:
    return work.value < min(FAILING_SHARE * needed, needed - NOISE_ERRORS * work.error)


class Vote(Record):
    """What one miner's test says of the cohort's work."""

    hotkey: str
    size: float
    work: float
    error: float
    likeness: float

    @classmethod
    def of(cls, hotkey: str, signals: Signals | None) -> Self | None:
        if not (signals and signals.finite and (work := signals.work) and work.error):
            return None
        return cls(hotkey=hotkey, size=signals.size, work=work.value, error=work.error, likeness=signals.likeness)

    def belies(self, last: Self) -> bool:
        """Whether it would fail, held against the same miner's `last` test."""
        return falls_far_short(Estimate(self.work, self.error), last.work * math.sqrt(self.size / last.size))

    @property
    def correlation(self) -> float:
        """The cosine of two stock updates, from this one's with the reference, which is a stock update.

        An update of size n is taken for the mean of n stock ones. Then likeness² = n r² / (1 + (n - 1) r), for r.
        """
        squared = max(0.0, self.likeness) ** 2
        excess = squared * (self.size - 1)
        return (excess + math.sqrt(excess**2 + 4 * self.size * squared)) / (2 * self.size)

    def saturation(self, correlation: float, stock_rows: int) -> float:
        """A stock update's, from how near this one's rows are to the most that a row can show."""
        own = min(1.0, max(0.0, self.work) / (self.size * stock_rows * MOST_ROW_WORK)) ** 2
        diluted = own * WorkCurve(correlation).dilution(self.size)
        return diluted / (1 - own + diluted)


@dataclass(frozen=True)
class WorkCurve:
    """The work that an honest update shows for its size. A stock miner has 1 of each.

    Rows dilute each other in an update, so work grows as the root of their number. Two things bend that, and both are
    measured in each round. Rows that teach the same count as a correlated sample's do, so a large batch shows less.
    And a row can be learned only so well, so a small batch shows less.
    """

    correlation: float = 0.0  # of two stock updates
    saturation: float = 0.0  # the square of a stock update's work, over the most that its rows could show

    def dilution(self, size: float) -> float:
        """The square of how much less work each row shows than a stock update's does."""
        return self.saturation + (1 - self.saturation) * size * (1 + self.correlation * (size - 1))

    def work_for(self, size: float) -> float:
        return size / math.sqrt(self.dilution(size))

    def compute_for(self, work: float, size: float) -> float:
        """The compute behind that work, read off the curve's tangent at the `size` that was claimed.

        On a line, noise cancels out over tests. A tangent lies under the curve, so a true claim earns the most.
        """
        growth = (1 - self.saturation) * (1 + self.correlation * (2 * size - 1))  # of the dilution
        power = 1 - size * growth / (2 * self.dilution(size))  # of the size, as which work grows there
        return size * (1 + (work / self.work_for(size) - 1) / power)


class Evidence(Record):
    """One test's signals, where the yardstick's are 1. An update that was refused is all zeros, and has failed."""

    gain: float = 0.0
    work: float = 0.0
    error: float = 0.0  # of the work
    weight: float = 1.0  # of the round, the same for every miner
    harmful: bool = added_later(False)
    size: float = added_later(0.0)  # of its claim, if its work was measured
    needed: float = added_later(0.0)  # the work that an honest update of that size shows
    compute: float = added_later(0.0)  # that its work shows. Noise can take it under zero, or over the claim.
    failed: bool = added_later(False)  # its work was not measured, or is clearly far under what its claim needs

    @property
    def significance(self) -> float:
        return self.work / self.error


@dataclass(frozen=True)
class Yardstick:
    """What a round's signals are held against."""

    gain: Estimate  # of the validator's reference update
    work: Estimate  # the cohort's, for a stock miner's rows
    curve: WorkCurve = WorkCurve()

    @classmethod
    def of(cls, reference_gain: Estimate, votes: Sequence[Vote], pay: Mapping[str, float], stock_rows: int) -> Self:
        """The cohort's figures are medians, weighted by each hotkey's pay so that idle ones cannot move them."""
        gain = Estimate(reference_gain.value, max(reference_gain.error, TINY))
        if not votes:
            return cls(gain, Estimate(0.0, TINY))
        weights = [pay[vote.hotkey] / max(1.0, vote.size) for vote in votes]  # as a large claim's work is noisier
        correlation = min(MOST_CORRELATION, weighted_median([vote.correlation for vote in votes], weights))
        saturation = weighted_median([vote.saturation(correlation, stock_rows) for vote in votes], weights)
        curve = WorkCurve(correlation, min(MOST_SATURATION, saturation))
        value = weighted_median([vote.work / curve.work_for(vote.size) for vote in votes], weights)
        error = weighted_median([vote.error / curve.work_for(vote.size) for vote in votes], weights)
        return cls(gain, Estimate(value, max(error, TINY)), curve)

    @property
    def weight(self) -> float:
        """A round in which work is hard to measure, as it is early in a run, counts for less."""
        return min(1.0, max(1.0, self.work.value / self.work.error) ** 2 / CLEAR_ERRORS**2)

    def _unit_of(self, work: Estimate) -> Estimate:
        return work * (1 / max(self.work.value, self.work.error))

    def _relative_gain(self, signals: Signals) -> float:
        """As the reference's gain sinks into the noise, gain stops telling miners apart and fades to 1."""
        gain = signals.gain.value * (1 / usual_gain(signals.size)) / max(self.gain.value, self.gain.error)
        if signals.work is None:
            return max(FLOOR, min(0.0, gain))
        clarity = min(1.0, max(0.0, self.gain.value / (CLEAR_ERRORS * self.gain.error)))
        return max(FLOOR, clarity * gain + 1 - clarity)

    def relative(self, signals: Signals) -> Evidence:
        """Clear harm is marked. Short of that, a gain below zero counts as none.

        The floor of work stays clear of the noise, or cutting off bad luck would prove a large claim.
        """
        if not signals.finite:
            return Evidence(weight=self.weight, harmful=True, failed=True)
        harmful = clearly_harms(signals, self.gain)
        gain = self._relative_gain(signals)
        gain = gain if harmful else max(0.0, gain)
        if signals.work is None:
            return Evidence(gain=gain, weight=self.weight, harmful=harmful, failed=True)
        measured = self._unit_of(signals.work)
        work = max(measured.value, min(FLOOR, -HARM_ERRORS * measured.error))
        needed = self.curve.work_for(signals.size)
        return Evidence(
            gain=gain,
            work=work,
            error=measured.error,
            weight=self.weight,
            harmful=harmful,
            size=signals.size,
            needed=needed,
            compute=self.curve.compute_for(work, signals.size),
            failed=falls_far_short(Estimate(work, measured.error), needed),
        )
