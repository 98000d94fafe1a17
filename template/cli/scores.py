"""`waggle scores`, `waggle explain` and `waggle audit`."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from template.cli.common import DataOption, JsonOption, console, settings_of
from template.errors import Setback, WaggleError
from template.process import run_until_stopped
from template.protocol import Charter, Receipt, Verdict
from template.report import explain as explaining
from template.report.journal import ScoreLog, last_charter, last_event, node_folder
from template.report.logs import as_text
from template.report.scores import write_csv, write_json, write_table
from template.report.wording import delay_notice, ended
from template.settings import Compute, Subnet

MOST_FAULTS = 10_000  # that are listed. One altered receipt can spoil every later weight.

Folder = Annotated[Path | None, typer.Argument(help="A devnet's or a neuron's folder.")]
Netuid = Annotated[int | None, typer.Option(help="Ask this live subnet, in place of a folder; NETUID if unset.")]
Network = Annotated[str | None, typer.Option("--subtensor.network", help="For --netuid, as for a neuron.")]
Endpoint = Annotated[str | None, typer.Option("--subtensor.chain_endpoint", help="For --netuid, as for a neuron.")]


def _delay(charter: Charter | None) -> int:
    return charter.spec.scoring.receipt_delay if charter else 0


def _ask(
    netuid: int | None, network: str | None, endpoint: str | None, uid: int | None, n: int | None
) -> tuple[list[Receipt], Charter | None]:
    """With the charter in force. If that has ended the run, there are receipts only of a round that is named."""
    flags = {"--netuid": netuid, "--subtensor.network": network, "--subtensor.chain_endpoint": endpoint}
    try:
        subnet = Subnet.parse([f"{flag}={value}" for flag, value in flags.items() if value is not None])
    except WaggleError as error:
        raise WaggleError(f"Name a devnet's or a neuron's folder, or a live subnet with --netuid. {error}") from error

    from template.operator.subnet_reader import SubnetReader

    async def ask() -> tuple[list[Receipt], Charter | None]:
        async with SubnetReader.open(subnet.endpoint, subnet.netuid) as reader:
            charter = await reader.charter()
            if charter is None or not charter.ends:
                return await reader.receipts(uid, n, _delay(charter)), charter
            with suppress(Setback):  # whose advice is to try again
                return [] if n is None else await reader.receipts(uid, n), charter
            return [], charter

    return run_until_stopped(ask()) or ([], None)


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

    def show(receipts: Iterable[Receipt], first: bool) -> None:
        if as_csv:
            write_csv(receipts, sys.stdout, header=first)
        elif as_json:
            write_json(receipts, sys.stdout)
        else:
            write_table(receipts, console())
        sys.stdout.flush()

    def note_ending(charter: Charter | None) -> None:
        if charter and charter.ends:
            console(stderr=as_json or as_csv).print(ended(charter), soft_wrap=True)

    if folder is None:
        found, charter = _ask(netuid, network, endpoint, uid, round)
        if found or not (charter and charter.ends) or as_json or as_csv:
            show((receipt for receipt in found if verdict in (None, receipt.verdict)), True)
        if found and round is None:
            console(stderr=as_json or as_csv).print(delay_notice(_delay(charter), found[0].round), soft_wrap=True)
        return note_ending(charter)
    log = ScoreLog(folder, uid=uid, round=round, verdict=verdict)
    latest_only = not every and (uid, round, verdict) == (None, None, None)
    show(log.latest_round() if latest_only else log.read_on(), True)
    note_ending(last_charter(node_folder(folder)))
    while follow:
        time.sleep(0.5)
        if (new := next(unread := log.read_on(), None)) is not None:
            show(chain([new], unread), False)
    return None


def _only_uid(folder: Path | None) -> int:
    """That of the miner whose folder it is. A validator's log has everyone's."""
    if folder is None or last_event(node_folder(folder), "join") is not None:
        raise WaggleError("Pass --uid, or name a miner's folder. `waggle scores` lists the UIDs.")
    if (last := next(ScoreLog(folder).newest_first(), None)) is None:
        raise WaggleError(f"{folder} has no receipt yet. Try again after the miner's first round.")
    return last.uid


def explain(
    uid: Annotated[int | None, typer.Option(min=0, max=65535, help="Not needed for a miner's folder.")] = None,
    folder: Folder = None,
    netuid: Netuid = None,
    network: Network = None,
    endpoint: Endpoint = None,
) -> None:
    """Say why a UID earns what it does, and what would raise it."""
    uid = _only_uid(folder) if uid is None else uid
    if folder is None:
        receipts, charter = _ask(netuid, network, endpoint, uid, None)
    else:
        charter = last_charter(node_folder(folder))
        ends = charter is not None and charter.ends
        receipts = [] if ends else explaining.recent_receipts(ScoreLog(folder, uid=uid).newest_first())
    if charter and charter.ends:
        paragraphs = [ended(charter)]
    elif not receipts:
        raise WaggleError(f"There is no receipt for UID {uid}. `waggle scores` lists the UIDs that have one.")
    elif charter and charter.run != receipts[-1].run:
        paragraphs = [f"UID {uid} has no receipt yet in the run {charter.spec.name}. The run of its last has ended."]
    else:
        paragraphs = explaining.explain(receipts, charter.spec if charter else None)
    if folder is None and receipts:
        paragraphs.append(delay_notice(_delay(charter), receipts[-1].round))
    console().print("\n\n".join(map(as_text, paragraphs)))


def _spans(rounds: Sequence[int], among: Sequence[int]) -> str:
    """Such as "3 to 40, 52"."""
    runs = (list(numbers) for chosen, numbers in groupby(among, set(rounds).__contains__) if chosen)
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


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
    found = chain(audit.check_seals(), (fault for number in rounds for fault in audit.check_round(number)))
    faults = list(islice(found, MOST_FAULTS))
    more = sum(1 for _ in found)
    if as_json:
        report = {"rounds": audit.rounds, "measured": audit.measured, "faults": list(map(vars, faults))}
        seldom = {"fresh_starts": list(map(vars, audit.fresh_starts)), "more_faults": more}
        seldom |= {"removed": audit.removed, "unweighed": audit.unweighed}
        print(json.dumps(report | {name: value for name, value in seldom.items() if value}))
    else:
        for line in (*faults, *audit.fresh_starts):
            print(line)
        if audit.removed:
            print(f"Not checked, for want of old tallies or receipts: rounds {_spans(audit.removed, audit.rounds)}")
        if audit.unweighed:
            why = "they build on removed rounds, or on an earlier rule of pay"
            print(f"Weights not checked, as {why}: rounds {_spans(audit.unweighed, audit.rounds)}")
        checked = len(audit.rounds) - len(audit.removed)
        shown = f", of which the first {MOST_FAULTS} are shown" if more else ""
        print(f"{checked} rounds checked, {len(audit.measured)} measured again: {len(faults) + more} faults{shown}.")
    if faults:
        raise typer.Exit(1)
