"""`python -m benchmarks NAME --json`. Progress goes to standard error; the last line of output is the result."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import DataOption, JsonOption, RoundsOption, RunOption, print_figures
from template.process import refusals, run_until_stopped
from template.spec import load_spec

Values = Annotated[int, typer.Option(min=1 << 20, help="In an update.")]
Repeats = Annotated[int, typer.Option(min=1, help="Of each timing.")]
Keep = Annotated[Path | None, typer.Option(help="A new folder in which to keep the devnet.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)


@app.callback()
def benchmarks() -> None:
    """Measure Waggle. docs/benchmarks.md gives each method."""


@app.command()
def convergence(
    run: RunOption = "demo",
    data: DataOption = None,
    rounds: RoundsOption = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for each seed; 1 and 2 if unset.")] = None,
    miners: Annotated[int, typer.Option(min=2)] = 8,
    codec: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Repeat for each; the spec's if unset.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """A swarm against one miner alone, and against exact DDP on the same tokens."""
    from benchmarks.convergence import compare

    spec = load_spec(run)
    spec = spec.changed(rounds=rounds or spec.rounds)
    print_figures(compare(spec, data, seed or [1, 2], miners, [name.lower() for name in codec or []]), as_json)


@app.command()
def cheats(
    run: RunOption = "demo",
    data: DataOption = None,
    late: Annotated[bool, typer.Option("--late", help="Start where the spec's run ends.")] = False,
    rounds: Annotated[int | None, typer.Option(min=4, help="Rounds to score; 12 if unset, or 8 for LoRA.")] = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for each; 5 to 8 if unset, or 7 and 8.")] = None,
    as_json: JsonOption = False,
) -> None:
    """What each cheat earns beside honest miners."""
    from benchmarks.cheats import compare

    spec = load_spec(run)
    usual_seeds, usual_rounds = ([7, 8], 8) if spec.model.lora else ([5, 6, 7, 8], 12)
    print_figures(compare(spec, data, seed or usual_seeds, rounds or usual_rounds, late), as_json)


@app.command()
def chaos(
    seed: Annotated[int, typer.Option(min=0)] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds with faults.")] = 32,
    dir: Keep = None,
    as_json: JsonOption = False,
) -> None:
    """Real processes under kills, freezes, cut links, lying reducers and chain stalls."""
    from benchmarks.chaos import survive

    with tempfile.TemporaryDirectory() as scratch:
        print_figures(run_until_stopped(survive((dir or Path(scratch)).resolve(), seed, rounds)) or {}, as_json)


@app.command()
def allreduce(values: Values = 25_000_000, repeats: Repeats = 5, as_json: JsonOption = False) -> None:
    """Four miners and a validator against hivemind's averager: CPU time, bytes, slow links and a killed peer."""
    from benchmarks.allreduce import against_hivemind

    print_figures(run_until_stopped(against_hivemind(values, repeats)) or {}, as_json)


@app.command()
def scale(values: Values = 25_000_000, repeats: Repeats = 3, as_json: JsonOption = False) -> None:
    """The exchange with 4 to 32 miners, and with ten times the values."""
    from benchmarks.allreduce import at_scale

    print_figures(run_until_stopped(at_scale(values, repeats)) or {}, as_json)


@app.command()
def inner(repeats: Repeats = 2, as_json: JsonOption = False) -> None:
    """The training loop against transformers' Trainer."""
    from benchmarks.inner import against_trainer

    print_figures(run_until_stopped(against_trainer(repeats)) or {}, as_json)


@app.command()
def utilisation(rounds: Annotated[int, typer.Option(min=1)] = 5, dir: Keep = None, as_json: JsonOption = False) -> None:
    """The share of its time that a miner trains, on slow links."""
    from benchmarks.utilisation import measure

    with tempfile.TemporaryDirectory() as scratch:
        print_figures(run_until_stopped(measure((dir or Path(scratch)).resolve(), rounds)) or {}, as_json)


@app.command()
def gpu(
    device: str = "cuda",
    peak_tflops: Annotated[float | None, typer.Option(min=1, help="The card's dense bf16 peak, if unknown.")] = None,
    toy: Annotated[bool, typer.Option("--toy", help="A size that only shows that it runs.")] = False,
    as_json: JsonOption = False,
) -> None:
    """A billion weights on a GPU, or 45M on a CPU: training, screening, the step, and what is stored."""
    from benchmarks.gpu import measure

    print_figures(measure(device, peak_tflops, toy), as_json)


with refusals():
    app(prog_name="python -m benchmarks")
