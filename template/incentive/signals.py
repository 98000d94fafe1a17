"""Gain and work: what an update does to the loss, on fresh rows and on its miner's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from template.training.dataset import Dataset, RowId, shuffled
from template.training.learner import Learner, Losses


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
    return (before.sums - after.sums) / before.tokens.mean()


class Probe:
    """Measures one round's updates against `weights`, on rows that `seed` draws."""

    def __init__(self, learner: Learner, dataset: Dataset, weights: Tensor, seed: str) -> None:
        self._learner, self._dataset, self._weights, self._seed = learner, dataset, weights, seed
        self._scoring = learner.spec.scoring
        self._fresh_ids = dataset.draw(self._scoring.fresh_rows, "fresh", seed)
        self._fresh = dataset.rows(self._fresh_ids)
        learner.load(weights)
        self._fresh_before = learner.losses(self._fresh)

    def measure(self, delta: Tensor, claimed: Sequence[RowId]) -> Signals:
        """`delta` is the update at the reference norm, and `claimed` the rows that its miner says it trained on."""
        learner = self._learner
        sample = shuffled(len(claimed), "own", self._seed)[: self._scoring.own_rows]
        own = self._dataset.rows(claimed[at] for at in sample)
        learner.load(self._weights)
        own_before = learner.losses(own)

        moved = self._weights - delta * self._scoring.step
        learner.load(moved)
        on_fresh = improvement(self._fresh_before, learner.losses(self._fresh))
        gain = Estimate.of(on_fresh)

        # Token counts written straight into the embedding or the head would pass for work.
        if learner.embedding_ranges:
            for span in learner.embedding_ranges:
                moved[span] = self._weights[span]
            learner.load(moved)
            on_fresh = improvement(self._fresh_before, learner.losses(self._fresh))
        seen = set(claimed)
        unseen = on_fresh[[row not in seen for row in self._fresh_ids]]
        extra = Estimate.of(improvement(own_before, learner.losses(own))) - Estimate.of(unseen)
        return Signals(gain, extra * len(claimed))
