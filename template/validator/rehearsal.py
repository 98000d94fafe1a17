"""Timing a validator's round on a made-up update, before it has played a real one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Self

import torch

from template.averaging.state import State
from template.data.shards import Row
from template.spec import Spec
from template.training.learner import Learner
from template.training.tuning import rehearse
from template.validator.costs import Costs, Timing

MEMBERS = 3  # in the average that is timed


def _seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


@dataclass(frozen=True)
class Speeds:
    """The seconds that each thing takes on one machine."""

    step: float  # an inner one, at the spec's batch
    row: float  # its loss, on one lane, in the fastest precision
    exact_row: float  # in fp32
    member: float  # adding one update to the average
    stepping: float  # the outer step, with its hash

    @classmethod
    def measure(cls, learner: Learner, state: State, sample: Sequence[Row]) -> Self:
        """`sample` has rows like the run's."""
        spec = learner.spec
        rows = list(islice(cycle(sample), spec.inner.batch))
        step = min(rehearse(learner, rows) for _ in range(2))  # the first may warm up
        learner.rest()

        at_once = list(islice(cycle(sample), min(spec.scoring.fresh_rows, learner.micro_batch * learner.ranks)))

        def row_seconds(precision: str) -> float:
            return min(_seconds(lambda: learner.losses(at_once, precision)) for _ in range(2)) / len(at_once)

        exact_row = row_seconds("fp32")
        row = row_seconds(learner.score_precisions[0]) if learner.score_precisions else exact_row
        row *= 1 + len(learner.other_ranks())  # the ranks shared those rows, and a lane is one rank
        layout = state.layout
        parts = layout.encode_update(torch.randn(layout.size, generator=torch.Generator()).mul_(spec.inner.lr))
        began = time.monotonic()
        averaged = layout.reduce_all([parts.__getitem__] * MEMBERS, [1 / MEMBERS] * MEMBERS)
        member = (time.monotonic() - began) / MEMBERS
        return cls(step, row, exact_row, member, _seconds(lambda: state.step(averaged, spec.outer, 0)))

    def scaled(self, *, step: float, row: float, size: float) -> "Speeds":
        """For a model with so many times the arithmetic in a step and in a row, and so many times the weights."""
        return Speeds(self.step * step, self.row * row, self.exact_row * row, self.member * size, self.stepping * size)

    def costs(self, spec: Spec) -> Costs:
        """The step is checked in fp32, and updates in the fastest precision."""
        scoring = spec.scoring
        test = self.member + self.row * scoring.fresh_rows
        work = self.member + self.row * (scoring.fresh_rows + 2 * scoring.own_rows)
        return Costs(
            opening=Timing(3 * self.row * scoring.fresh_rows),
            test=Timing(test),
            work=Timing(work),
            whole=Timing(test + work),
            member=Timing(self.member),
            deciding=Timing(self.stepping + self.exact_row * scoring.validation_rows),  # the loss before is known
            publishing=Timing(self.stepping),
            reference=Timing(self.step * spec.inner.steps),
        )


def rehearsed_costs(learner: Learner, state: State, sample: Sequence[Row]) -> Costs:
    return Speeds.measure(learner, state, sample).costs(learner.spec)
