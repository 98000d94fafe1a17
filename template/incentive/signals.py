"""Gain and work: what an update does to the loss, on fresh rows and on its miner's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from template.training.dataset import Dataset, RowId, shuffled
from template.training.learner import Learner, Losses
from template.training.shards import Row

NOISE_ERRORS = 3.0  # a difference of fewer standard errors than this is noise
TINY = 1e-12
OUTLIER_SPREADS = 3


@dataclass(frozen=True)
class Estimate:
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
    gain: Estimate  # nats a token
    work: Estimate | None  # rows × spreads; not measured for an update that gains too little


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


class Probe:
    """Measures one round's updates against `weights`, on rows that `seed` draws.

    `reference` is an honest update that the validator trained itself. It is the yardstick for gain and the control
    for work, so no number of colluding miners can move either.
    """

    def __init__(self, learner: Learner, dataset: Dataset, weights: Tensor, reference: Tensor, seed: str) -> None:
        self._learner, self._dataset, self._weights, self._seed = learner, dataset, weights, seed
        self._scoring = learner.spec.scoring
        self._fresh_ids = dataset.draw(self._scoring.fresh_rows, "fresh", seed)
        self._fresh = dataset.rows(self._fresh_ids)
        self._base = self._losses(weights, self._fresh)
        whole, self._control = self._losses(self._moved(reference), self._fresh), self._body(reference)
        self._fresh_control = self._losses(self._control, self._fresh) if learner.embedding_ranges else whole
        self._reference_distance = _distance(self._base, whole)
        self.reference_gain = Estimate.of(improvement(self._base, whole))

    def _losses(self, weights: Tensor, rows: Sequence[Row]) -> Losses:
        self._learner.load(weights)
        return self._learner.losses(rows)

    def _moved(self, delta: Tensor) -> Tensor:
        return self._weights - delta * self._scoring.step

    def _body(self, delta: Tensor) -> Tensor:
        """A step that leaves out the embedding and the head: token counts written into them would pass for work."""
        moved = self._moved(delta)
        for span in self._learner.embedding_ranges:
            moved[span] = self._weights[span]
        return moved

    def measure(self, delta: Tensor, claimed: Sequence[RowId]) -> Signals:
        """`delta` is the update at the reference's norm, and `claimed` the rows that its miner says it trained on."""
        whole = self._losses(self._moved(delta), self._fresh)
        gain = Estimate.of(improvement(self._base, whole))
        if not gain.value >= least_gain(self.reference_gain):
            return Signals(gain, None)
        sample = shuffled(len(claimed), "own", self._seed)[: self._scoring.own_rows]
        own, seen, body = self._dataset.rows(claimed[at] for at in sample), set(claimed), self._body(delta)
        fresh_after = self._losses(body, self._fresh) if self._learner.embedding_ranges else whole
        # Rows differ in how much any update helps them. Each row's loss under the reference takes that out. What is
        # left is counted in units of its spread on fresh rows, or amplifying an update's own quirks would pay.
        spread = _distance(self._fresh_control, fresh_after)
        on_own = _edges(self._losses(self._control, own), self._losses(body, own), spread)
        on_fresh = _edges(self._fresh_control, fresh_after, spread)[[row not in seen for row in self._fresh_ids]]
        # A short or timid run points straight down the slope. At the reference's norm it moves predictions more, and
        # looks better at this short step than it is at a full one.
        loudness = max(1.0, _distance(self._base, whole) / self._reference_distance)
        return Signals(gain, (Estimate.of(on_own) - Estimate.of(on_fresh)) * (len(claimed) / loudness))
