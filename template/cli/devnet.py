"""`waggle devnet`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import DataOption, RoundsOption, RunOption, console
from template.process import run_until_stopped
from template.spec import load_spec


def devnet(
    dir: Annotated[Path | None, typer.Option(help="A new folder for everything; devnet-DATE-TIME if unset.")] = None,
    run: RunOption = "demo",
    data: DataOption = None,
    miners: Annotated[int, typer.Option(min=0, max=64, help="Honest miners.")] = 3,
    validators: Annotated[int, typer.Option(min=1, max=8)] = 1,
    rounds: RoundsOption = None,
    cheat: Annotated[list[str] | None, typer.Option(metavar="NAME", help="One more miner, which cheats.")] = None,
    ranks: Annotated[int, typer.Option(min=1, max=64, help="Run the first miner as this many torchrun ranks.")] = 1,
    block_time: Annotated[float, typer.Option(min=0.1, help="The most seconds that a block takes.")] = 12.0,
) -> None:
    """Run a whole subnet on this machine, one process for each neuron."""
    spec = load_spec(run)

    from template.devnet.subnet import Plan, run_devnet
    from template.devnet.summary import show

    folder = (dir or Path(time.strftime("devnet-%Y%m%d-%H%M%S"))).resolve()
    cheats = [name.lower() for name in cheat or []]
    plan = Plan(folder, spec, data, miners, validators, rounds or spec.rounds, cheats, block_time, ranks)
    summary = run_until_stopped(run_devnet(plan, out := console()))
    if summary is None:
        out.print("Stopped, with every neuron.")
        raise typer.Exit(130)
    show(summary, out)
    if summary.state_hash is None:
        raise typer.Exit(1)
