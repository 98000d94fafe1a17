"""Learners for benchmarks that run one on each of two threads."""

import threading
from collections.abc import Sequence

from torch import Tensor

from template.data.dataset import Dataset
from template.data.shards import Row
from template.settings import Compute
from template.spec import Spec
from template.training.learner import Learner

WORKERS = 2
_building = threading.Lock()  # initial weights come from torch's one global generator


class Metered(Learner):
    """Works on one thread, and counts the rows that it trains."""

    rows_trained = 0

    def __init__(self, spec: Spec, dataset: Dataset) -> None:
        with _building:
            super().__init__(
                spec,
                dataset.index,
                Compute.parse(["--neuron.threads=1", f"--neuron.micro_batch={6 if spec.model.lora else 32}"]),
            )

    def step(self, rows: Sequence[Row], number: int, share: float = 1.0) -> Tensor:
        self.rows_trained += len(rows)
        return super().step(rows, number, share)
