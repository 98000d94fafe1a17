"""Showing how far a long job has come: as a bar on a terminal, and as a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from template.cli.common import console
from template.data.pace import Report, Step

LINE_SECONDS = 10


def _left(step: Step) -> str:
    return "" if step.seconds_left is None else f"{timedelta(seconds=round(step.seconds_left))} left"


@contextmanager
def showing_progress() -> Iterator[Report]:
    err = console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[left]}")
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task("Starting", total=None, left="")
        said = time.monotonic()

        def report(step: Step) -> None:
            nonlocal said
            bar.update(task, description=step.stage, completed=step.done, total=step.total, left=_left(step))
            if not err.is_terminal and step.seconds_left is not None and time.monotonic() - said >= LINE_SECONDS:
                err.print(f"{step.stage}: {step.done / step.total:.0%}, {_left(step)}")
                said = time.monotonic()

        yield report
