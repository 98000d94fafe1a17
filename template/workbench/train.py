"""`waggle train`: the spec's inner recipe on one machine.

With no one to average with, there is no outer step and the optimisers are never reset. So this is the plain training
loop that a script of one's own would be.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from template.data.corpus import find_data
from template.data.dataset import INDEX_FILE, Dataset
from template.errors import WaggleError
from template.files import sole_use
from template.report.archive import archiving
from template.report.journal import write_event
from template.report.logs import start_logging
from template.report.trackers import Tracker, start_trackers
from template.settings import Compute, Tracking
from template.spec import SHIPPED, Spec, load_spec, with_settings
from template.storage.blobs import Blobs
from template.storage.checkpoints import About, Checkpoints, keep_held_out, keep_tokenizer, read_about, read_group
from template.training.job import inner_steps
from template.training.model import pin
from template.training.parallel.leader import make_learner
from template.training.tuning import tune

DEFAULT_RUN = "demo"
DATA_FOLDER = "data"  # where the built-in corpus is prepared
# The data is compared once it is open.
MAY_DIFFER = {"rounds", "model.path", "data.corpus", "data.path", "data.digest", "data.public", "scoring.work_power"}
log = logging.getLogger(__name__)


def _fields(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values in nested tables, by their dotted names."""
    fields: dict[str, Any] = {}
    for name, value in table.items():
        fields |= _fields(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return fields


def _differences(one: Spec, other: Spec) -> dict[str, tuple[Any, Any]]:
    """Each field in which two specs differ, with both of its values."""
    ours, theirs = _fields(one.model_dump()), _fields(other.model_dump())
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if name not in MAY_DIFFER}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _shipped_spec(name: str) -> Spec | None:
    path = SHIPPED / f"{name}.toml"
    return load_spec(str(path)) if path.is_file() else None


def choose_spec(folder: Path, run: Spec | str | None) -> Spec:
    """The spec to train under in `folder`. `run` is a spec, a spec's file, a shipped spec's name, or None if unsaid.

    A release may retune a shipped spec, so a folder resumes under the spec that it stored unless `run` asks for
    another. A file always means what it says. A Spec that is a shipped one asks only for what was changed in it.
    """
    given = run if isinstance(run, Spec) else load_spec(DEFAULT_RUN if run is None else run)
    checkpoints = Checkpoints(folder).saved()
    if not checkpoints or (isinstance(run, str) and Path(run).is_file()):
        return given
    stored = read_about(checkpoints[-1]).spec
    if run is not None and given.name != stored.name:
        return given
    shipped = _shipped_spec(stored.name)
    if isinstance(run, Spec):
        if shipped is None or _differences(run, shipped).keys() & _differences(run, stored).keys():
            return run
        model = {"path": run.model.path or stored.model.path}
        return stored.changed(rounds=run.rounds, data=run.data.model_dump(), model=model)
    if (folder / DATA_FOLDER / INDEX_FILE).exists() or (shipped is not None and shipped.data.corpus):
        return stored.changed(data={"corpus": "python"})  # a stored spec names its data only by digest
    return stored


def _check_same_run(folder: Path, about: About, spec: Spec) -> None:
    """Raises WaggleError unless `spec`, which is pinned, can go on from the checkpoint that `about` describes."""
    if about.state_hash:
        raise WaggleError(f"{folder} holds another run: that of a neuron. Name a new --dir.")
    if differences := _differences(about.spec, spec):
        listed = [f"{name} is {then}, not {now}" for name, (then, now) in differences.items()]
        raise WaggleError(
            f"{folder} holds another run: its {'; its '.join(listed[:3])}. "
            "To resume it, leave out --run and --set. To start another, name a new --dir."
        )
    if not about.spec.same_run(spec):
        raise WaggleError(f"{folder} holds another run, on other data. Pass the same --data to resume, or a new --dir.")


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise WaggleError("Training has diverged. Lower inner.lr; the last checkpoint is intact.")
    return value


