"""`waggle devnet`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import DataOption, RoundsOption, SetOption, console
from template.process import run_until_stopped
from template.spec import load_spec, with_settings


def devnet(
    dir: Annotated[Path | None, typer.Option(help="A new folder, or a devnet's to resume; else devnet-DATE.")] = None,
    run: Annotated[
        str | None, typer.Option(metavar="SPEC", help="A TOML file or a shipped run; demo if unset.")
    ] = None,
    changes: SetOption = None,
    data: DataOption = None,
    miners: Annotated[int | None, typer.Option(min=0, max=64, help="Honest miners; 3 if unset.")] = None,
    validators: Annotated[int | None, typer.Option(min=1, max=8, help="1 if unset.")] = None,
    rounds: RoundsOption = None,
    cheat: Annotated[list[str] | None, typer.Option(metavar="NAME", help="One more miner, which cheats.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, max=64, help="Run the first miner as torchrun ranks.")] = None,
    block_time: Annotated[
        float | None, typer.Option(min=0.1, help="The most seconds for a block; 12 if unset.")
    ] = None,
    steady: Annotated[bool, typer.Option("--steady", help="Make blocks at --block-time, and never sooner.")] = False,
    commit_reveal: Annotated[
        bool | None, typer.Option(help="Hide weights until the next epoch, as a live chain does; on for a new devnet.")
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, metavar="ROWS", help="An honest miner's rows in a step. One for each.")
    ] = None,
    strategy: Annotated[
        str | None, typer.Option(metavar="FILE:NAME", help="One more miner, which trains with your function.")
    ] = None,
) -> None:
    """Run a whole subnet on this machine, one process for each neuron."""
    spec = with_settings(load_spec(run or "demo"), changes or []) if run or changes else None
    print("Preparing the data and the model. A pretrained one is downloaded first.", flush=True)

    from template.devnet.guest import absolute, load_strategy
    from template.devnet.plan import Plan
    from template.devnet.subnet import run_devnet
    from template.devnet.summary import show

    folder = (dir or Path(time.strftime("devnet-%Y%m%d-%H%M%S"))).resolve()
    cheats = tuple(map(str.lower, cheat)) if cheat else None
    cast = {"miners": miners, "validators": validators, "cheats": cheats, "batches": tuple(batch) if batch else None}
    chain = {"block_time": block_time, "commit_reveal": commit_reveal}
    if strategy is not None:
        load_strategy(strategy := absolute(strategy))
    plan = Plan.settle(folder, spec=spec, data=data and data.resolve(), ranks=ranks, strategy=strategy, **chain, **cast)
    summary = run_until_stopped(run_devnet(folder, plan, rounds or plan.spec.rounds, out := console(), steady))
    if summary is None:
        out.print("Stopped, with every neuron.")
        raise typer.Exit(130)
    show(summary, out)
    if summary.state_hash is None:
        raise typer.Exit(1)
