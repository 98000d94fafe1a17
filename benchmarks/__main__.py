"""`python -m benchmarks NAME --json`. Progress goes to standard error; the last line of output is the result."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import DataOption, JsonOption, RoundsOption, RunOption, print_figures
from template.process import refusals, run_until_stopped
from template.spec import load_spec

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
    as_json: JsonOption = False,
) -> None:
    """A swarm against one miner alone, and against exact DDP on the same tokens."""
    from benchmarks.convergence import compare

    spec = load_spec(run)
    print_figures(compare(spec.changed(rounds=rounds or spec.rounds), data, seed or [1, 2], miners), as_json)


@app.command()
def cheats(
    run: RunOption = "demo",
    data: DataOption = None,
    late: Annotated[bool, typer.Option("--late", help="Start where the spec's run ends.")] = False,
    rounds: Annotated[int | None, typer.Option(min=4, help="Rounds to score; 12 if unset, or 8 for LoRA.")] = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for each; 1 to 4 if unset, or 1 and 2.")] = None,
    as_json: JsonOption = False,
) -> None:
    """What each cheat earns beside honest miners."""
    from benchmarks.cheats import compare

    spec = load_spec(run)
    usual_seeds, usual_rounds = ([1, 2], 8) if spec.model.lora else ([1, 2, 3, 4], 12)
    print_figures(compare(spec, data, seed or usual_seeds, rounds or usual_rounds, late), as_json)


@app.command()
def chaos(
    seed: Annotated[int, typer.Option(min=0)] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds with faults.")] = 32,
    dir: Annotated[Path | None, typer.Option(help="A new folder in which to keep the devnet.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Real processes under kills, freezes, cut links, lying reducers and chain stalls."""
    from benchmarks.chaos import survive

    with tempfile.TemporaryDirectory() as scratch:
        print_figures(run_until_stopped(survive((dir or Path(scratch)).resolve(), seed, rounds)) or {}, as_json)


with refusals():
    app(prog_name="python -m benchmarks")