class LocalRun:
    """A run on one machine, started or resumed in its folder."""

    def __init__(
        self, folder: Path, spec: Spec, dataset: Dataset, compute: Compute, trackers: Sequence[Tracker] = ()
    ) -> None:
        self._trackers = trackers
        self._folder = folder
        self._spec = spec
        self._dataset = dataset
        self._checkpoints = Checkpoints(folder, compute.checkpoints)
        last = next(reversed(self._checkpoints.saved()), None)
        about = read_about(last) if last else About(spec=spec, round=0)
        _check_same_run(folder, about, spec)
        self._learner = make_learner(spec, dataset.index, compute)
        tune(self._learner, dataset.index, compute)
        self._step = about.round * spec.inner.steps + about.extra_steps
        keep_tokenizer(blobs := Blobs(folder / "blobs"), dataset)
        keep_held_out(blobs, dataset)
        if last:
            self._learner.load(self._learner.flat(read_group(last, "weights")))
            self._learner.load_optimizer_state(read_group(last, "memory"))
            log.info("Resuming from %s, under the spec %s as this folder stored it", last.name, spec.name)
        else:
            log.info("Training %d weights, from held-out loss %.4f", self._learner.size, self._held_out_loss())

    def _held_out_loss(self) -> float:
        rows = self._dataset.held_out(self._dataset.index.validation, self._spec.scoring.validation_rows)
        return _finite(self._learner.losses(rows).mean)

    def run(self, rounds: int | None, stopped: Callable[[], bool]) -> None:
        """Train `rounds` more, or to the spec's end. Once `stopped`, finish the step in hand and save."""
        spec = self._spec
        steps = self._spec.inner.steps
        batch = self._spec.inner.batch
        last = spec.rounds if rounds is None else self._step // steps + rounds
        if self._step >= last * steps:
            log.info("The run's %d rounds are done. Pass --rounds to train on.", last)
        while self._step < last * steps and not stopped():
            began = time.monotonic()
            ids = self._dataset.epochs(spec.seed, self._step * batch, (steps - self._step % steps) * batch)
            losses = inner_steps(self._learner, self._dataset, ids, batch, self._step, stopped, seed=spec.seed)
            self._step += len(losses)
            self._finish_round(_finite(fmean(losses)), time.monotonic() - began, last)
        if stopped():
            self._save(self._about())
            rest = "" if rounds is None else f" with --rounds {last - self._step // steps}"
            log.info("Stopped after step %d, and saved. To finish, run it again%s.", self._step, rest)

    def _about(self, loss: float | None = None) -> About:
        number, extra = divmod(self._step, self._spec.inner.steps)
        return About(spec=self._spec, round=number, extra_steps=extra, loss=loss)

    def _finish_round(self, train_loss: float, seconds: float, last: int) -> None:
        about = self._about()
        if about.extra_steps:
            return
        if about.round == last or about.round % self._spec.eval_every == 0:
            about = self._about(self._held_out_loss())
        held_out = "" if about.loss is None else f", held-out loss {about.loss:.4f}"
        log.info("Round %d of %d: training loss %.4f%s, %.1f s", about.round, last, train_loss, held_out, seconds)
        write_event(self._folder, "round", round=about.round, train_loss=train_loss, loss=about.loss, seconds=seconds)
        figures = {"train_loss": train_loss, "tokens_per_second": self._learner.meter.take()["tokens_per_second"]}
        for tracker in self._trackers:
            tracker.send(about.round, figures | ({} if about.loss is None else {"loss": about.loss}))
        if about.round == last or self._checkpoints.due(about):
            self._save(about)

    def _save(self, about: About) -> None:
        if not (self._checkpoints.folder / about.name).exists():
            learner = self._learner
            weights = self._learner.weights()
            _finite(float(weights.sum()))
            self._checkpoints.save(about, {"weights": learner.named(weights), "memory": learner.optimizer_state()})


def train_locally(
    folder: Path,
    spec: Spec,
    data: Path | None,
    rounds: int | None,
    compute: Compute,
    stopped: Callable[[], bool],
    *,
    own_process: bool = True,
    epochs: float | None = None,
    tracking: Tracking | None = None,
) -> None:
    """Start or resume a run in `folder`. Raises WaggleError if that holds another run.

    Without `own_process`, logging is left as the calling program set it.
    `epochs` sets the spec's rounds, so that the rate's schedule ends with them.
    """
    checkpoints = Checkpoints(folder).saved()
    if checkpoints and not (data or spec.data.path or spec.data.corpus):
        raise WaggleError(f"{folder} does not hold its training data. Pass the same --data to resume.")
    dataset = Dataset.open(find_data(spec, data, folder / DATA_FOLDER))
    if epochs is not None:
        spec = with_settings(
            spec, [f"rounds={math.ceil(epochs * dataset.train_rows / spec.inner.steps / spec.inner.batch)}"]
        )
    spec = pin(spec, dataset, read_about(checkpoints[-1]).spec if checkpoints else None)
    tracking = tracking or Tracking.model_construct()
    with sole_use(folder), archiving(folder, tracking.keep_logs_mb << 20):
        if own_process:
            start_logging(folder)
        with start_trackers(folder, tracking) as trackers:
            LocalRun(folder, spec, dataset, compute, trackers).run(rounds, stopped)
