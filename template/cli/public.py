"""`waggle status`, `waggle dashboard` and `waggle watch`, which need no wallet."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import TypeAdapter

from template.cli.common import JsonOption, console, plain_table, settings_of
from template.cli.models import Dtype, Limit, Public, Push, TaskNames
from template.process import run_until_stopped
from template.report.logs import TextFormatter, as_text
from template.settings import Fetching, Onlooking

if TYPE_CHECKING:
    from template.public.database import Scores
    from template.public.status import SubnetStatus

FIRST_LOOK_SECONDS = 15  # that the address waits for
EPILOG = "It takes --netuid and the --subtensor flags of a neuron, from .env too."
Folder = Annotated[Path | None, typer.Option(help="For what it remembers; ~/.waggle/NETUID/public if unset.")]
Refresh = Annotated[float, typer.Option(min=1, metavar="SECONDS", help="Between two looks at the subnet.")]


def _print(status: "SubnetStatus") -> None:
    from template.public.wording import MINER_COLUMNS, VALIDATOR_COLUMNS, facts, miner_cells, validator_cells

    out = console()
    for name, value in facts(status).items():
        print(f"{name + ':':<17}{as_text(value)}")
    for note in status.notes:
        out.print(f"\n{as_text(note)}")
    if status.validators:
        out.print("\nValidators")
        out.print(plain_table(VALIDATOR_COLUMNS, map(validator_cells, status.validators)))
    if status.miners:
        out.print("\nMiners" + ("" if status.receipts_round is None else f", in round {status.receipts_round}"))
        rows = ([text for text, _ in miner_cells(miner, status.block_time)] for miner in status.miners)
        out.print(plain_table(MINER_COLUMNS, rows))


def status(context: typer.Context, as_json: JsonOption = False) -> None:
    """Show the subnet's run, its validators, and what each miner is paid."""
    settings = settings_of(context, Onlooking)

    from template.operator.subnet_reader import SubnetReader
    from template.public.status import SubnetStatus, read_snapshot, status_of

    async def find() -> SubnetStatus:
        async with SubnetReader.open(settings.endpoint, settings.netuid) as reader:
            return status_of(settings.netuid, reader.metagraph, reader.hyperparameters, await read_snapshot(reader))

    if (found := run_until_stopped(find())) is None:
        raise typer.Exit(130)
    if as_json:
        print(TypeAdapter(SubnetStatus).dump_json(found, ensure_ascii=True).decode())
    else:
        _print(found)


def _log_warnings() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name.startswith("template.public"))
    handler.setFormatter(TextFormatter("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)


def dashboard(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 makes it public.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 for any that is free.")] = 8080,
    refresh: Refresh = 20,
    dir: Folder = None,
) -> None:
    """Serve the subnet's status as a live page, with its history."""
    settings = settings_of(context, Onlooking)

    from template.public.dashboard import Dashboard
    from template.public.database import default_folder
    from template.public.lookout import Lookout

    async def serve() -> None:
        lookout = Lookout(dir or default_folder(settings.netuid), settings.netuid, refresh)
        board = Dashboard(lookout)
        async with board.serving(host, port) as address:
            following = asyncio.create_task(board.follow(settings.endpoint))
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_LOOK_SECONDS):
                    await board.has_looked.wait()
            print(f"The dashboard is at {address}", flush=True)
            await following

    _log_warnings()
    run_until_stopped(serve())


def watch(
    context: typer.Context,
    every: Annotated[int, typer.Option(min=1, metavar="ROUNDS", help="Score one state in so many rounds.")] = 10,
    tasks: TaskNames = None,
    limit: Limit = None,
    push: Push = None,
    public: Public = False,
    dtype: Dtype = "fp32",
    count: Annotated[int | None, typer.Option(min=1, help="Exit after so many states.")] = None,
    refresh: Refresh = 60,
    dir: Folder = None,
    data: Annotated[str | None, typer.Option(help="Prepared shards, whose held-out rows give the loss.")] = None,
) -> None:
    """Follow the subnet, score every Nth state, and push it to the Hub if asked. The dashboard shows the scores."""
    settings = settings_of(context, Fetching)

    from template.data.dataset import Dataset
    from template.public.database import default_folder
    from template.public.watch import Watcher
    from template.workbench import export
    from template.workbench.evaluate import Tasks

    def tell(scores: "Scores", pushed: bool) -> None:
        figures = [f"{task} {name} {value:.4f}" for task, own in scores.tasks.items() for name, value in own.items()]
        line = ", ".join(
            [f"Round {scores.round}: loss {scores.loss_in_words}", *figures, *[f"pushed to {push}"] * pushed]
        )
        print(as_text(line), flush=True)

    chosen = None if tasks is None else Tasks.parse(tasks, limit)
    if push is not None:
        export.open_repository(push, public=public)  # so that a wrong token shows now
    _log_warnings()
    dataset = None if data is None else Dataset.open(data)
    watcher = Watcher(settings, dir or default_folder(settings.netuid), every, chosen, push, public, dtype, dataset)
    if run_until_stopped(watcher.run(refresh, tell, count)) is False and push is not None:
        raise typer.Exit(1)
