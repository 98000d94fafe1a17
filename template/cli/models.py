"""`waggle train`, `waggle eval` and `waggle export`."""

import shutil
import sys
import tempfile
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.progress import track

from template.cli.common import (
    DataOption,
    JsonOption,
    RoundsOption,
    SetOption,
    console,
    print_figures,
    settings_of,
    showing_progress,
)
from template.errors import WaggleError
from template.files import check_unused
from template.process import run_until_stopped, stop_requests
from template.settings import Compute, Fetching, Options, Training
from template.spec import with_settings

if TYPE_CHECKING:
    from template.workbench.evaluate import Tasks
    from template.workbench.saved import Saved

Folder = Annotated[Path, typer.Argument(help="The folder of a devnet, a neuron or `waggle train`.")]
Best = Annotated[bool, typer.Option("--best", help="The checkpoint with the lowest held-out loss, not the latest.")]
Round = Annotated[int | None, typer.Option(min=0, help="The checkpoint of this round, not the latest.")]
Push = Annotated[str | None, typer.Option(metavar="REPO", help="Also upload it to the Hub, with HF_TOKEN.")]
Public = Annotated[bool, typer.Option("--public", help="Make a new Hub repository public.")]
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], typer.Option(case_sensitive=False, help="Of the weights written.")]
TaskNames = Annotated[
    str | None, typer.Option(metavar="NAMES", help="Of lm-evaluation-harness, or YAML files; separated by commas.")
]
Limit = Annotated[int | None, typer.Option(min=1, help="The most examples of each task.")]


def epilog(group: type[Options]) -> str:
    return "It also takes these settings, as a neuron does: " + ", ".join(f[0] for f in group.names("flags").values())


EPILOG = epilog(Compute)


def train(
    context: typer.Context,
    dir: Annotated[Path, typer.Option(help="For checkpoints and logs. A run that is already there resumes.")],
    run: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="A TOML file, or a shipped run's name; the folder's own, or demo, if unset."),
    ] = None,
    data: DataOption = None,
    rounds: RoundsOption = None,
    epochs: Annotated[
        float | None, typer.Option(min=1e-9, max=1e6, help="The run's length, in passes over the data.")
    ] = None,
    changes: SetOption = None,
) -> None:
    """Train a spec's model on this machine, with no chain."""
    settings = settings_of(context, Training)

    from template.training.parallel.leader import leading
    from template.workbench.train import choose_spec, train_locally

    spec = with_settings(choose_spec(dir, run), changes or [])
    with leading(settings), stop_requests() as stop:
        train_locally(dir, spec, data, rounds, settings, stop.is_set, epochs=epochs, tracking=settings)
    if stop.is_set():
        raise typer.Exit(130)


def _on_tasks(tasks: "Tasks", folder: Path | None, saved: "Saved | None", compute: Compute) -> dict[str, Any]:
    """A model with no plain `folder` of its own is exported for the harness."""
    from template.training.devices import pick_device
    from template.workbench import export as exporting

    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            assert saved is not None
            exporting.export(saved, folder := Path(scratch, "model"), adapter=False)
        return tasks.run(folder, pick_device(compute.device))


def _unused_samples_file() -> Path:
    """The current folder is the user's, so nothing in it is overwritten."""
    names = chain(["samples.jsonl"], (f"samples-{number}.jsonl" for number in count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def evaluate(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A run's folder, an export, or a model on the Hub (OWNER/NAME).")],
    best: Best = False,
    round: Annotated[int | None, typer.Option(min=0, help="That round's checkpoint; 0 is the untrained model.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Use the test split, not the validation split.")] = False,
    generate: Annotated[bool, typer.Option("--generate", help="Also write answers, and mark them.")] = False,
    samples: Annotated[int, typer.Option(min=1, help="Rows to answer.")] = 32,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    out: Annotated[Path | None, typer.Option(help="For the answers; samples.jsonl in the folder if unset.")] = None,
    as_json: JsonOption = False,
    data: Annotated[str | None, typer.Option(help="Prepared shards, whose held-out rows are used.")] = None,
    tasks: TaskNames = None,
    limit: Limit = None,
) -> None:
    """Measure a model's loss and perplexity on held-out rows, and its scores on tasks."""
    compute = settings_of(context, Compute)
    err = console(stderr=True)

    from template.workbench.evaluate import ON_TRAINING_ROWS, Sampling, Tasks, evaluate
    from template.workbench.saved import ModelSource

    subject = ModelSource.find(folder, best=best, round_number=round)
    chosen = None if tasks is None else Tasks.parse(tasks, limit)
    only_tasks = chosen is not None and subject.plain_folder and not (data or subject.has_rows or test or generate)
    saved = None if only_tasks else subject.load(compute, data)
    figures = {}
    if saved is not None:
        answers = out or (folder / "samples.jsonl" if subject.is_a_run else _unused_samples_file())
        figures = evaluate(
            saved,
            test=test,
            sampling=Sampling(samples, max_new_tokens, answers) if generate else None,
            track=lambda items, name: track(items, name, console=err, transient=True, disable=not err.is_terminal),
        )
        if not saved.has_held_out:
            err.print(ON_TRAINING_ROWS, soft_wrap=True)
    if chosen is not None:
        scores = _on_tasks(chosen, subject.plain_folder, saved, compute)
        flat = {f"{task} {name}": value for task, own in scores.items() for name, value in own.items()}
        figures |= {"tasks": scores} if as_json else flat
    print_figures(figures, as_json)


def _taken(settings: Fetching, cache: Path) -> "Saved":
    from template.public.download import download_model

    with showing_progress() as report:
        saved = run_until_stopped(download_model(settings, cache, report))
    if saved is None:
        print("Stopped. Run it again to go on.", file=sys.stderr)
        raise typer.Exit(130)
    return saved


def export(
    context: typer.Context,
    folder: Annotated[Path | None, typer.Argument(help="A run's folder. Without one, it asks --netuid.")] = None,
    out: Annotated[Path, typer.Option(help="A new folder for the model.")] = ...,  # type: ignore[assignment]
    best: Best = False,
    round: Round = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="The LoRA adapter alone, not merged.")] = False,
    push: Push = None,
    public: Public = False,
    dtype: Dtype = "fp32",
) -> None:
    """Write a checkpoint, or a live subnet's sealed weights, as a model that plain transformers loads."""
    is_live = folder is None or str(folder).startswith("--")  # a flag of the settings may be taken for the folder
    settings = settings_of(context, Fetching if is_live else Compute).model_copy(update={"device": "cpu"})
    if is_live and (best or round is not None):
        raise WaggleError("A subnet gives only its newest state. --best and --round need a neuron's folder.")
    check_unused(out)

    from template.workbench import export as exporting
    from template.workbench.saved import ModelSource

    cache = out.resolve().with_name(f".{out.resolve().name}.fetched")
    if isinstance(settings, Fetching):
        saved = _taken(settings, cache)
    else:
        saved = ModelSource(Path(str(folder)), is_a_run=True, best=best, round_number=round).load(settings)
    exporting.export(saved, out, adapter=adapter, dtype=dtype, with_inputs=is_live)
    shutil.rmtree(cache, ignore_errors=True)
    sealed = f", and has the sealed hash {saved.about.state_hash}" * is_live
    print(f"Round {saved.about.round} is in {out}{sealed}")
    if push is not None:
        print(f"Pushed to {exporting.push(out, push, public=public)}")
