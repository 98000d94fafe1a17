"""Scoring a model on the tasks of lm-evaluation-harness."""

import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from template.errors import Setback, WaggleError, first_line, suggest

BATCH = 8


@dataclass(frozen=True)
class Tasks:
    """Each is a name that the harness knows, or the path of a task's YAML file."""

    names: Sequence[str]
    limit: int | None  # examples of each
    manager: Any

    @classmethod
    def parse(cls, given: str, limit: int | None = None) -> Self:
        """Separated by commas. Raises WaggleError."""
        if find_spec("lm_eval") is None:
            raise WaggleError("--tasks needs lm-evaluation-harness. In Waggle's folder, run: pip install -e '.[eval]'")
        from lm_eval.tasks import TaskManager

        names = [name.strip() for name in given.split(",") if name.strip()]
        named = [name for name in names if not Path(name).is_file()]
        manager = TaskManager(include_defaults=bool(named or not names))  # listing its own takes a while
        for name in [name for name in named if name not in manager.all_tasks] or [""] * (not names):
            raise WaggleError(f"The harness has no task {name!r}. {suggest(name, manager.all_tasks)}")
        return cls(names, limit, manager)

    def run(self, model: Path, device: torch.device) -> dict[str, dict[str, float]]:
        """Each task's metrics, for the model that transformers loads from that folder."""
        import lm_eval
        from lm_eval.models.huggingface import HFLM

        try:
            with redirect_stdout(sys.stderr):  # it prints its progress
                loaded = HFLM(str(model), device=str(device), batch_size=BATCH, trust_remote_code=False)
                found = lm_eval.simple_evaluate(
                    loaded, tasks=list(self.names), limit=self.limit, task_manager=self.manager, log_samples=False
                )
        except Exception as error:  # of any task's code, and of whichever library fetches its data
            raise Setback(f"The harness failed: {first_line(error)}. Check the tasks, and the connection.") from error
        return {task: _metrics(figures) for task, figures in found["results"].items()}


def _metrics(figures: dict[str, Any]) -> dict[str, float]:
    """The harness names each as in "acc,none": a metric and its filter."""
    numbers = {name: value for name, value in figures.items() if "," in name and isinstance(value, int | float)}
    return {name.removesuffix(",none"): float(value) for name, value in numbers.items() if math.isfinite(value)}
