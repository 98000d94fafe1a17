"""Mining with a strategy of one's own, and reading what it was paid."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from template.protocol import Receipt
from template.report.journal import ScoreLog
from waggle._data import PathLike

if TYPE_CHECKING:
    from template.training.job import Job, Strategy, Update


def stock_strategy(job: Job) -> Update:
    """What every miner does unless told otherwise: the spec's inner steps, with the learner's optimisers."""
    from template.training.job import train

    return train(job)


def run_miner(strategy: Strategy = stock_strategy, flags: Sequence[str] | None = None) -> None:
    """Be a miner until a signal stops it. `flags` are those of `waggle miner`; this program's own if unset.

    It takes over logging and the stop signals, and exits with status 78 on a bad setting. Under `torchrun` only rank 0
    calls the strategy, and what that changes on the learner holds on every rank.
    """
    from neurons.miner import main

    main(sys.argv[1:] if flags is None else flags, strategy)


def read_scores(folder: PathLike, *, uid: int | None = None, round: int | None = None) -> list[Receipt]:
    """The receipts in a devnet's or a neuron's folder, oldest first: all, or those of one `uid` or `round`."""
    return list(ScoreLog(Path(folder), uid=uid, round=round).read_on())
