"""The functions that `waggle` exports. Each imports what is slow to load only when it is called."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from template.data.dataset import Dataset
from template.data.paths import AnyPath, as_path
from template.errors import WaggleError
from template.protocol import Receipt
from template.report.journal import ScoreLog
from template.settings import Compute, take_up_secrets
from template.spec import Spec
from template.spec import load_spec as read_spec

if TYPE_CHECKING:
    from template.training.job import Job, Strategy, Update

PathLike = str | os.PathLike[str]
Files = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Prepared:
    """What became of the input of `prepare_data`."""

    folder: AnyPath  # a Path, unless it is in S3 or on the Hub
    digest: str  # names the data in a charter
    records: int  # documents and records that were kept
    dropped: int  # too short, with nothing to train, or with a prompt that fills the row
    skipped: int  # broken
    truncated: int
    tokens: int
    left_out: dict[str, int] = field(default_factory=dict, hash=False)  # files, and parts of chats, by what they are
    warnings: list[str] = field(default_factory=list, hash=False)  # each with its cure


def load_spec(name: PathLike = "demo") -> Spec:
    """Read a TOML file, or a shipped spec by its name."""
    return read_spec(os.fspath(name))


def _listed(files: Files) -> Sequence[PathLike]:
    return [files] if isinstance(files, str | os.PathLike) else list(files)


def prepare_data(
    files: Files,
    out: PathLike,
    *,
    tokenizer: PathLike = "bytes",
    template: str | None = None,
    answer: str | None = None,
    max_length: int | None = None,
    min_length: int = 1,
    paragraphs: bool = False,
    skip_bad: bool = False,
    held_out: float = 0.05,
    validation: Files = (),
    test: Files = (),
    format: str | None = None,
    encoding: str = "utf-8-sig",
    workers: int | None = None,
    cluster: str | None = None,
    scratch: PathLike | None = None,
) -> Prepared:
    """Tokenize and shuffle files into the new folder `out`. The keywords are the flags of `waggle data prepare`."""
    from template.data.prepare.pipeline import Recipe, prepare
    from template.data.prepare.workers import Workers

    recipe = Recipe(
        os.fspath(tokenizer), template, answer, max_length, min_length, paragraphs, skip_bad, held_out, format, encoding
    )
    pool = Workers(workers, cluster, scratch)
    index, counts = prepare(
        _listed(files), out, recipe, validation=_listed(validation), test=_listed(test), workers=pool
    )
    return Prepared(as_path(out), index.digest, **asdict(counts))


def mix_data(weights: Mapping[Any, float], out: PathLike) -> Dataset:
    """Blend prepared folders into the new folder `out`. Each one's weight is its share of the rows drawn."""
    from template.data.blend import mix

    mix(list(weights.items()), out)
    return Dataset.open(out)


def open_data(folder: PathLike) -> Dataset:
    """Open what `prepare_data` or `mix_data` wrote."""
    return Dataset.open(folder)


@dataclass(frozen=True)
class Trained:
    """The checkpoint that `train` ended on."""

    folder: Path
    round: int
    loss: float | None  # on held-out rows; None if it was stopped between two evaluations


@dataclass(frozen=True)
class Evaluation:
    """A checkpoint on held-out rows."""

    round: int
    rows: int
    tokens: int
    loss: float  # in nats a token
    perplexity: float


def _compute(flags: Sequence[str]) -> Compute:
    take_up_secrets()
    return Compute.parse(flags)


def train(
    spec: Spec | PathLike,
    folder: PathLike,
    *,
    data: PathLike | None = None,
    rounds: int | None = None,
    stop: Callable[[], bool] = lambda: False,
    flags: Sequence[str] = (),
) -> Trained:
    """Train with no chain, for `rounds` more or to the spec's end. A run that is already in `folder` resumes.

    It resumes under the spec that the folder stored, even if a release has retuned the shipped spec of that name.
    `stop` is asked after each step. Once it is true, a checkpoint is written and the call returns.
    """
    compute = _compute(flags)
    if rounds is not None and rounds < 1:
        raise WaggleError(f"rounds is {rounds}. Pass 1 or more, or None for the spec's length.")

    from template.storage.checkpoints import Checkpoints, read_about
    from template.training.parallel.leader import leading
    from template.workbench.train import choose_spec, train_locally

    spec = choose_spec(Path(folder), spec if isinstance(spec, Spec) else os.fspath(spec))
    with leading(compute):
        train_locally(
            Path(folder), spec, None if data is None else Path(data), rounds, compute, stop, own_process=False
        )
    about = read_about(Checkpoints(Path(folder)).choose())
    return Trained(Path(folder), about.round, about.loss)


def evaluate(
    folder: PathLike,
    *,
    best: bool = False,
    round: int | None = None,
    test: bool = False,
    flags: Sequence[str] = (),
    data: PathLike | None = None,
) -> Evaluation:
    """Measure a run's latest checkpoint, its `best` or that of one `round`; or with `data`, any model."""
    compute = _compute(flags)

    from template.workbench import evaluate as evaluating
    from template.workbench.saved import ModelSource

    saved = ModelSource.find(Path(folder), best=best, round_number=round).load(compute, data)
    return Evaluation(**evaluating.evaluate(saved, test=test, sampling=None, track=lambda items, _: items))


def export(
    folder: PathLike,
    out: PathLike,
    *,
    best: bool = False,
    round: int | None = None,
    adapter: bool = False,
    flags: Sequence[str] = (),
    dtype: str = "fp32",
) -> Path:
    """Write a checkpoint to the new folder `out`, for transformers to load. With `adapter`, LoRA's alone, for peft."""
    compute = _compute([*flags, "--neuron.device=cpu"])

    from template.workbench import export as exporting
    from template.workbench.saved import ModelSource

    saved = ModelSource(Path(folder), is_a_run=True, best=best, round_number=round).load(compute)
    exporting.export(saved, Path(out), adapter=adapter, dtype=dtype)
    return Path(out)


def stock_strategy(job: "Job") -> "Update":
    """What every miner does unless told otherwise: the spec's inner steps, with the learner's optimisers."""
    from template.training.job import train as train_round

    return train_round(job)


def run_miner(strategy: "Strategy" = stock_strategy, flags: Sequence[str] | None = None) -> None:
    """Be a miner until a signal stops it. `flags` are those of `waggle miner`; this program's own if unset.

    It takes over logging and the stop signals, and exits with status 78 on a bad setting. Under `torchrun` only rank 0
    calls the strategy, and what that changes on the learner holds on every rank.
    """
    from neurons.miner import main

    main(sys.argv[1:] if flags is None else flags, strategy)


def read_scores(folder: PathLike, *, uid: int | None = None, round: int | None = None) -> list[Receipt]:
    """The receipts in a devnet's or a neuron's folder, oldest first: all, or those of one `uid` or `round`."""
    return list(ScoreLog(Path(folder), uid=uid, round=round).read_on())
