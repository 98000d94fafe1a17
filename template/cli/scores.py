"""`waggle scores`, `waggle explain` and `waggle audit`."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from template.cli.common import DataOption, JsonOption, console, settings_of
from template.errors import WaggleError
from template.process import run_until_stopped
from template.protocol import Receipt, Verdict
from template.report import explain as explaining
from template.report.journal import ScoreLog, node_folder, read_receipts
from template.report.logs import as_text
from template.report.scores import receipts_table, write_csv
from template.settings import Compute, Subnet

Folder = Annotated[Path | None, typer.Argument(help="A devnet's or a neuron's folder.")]
Netuid = Annotated[int | None, typer.Option(help="Ask this live subnet, in place of a folder.")]
Network = Annotated[str | None, typer.Option("--subtensor.network", help="For --netuid, as for a neuron.")]
Endpoint = Annotated[str | None, typer.Option("--subtensor.chain_endpoint", help="For --netuid, as for a neuron.")]


def _ask(
    netuid: int | None, network: str | None, endpoint: str | None, uid: int | None, n: int | None
) -> list[Receipt]:
    if netuid is None:
        raise WaggleError("Name a devnet's or a neuron's folder, or a live subnet with --netuid.")
    flags = {"--netuid": netuid, "--subtensor.network": network, "--subtensor.chain_endpoint": endpoint}
    chain = Subnet.parse([f"{flag}={value}" for flag, value in flags.items() if value is not None]).endpoint

    from template.operator.enquiry import Visit

    async def ask() -> list[Receipt]:
        async with Visit.open(chain, netuid) as visit:
            return await visit.receipts(uid, n)

    return run_until_stopped(ask()) or []


def scores(
    folder: Folder = None,
    uid: Annotated[int | None, typer.Option(min=0, max=65535, help="Every round of this UID.")] = None,
    round: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="This round.")] = None,
    verdict: Annotated[
        Verdict | None, typer.Option(case_sensitive=False, help="Every round with this verdict.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every round.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Go on printing as the log grows.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list; with --follow, one a line.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    netuid: Netuid = None,
    network: Network = None,
    endpoint: Endpoint = None,
) -> None:
    """Show receipts: the latest round's, unless a filter or --all says otherwise."""
    if (folder and netuid is not None) or (follow and not folder) or (as_json and as_csv):
        raise WaggleError("Give a folder or --netuid, and at most one of --json and --csv. --follow needs a folder.")

    def show(receipts: Sequence[Receipt], first: bool) -> None:
        chosen = [
            r for r in receipts if uid in (None, r.uid) and round in (None, r.round) and verdict in (None, r.verdict)
        ]
        if as_csv:
            write_csv(chosen, sys.stdout, header=first)
        elif as_json and (chosen or first):
            print(json.dumps([receipt.model_dump(mode="json") for receipt in chosen]))
        elif chosen or first:
            console().print(receipts_table(chosen) if chosen else "No receipt matches.")
        sys.stdout.flush()

    if folder is None:
        return show(_ask(netuid, network, endpoint, uid, round), True)
    receipts = list((log := ScoreLog(folder)).read_on())
    latest_only = not every and (uid, round, verdict) == (None, None, None)
    show([r for r in receipts if not latest_only or r.round == receipts[-1].round], True)
    while follow:
        time.sleep(0.5)
        show(list(log.read_on()), False)
    return None


def explain(
    uid: Annotated[int, typer.Option(min=0, max=65535)],
    folder: Folder = None,
    netuid: Netuid = None,
    network: Network = None,
    endpoint: Endpoint = None,
) -> None:
    """Say why a UID earns what it does, and what would raise it."""
    found = _ask(netuid, network, endpoint, uid, None) if folder is None else read_receipts(folder)
    if not (receipts := [receipt for receipt in found if receipt.uid == uid]):
        raise WaggleError(f"There is no receipt for UID {uid}. `waggle scores` lists the UIDs that have one.")
    console().print("\n\n".join(map(as_text, explaining.explain(receipts))))


def audit(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A devnet's or a validator's folder.")],
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a validator's signatures and seals, repeat its measurements and recompute its weights."""
    compute = settings_of(context, Compute)
    err = console(stderr=True)

    from template.operator.audit import Audit

    audit = Audit(node_folder(folder), data, compute)
    rounds = track(audit.rounds, "Rounds", console=err, transient=True, disable=not err.is_terminal)
    faults = [*audit.check_seals(), *(fault for number in rounds for fault in audit.check_round(number))]
    if as_json:
        print(json.dumps({"rounds": audit.rounds, "measured": audit.measured, "faults": list(map(vars, faults))}))
    else:
        print(*faults, sep="\n", end="\n" * bool(faults))
        print(f"{len(audit.rounds)} rounds checked, {len(audit.measured)} measured again: {len(faults)} faults.")
    if faults:
        raise typer.Exit(1)
