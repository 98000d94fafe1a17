"""A miner author's own strategy in a devnet. Run one with: python -m template.devnet.guest FILE:NAME FLAGS."""

import runpy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from neurons.miner import MinerLoop
from template.errors import WaggleError, first_line, suggest
from template.node.node import Node, launch
from template.report.journal import write_event
from template.training.job import Job, Strategy, Update, train

STOCK = "stock"  # in place of FILE:NAME
FORWARD_SHARE = 1 / 3  # of a step's arithmetic


def _parts(name: str) -> tuple[Path, str]:
    file, _, function = name.rpartition(":")
    if not (Path(file).is_file() and function.isidentifier()):
        raise WaggleError(f"--strategy {name} does not name a file and a function in it. Write it as mine.py:train.")
    return Path(file).resolve(), function


def absolute(name: str) -> str:
    return "{}:{}".format(*_parts(name))


def load_strategy(name: str) -> Strategy:
    """It runs the file, which may import what lies beside it. Raises WaggleError."""
    file, function = _parts(name)
    sys.path.append(str(file.parent))
    try:
        found = runpy.run_path(str(file), run_name=file.stem)
    except Exception as error:  # of the author's own code
        raise WaggleError(f"{file} fails when it is run: {type(error).__name__}: {first_line(error)}") from error
    if not callable(strategy := found.get(function)):
        functions = [key for key, value in found.items() if callable(value)]
        raise WaggleError(f"{file} has no function {function}. {suggest(function, functions)}")
    return strategy  # type: ignore[no-any-return]


def _metered(strategy: Strategy, folder: Path, job: Job) -> Update:
    """Logs the tokens that really went through the model, whatever the update claims."""
    passes = []

    def count(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        rows, length = inputs[0].shape  # a row's last token is not put in
        passes.append(rows * (length + 1) * (1 if torch.is_grad_enabled() else FORWARD_SHARE))

    try:
        with job.learner.model.get_input_embeddings().register_forward_pre_hook(count):
            return strategy(job)
    finally:
        write_event(folder, "compute", round=job.round, tokens=sum(passes))


async def _live(node: Node) -> None:
    strategy = train if sys.argv[1] == STOCK else load_strategy(sys.argv[1])
    await (await MinerLoop.joined(node, partial(_metered, strategy, node.folder))).run()


if __name__ == "__main__":
    launch("miner", _live, sys.argv[2:])
