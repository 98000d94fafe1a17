"""A miner's work for one round, and the seam where a miner's author can do it differently."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from template.protocol import Receipt
from template.training.dataset import Dataset, RowId
from template.training.learner import Learner


@dataclass(frozen=True)
class Job:
    learner: Learner
    dataset: Dataset
    weights: Tensor  # the round's base state; not to be changed
    round: int
    outer_steps: int  # taken so far in the run
    rows_hash: str  # the block hash that seeds this round's rows
    hotkey: str
    batch: int
    out_of_time: Callable[[], bool] = lambda: False
    receipt: Receipt | None = None  # the miner's latest

    @property
    def stream(self) -> list[RowId]:
        """The miner's own rows. Its work is measured on the prefix that it claims."""
        return self.dataset.stream(self.learner.spec, self.rows_hash, self.hotkey, self.round)


@dataclass(frozen=True)
class Update:
    delta: Tensor  # the base weights minus the trained ones
    rows: int
    loss: float | None = None


Strategy = Callable[[Job], Update]


def inner_steps(
    learner: Learner,
    dataset: Dataset,
    ids: Sequence[RowId],
    batch: int,
    first: int,
    stop: Callable[[], bool],
    *,
    ramp: int = 0,
    seed: int | None = None,
) -> list[float]:
    """The one training loop: a step for each `batch` of `ids`, numbered from `first`. Returns each step's loss.

    The rate climbs over the first `ramp` steps, which suits optimisers that have just been reset.
    With a `seed`, dropout depends on the step's number alone, so that a resumed run repeats an unbroken one.
    """
    losses: list[float] = []
    for number, at in enumerate(range(0, len(ids), batch), first):
        if seed is not None:
            learner.seed(seed * 1_000_003 + number)
        losses.append(
            learner.step(dataset.rows(ids[at : at + batch]), number, min(1, (len(losses) + 1) / max(1, ramp)))
        )
        if stop():
            break
    return losses


def train(job: Job) -> Update:
    """The reference strategy: the spec's inner steps from the base state, fewer if time runs out.

    It carries no momentum or residual from round to round: whatever a miner carries privately lowers its score.
    """
    learner, steps = job.learner, job.learner.spec.inner.steps
    learner.load(job.weights)
    learner.recall({})
    ids, ramp = job.stream[: steps * job.batch], learner.spec.inner.ramp_steps
    losses = inner_steps(learner, job.dataset, ids, job.batch, job.outer_steps * steps, job.out_of_time, ramp=ramp)
    return Update(job.weights - learner.weights(), len(losses) * job.batch, fmean(losses))
