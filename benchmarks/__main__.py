"""`python -m benchmarks NAME --json`. Progress goes to standard error; the last line of output is the result."""

from typing import Annotated

import typer

from template.cli.common import DataOption, JsonOption, RoundsOption, RunOption, print_figures
from template.process import refusals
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


with refusals():
    app(prog_name="python -m benchmarks")
