"""Timing a validator's round on a made-up update, before it has played a real one."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch

from template.averaging.state import State
from template.data.shards import Row
from template.training.learner import Learner
from template.training.tuning import rehearse
from template.validator.costs import Costs, Timing

MEMBERS = 3  # in the average that is timed


def _seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def rehearsed_costs(learner: Learner, state: State, sample: Sequence[Row]) -> Costs:
    """`sample` has rows like the run's. The step is checked in fp32, and updates in the fastest precision."""
    spec = learner.spec
    scoring = spec.scoring
    rows = list(islice(cycle(sample), spec.inner.batch))
    step = min(rehearse(learner, rows) for _ in range(2))  # the first may warm up
    learner.rest()

    def row_seconds(precision: str) -> float:
        return min(_seconds(lambda: learner.losses(rows, precision)) for _ in range(2)) / len(rows)

    exact_row = row_seconds("fp32")
    row = row_seconds(learner.score_precisions[0]) if learner.score_precisions else exact_row
    row *= 1 + len(learner.other_ranks())  # the ranks shared those rows, and a lane is one rank
    layout = state.layout
    parts = layout.encode_update(torch.randn(layout.size, generator=torch.Generator()).mul_(spec.inner.lr))
    began = time.monotonic()
    averaged = layout.reduce_all([parts.__getitem__] * MEMBERS, [1 / MEMBERS] * MEMBERS)
    member = (time.monotonic() - began) / MEMBERS
    stepping = _seconds(lambda: state.step(averaged, spec.outer, 0))
    test = member + row * scoring.fresh_rows
    work = member + row * (scoring.fresh_rows + 2 * scoring.own_rows)
    return Costs(
        opening=Timing(3 * row * scoring.fresh_rows),
        test=Timing(test),
        work=Timing(work),
        whole=Timing(test + work),
        member=Timing(member),
        deciding=Timing(stepping + 2 * exact_row * scoring.validation_rows),
        publishing=Timing(stepping),
        reference=Timing(step * spec.inner.steps),
    )
