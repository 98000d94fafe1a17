"""What a validator has to work with under one charter: its device's timings, its link and its disk."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from template.consensus import Round
from template.node.head import Head
from template.node.run import Run
from template.validator.budget import Budget
from template.validator.capacity import Capacity, Disk
from template.validator.costs import Costs
from template.validator.downlink import Downlink
from template.validator.reference import Reference
from template.validator.rehearsal import rehearsed_costs


@dataclass(frozen=True)
class Means:
    """Each member goes on learning from the rounds that are played."""

    run: Run
    costs: Costs
    downlink: Downlink
    disk: Disk
    reference: Reference

    @classmethod
    def rehearsed(cls, head: Head, folder: Path) -> Self:
        """For a worker thread."""
        run = head.run
        rows = run.dataset.held_out(run.dataset.index.validation, run.spec.inner.batch)
        costs = rehearsed_costs(run.learner, head.state, rows)
        return cls(run, costs, Downlink(), Disk.timed(folder), Reference(costs.reference))

    @contextmanager
    def publishing(self, block_time: float) -> Iterator[None]:
        """Time a seal until it is on chain. The margin before the deadline already has a block for that."""
        began = time.monotonic()
        yield
        self.costs.publishing.add(time.monotonic() - began - block_time)

    def capacity(self, round_: Round, block_time: float) -> Capacity:
        run = self.run
        budget = Budget.at_the_deadline(self.costs, round_, block_time, 1 + len(run.learner.other_ranks()))
        return Capacity.of(budget, run.layout, self.downlink.rate, self.disk, run.spec.scoring.max_screened)
