"""Gain and work: what an update does to the loss, on fresh rows and on its miner's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from template.data.dataset import Dataset, RowId, shuffled
from template.data.shards import Row
from template.incentive.blur import TRIAL_ROWS, Blur
from template.training.learner import Learner, Losses

NOISE_ERRORS = 3.0  # a difference of fewer standard errors than this is noise
TINY = 1e-12
OUTLIER_SPREADS = 3


@dataclass(frozen=True)
class Estimate:
    """A mean, with its standard error."""

    value: float
    error: float  # one standard error

    @classmethod
    def of(cls, samples: NDArray[np.float64]) -> "Estimate":
        if len(samples) < 2:
            return cls(float(samples.sum()), float(np.abs(samples).sum()))
        return cls(float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(len(samples)))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, math.hypot(self.error, other.error))

    def __mul__(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.error * factor)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.error)


@dataclass(frozen=True)
class Signals:
    """What was measured of one update: its gain on fresh rows, and its work on its own."""

    gain: Estimate  # nats a token
    work: Estimate | None  # rows × spreads; not measured for an update that gains too little
    precision: str = "fp32"  # in which they were measured

    @property
    def finite(self) -> bool:
        return self.gain.finite and (self.work is None or self.work.finite)


def least_gain(reference: Estimate) -> float:
    """A tenth of the reference's gain. Where that sinks into the noise, what is clearly worse than it."""
    return reference.value - max(0.9 * abs(reference.value), NOISE_ERRORS * math.sqrt(2) * reference.error)


def improvement(before: Losses, after: Losses) -> NDArray[np.float64]:
    """Each row's part in the fall of the loss, in nats a token."""
    return (before.sums - after.sums) / float(before.tokens.mean())


def _distance(one: Losses, other: Losses) -> float:
    """How far apart two models' predictions are: the mean size of the difference in a token's loss."""
    return max(float(np.abs(one.each - other.each).mean()), TINY)


def _edges(control: Losses, tested: Losses, spread: float) -> NDArray[np.float64]:
    """How much lower each row's loss is than under the control, in spreads a token.

    Outliers are pulled in. A few odd tokens, as in tables, would otherwise make most of the noise.
    """
    edges = np.clip((control.each - tested.each) / spread, -OUTLIER_SPREADS, OUTLIER_SPREADS)
    return control.by_row(edges) / np.maximum(1, control.tokens)


@dataclass(frozen=True)
class _Baseline:
    """What a round's updates are compared with on the fresh rows, in one precision."""

    base: Losses
    control: Losses
    distance: float  # by which the reference moves predictions
    gain: Estimate  # the reference's


