"""A miner's work for one round, and the seam where a miner's author can do it differently."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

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


def train(job: Job) -> Update:
    """The reference strategy: the spec's inner steps from the base state, fewer if time runs out.

    It carries no momentum or residual from round to round: whatever a miner carries privately lowers its score.
    """
    learner, stream, steps = job.learner, job.stream, job.learner.spec.inner.steps
    learner.load(job.weights)
    learner.forget()
    losses = []
    for step in range(steps):
        rows = job.dataset.rows(stream[step * job.batch : (step + 1) * job.batch])
        losses.append(learner.step(rows, job.outer_steps * steps + step))
        if job.out_of_time():
            break
    return Update(job.weights - learner.weights(), len(losses) * job.batch, sum(losses) / len(losses))
