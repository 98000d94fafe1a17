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

OUTLIER_DEVIATIONS = 3  # median absolute deviations, which is about two standard deviations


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
    work: Estimate  # nats a token × rows


def improvement(before: Losses, after: Losses) -> NDArray[np.float64]:
    """Each row's part in the fall of the loss, in nats a token."""
    return (before.sums - after.sums) / float(before.tokens.mean())


def _tamed(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Pull outliers in. A few odd rows, such as tables, would otherwise make most of the noise."""
    middle = np.median(samples)
    reach = OUTLIER_DEVIATIONS * np.median(np.abs(samples - middle))
    return np.clip(samples, middle - reach, middle + reach)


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
        whole, self._fresh_control, self._control = self._try(reference)
        self.reference_gain = Estimate.of(improvement(self._base, whole))

    def _losses(self, weights: Tensor, rows: Sequence[Row]) -> Losses:
        self._learner.load(weights)
        return self._learner.losses(rows)

    def _try(self, delta: Tensor) -> tuple[Losses, Losses, Tensor]:
        """The fresh rows' losses after a step along `delta`, those after its body alone, and the latter's weights.

        The body leaves out the embedding and the head: token counts written straight into them would pass for work.
        """
        moved = self._weights - delta * self._scoring.step
        whole = self._losses(moved, self._fresh)
        for span in self._learner.embedding_ranges:
            moved[span] = self._weights[span]
        return whole, self._losses(moved, self._fresh) if self._learner.embedding_ranges else whole, moved

    def measure(self, delta: Tensor, claimed: Sequence[RowId]) -> Signals:
        """`delta` is the update at the reference's norm, and `claimed` the rows that its miner says it trained on."""
        sample = shuffled(len(claimed), "own", self._seed)[: self._scoring.own_rows]
        own, seen = self._dataset.rows(claimed[at] for at in sample), set(claimed)
        whole, fresh_after, body = self._try(delta)
        # Rows differ in how much any update helps them. Each row's loss under the reference takes that out.
        on_own = self._losses(self._control, own).sums - self._losses(body, own).sums
        on_fresh = (self._fresh_control.sums - fresh_after.sums)[[row not in seen for row in self._fresh_ids]]
        edges = _tamed(np.concatenate([on_own, on_fresh]) / self._base.tokens.mean())
        extra = Estimate.of(edges[: len(own)]) - Estimate.of(edges[len(own) :])
        return Signals(Estimate.of(improvement(self._base, whole)), extra * len(claimed))