class Probe:
    """Measures one round's updates against `weights`, on rows that `seed` draws. It works where `weights` lie.

    `reference` is an honest update that the validator trained itself. It is the yardstick for gain and the control
    for work, so no number of colluding miners can move either. It also shows which precision is fine enough for the
    round. An update whose signals are too faint for that one is measured again in fp32.
    """

    def __init__(self, learner: Learner, dataset: Dataset, weights: Tensor, reference: Tensor, seed: str) -> None:
        self._learner = learner
        self._dataset = dataset
        self._seed = seed
        self._weights = weights
        self._reference = reference
        self._scoring = learner.spec.scoring
        self._fresh_ids = dataset.draw(self._scoring.fresh_rows, "fresh", seed)
        self._fresh = dataset.rows(self._fresh_ids)
        self._baselines: dict[str, _Baseline] = {}
        self.precision, self._blur = self._choose_precision()

    @property
    def reference_gain(self) -> Estimate:
        """In the finest precision that has been used so far."""
        return self._baseline("fp32" if "fp32" in self._baselines else self.precision).gain

    def _move(self, delta: Tensor, *, embeddings: bool = True) -> None:
        """Work is measured without the embedding and the head: token counts written into them would pass for it."""
        self._learner.load_moved(self._weights, delta, self._scoring.step, embeddings)

    def _around_the_reference(self, rows: Sequence[Row], precision: str) -> tuple[Losses, Losses]:
        """The losses before its step and after it."""
        self._learner.load(self._weights)
        before = self._learner.losses(rows, precision)
        self._move(self._reference)
        return before, self._learner.losses(rows, precision)

    def _on_the_body(self, delta: Tensor, whole: Losses, precision: str) -> Losses:
        """The fresh rows' losses with the embeddings left out. The learner holds the whole step, and `whole` is its."""
        if not self._learner.embedding_ranges:
            return whole
        self._move(delta, embeddings=False)
        return self._learner.losses(self._fresh, precision)

    def _baseline(self, precision: str) -> _Baseline:
        if precision not in self._baselines:
            base, whole = self._around_the_reference(self._fresh, precision)
            control = self._on_the_body(self._reference, whole, precision)
            gain = Estimate.of(improvement(base, whole))
            self._baselines[precision] = _Baseline(base, control, _distance(base, whole), gain)
        return self._baselines[precision]

    def _choose_precision(self) -> tuple[str, Blur]:
        if candidates := self._learner.score_precisions:
            exact = self._around_the_reference(rows := self._fresh[:TRIAL_ROWS], "fp32")
            for precision in candidates:
                blur = Blur.between(exact, self._around_the_reference(rows, precision))
                if math.isfinite(blur.noise) and blur.keeps_gain(
                    self._baseline(precision).gain.error, len(self._fresh)
                ):
                    return precision, blur
        self._baseline("fp32")
        return "fp32", Blur()

    def measure(self, delta: Tensor, claimed: Sequence[RowId], with_work: bool = False) -> Signals:
        """`delta` is the update at the reference's norm, and `claimed` the rows that its miner says it trained on.

        `with_work` measures its work even if it gains too little.
        """
        signals, clear = self._measure(delta, claimed, with_work, self.precision)
        return signals if clear or self.precision == "fp32" else self._measure(delta, claimed, with_work, "fp32")[0]

    def _measure(
        self, delta: Tensor, claimed: Sequence[RowId], with_work: bool, precision: str
    ) -> tuple[Signals, bool]:
        """Also returns whether the signals stand clear of the round's blur."""
        baseline = self._baseline(precision)
        self._move(delta)
        whole = self._learner.losses(self._fresh, precision)
        gain = Estimate.of(improvement(baseline.base, whole))
        clear = self._blur.keeps_gain(gain.error, len(self._fresh))
        if not (with_work or gain.value >= least_gain(baseline.gain)):
            return Signals(gain, None, precision), clear
        sample = shuffled(len(claimed), "own", self._seed)[: self._scoring.own_rows]
        own = self._dataset.rows(claimed[at] for at in sample)
        seen = set(claimed)
        fresh_after = self._on_the_body(delta, whole, precision)
        own_after = self._learner.losses(own, precision)
        self._move(self._reference, embeddings=False)
        own_control = self._learner.losses(own, precision)
        # Rows differ in how much any update helps them. Each row's loss under the reference takes that out. What is
        # left is counted in units of its spread on fresh rows, or amplifying an update's own quirks would pay.
        spread = _distance(baseline.control, fresh_after)
        on_own = _edges(own_control, own_after, spread)
        edges = _edges(baseline.control, fresh_after, spread)
        on_fresh = edges[[row not in seen for row in self._fresh_ids]]
        # A short or timid run points straight down the slope. At the reference's norm it moves predictions more, and
        # looks better at this short step than it is at a full one.
        loudness = max(1.0, _distance(baseline.base, whole) / baseline.distance)
        work = (Estimate.of(on_own) - Estimate.of(on_fresh)) * (len(claimed) / loudness)
        significance = abs(work.value) / max(work.error, TINY)
        clear = clear and self._blur.keeps_work(float(edges.std()) * spread, spread, significance)
        return Signals(gain, work, precision), clear
