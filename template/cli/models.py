"""`waggle train`, `waggle eval` and `waggle export`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from template.cli.common import DataOption, JsonOption, RoundsOption, RunOption, console, print_figures, settings_of
from template.process import stop_requests
from template.settings import Compute
from template.spec import load_spec

Folder = Annotated[Path, typer.Argument(help="The folder of a devnet, a neuron or `waggle train`.")]
Best = Annotated[bool, typer.Option("--best", help="The checkpoint with the lowest held-out loss, not the latest.")]
Round = Annotated[int | None, typer.Option(min=0, help="The checkpoint of this round, not the latest.")]
EPILOG = "It also takes these settings, as a neuron does: " + ", ".join(f[0] for f in Compute.names("flags").values())


def train(
    context: typer.Context,
    dir: Annotated[Path, typer.Option(help="For checkpoints and logs. A run that is already there resumes.")],
    run: RunOption = "demo",
    data: DataOption = None,
    rounds: RoundsOption = None,
) -> None:
    """Train a spec's model on this machine, with no chain."""
    spec = load_spec(run)
    compute = settings_of(context, Compute)

    from template.training.leader import leading
    from template.workbench.solo import train_solo

    with leading(compute), stop_requests() as stop:
        train_solo(dir, spec, data, rounds, compute, stop.is_set)
    if stop.is_set():
        raise typer.Exit(130)


def evaluate(
    context: typer.Context,
    folder: Folder,
    best: Best = False,
    round: Round = None,
    test: Annotated[bool, typer.Option("--test", help="Use the test split, not the validation split.")] = False,
    generate: Annotated[bool, typer.Option("--generate", help="Also write answers, and mark them.")] = False,
    samples: Annotated[int, typer.Option(min=1, help="Rows to answer.")] = 32,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    out: Annotated[Path | None, typer.Option(help="For the answers; samples.jsonl in the folder if unset.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a checkpoint's loss and perplexity on held-out rows."""
    compute = settings_of(context, Compute)
    err = console(stderr=True)

    from template.workbench.evaluate import Sampling, evaluate
    from template.workbench.saved import Saved

    figures = evaluate(
        Saved.open(folder, compute, best=best, round_number=round),
        test=test,
        sampling=Sampling(samples, max_new_tokens, out or folder / "samples.jsonl") if generate else None,
        track=lambda items, name: track(items, name, console=err, transient=True, disable=not err.is_terminal),
    )
    print_figures(figures, as_json)


def export(
    context: typer.Context,
    folder: Folder,
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    best: Best = False,
    round: Round = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="The LoRA adapter alone, not merged.")] = False,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload it to the Hub, with HF_TOKEN.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new Hub repository public.")] = False,
) -> None:
    """Write a checkpoint as a model that plain transformers loads, with its tokenizer and a model card."""
    compute = settings_of(context, Compute).model_copy(update={"device": "cpu"})

    from template.workbench import export as exporting
    from template.workbench.saved import Saved

    saved = Saved.open(folder, compute, best=best, round_number=round)
    exporting.export(saved, out, adapter=adapter)
    print(f"Round {saved.about.round} is in {out}")
    if push is not None:
        print(f"Pushed to {exporting.push(out, push, public=public)}")
