"""Watching a devnet while it runs."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from rich.console import Console
from rich.progress import Progress

from neurons import miner
from template.devnet.chain.ledger import RAO, Ledger
from template.devnet.chain.server import LocalChain
from template.devnet.plan import NETUID
from template.devnet.processes import OUTPUT_FILE, DevnetMember, Supervisor, is_up
from template.errors import Setback
from template.report.journal import latest_events
from template.report.logs import as_text

QUIET_SECONDS = 20  # after which it says what the neurons are doing
RETURN_SECONDS = 120  # for a validator to be started again, when none is up


def _last_words(member: DevnetMember) -> str:
    with (member.dir / OUTPUT_FILE).open(errors="replace") as output:
        return as_text("".join(deque(output, maxlen=1)).strip())


def _cause_of_exit(member: DevnetMember, code: int | None) -> str:
    if code is not None and code < 0:  # its log says nothing of the cause
        return f"signal {-code} ended it"
    return f"{_last_words(member) or 'no output'} (see {member.dir / OUTPUT_FILE})"


def invitation(endpoint: str) -> str:
    chain = f"--netuid {NETUID} --subtensor.chain_endpoint {endpoint} --wallet.name NAME --wallet.hotkey HOTKEY"
    listen = "--axon.ip 127.0.0.1 --axon.external_ip 127.0.0.1 --axon.port 8091 --metrics.port 0"
    return (
        f"To watch it (or with `waggle status`):\n"
        f"  waggle dashboard --netuid {NETUID} --subtensor.chain_endpoint {endpoint}\n"
        "To attach a neuron of your own (validator.py works alike, with its own hotkey and port):\n"
        f"  waggle register {chain}\n"
        f"  pm2 start {miner.__file__} --interpreter {sys.executable} -- {chain} {listen}"
    )


def _round_lines(validators: Sequence[DevnetMember], after: int) -> Iterator[tuple[int, str]]:
    events: dict[int, dict[str, Any]] = {}
    for member in reversed(validators):
        news = takewhile(lambda event: event["round"] > after, latest_events(member.dir, "round"))
        events |= {event["round"]: event for event in news}
    for number, event in sorted(events.items()):
        loss = "unknown" if event["loss"] is None else f"{event['loss']:.4f}"
        yield number, f"Round {number}: loss {loss}, state {event['state_hash'][:12]}, roster {event['roster']}"


def _epoch_line(ledger: Ledger) -> str:
    pays = ((uid, ledger.pay.get(slot.hotkey)) for uid, slot in enumerate(ledger.slots))
    paid = [f"UID {uid} {pay.incentive:.3f} ({pay.emission / RAO:.1f})" for uid, pay in pays if pay and pay.incentive]
    said = f"incentive (and emission) {', '.join(paid)}" if paid else "no weights count yet, so no miner is paid"
    return f"Epoch {ledger.epoch}: {said}"


async def watch(
    members: Sequence[DevnetMember], supervisor: Supervisor, local: LocalChain, rounds: range, console: Console
) -> None:
    """Print a line for each round and epoch until every neuron has ended, those started again by hand too.

    Raises Setback if every validator has failed, or was stopped and has not come back.
    """
    validators = [m for m in members if m.role == "validator"]
    shown = rounds[0] - 1
    epoch = local.ledger.epoch
    validated_at = spoke_at = time.monotonic()
    dead: list[DevnetMember] = []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Rounds", total=len(rounds))
        while True:
            codes = {name: process.returncode for name, process in supervisor.processes.items()}
            up = [member for member in members if codes[member.name] is None or is_up(member)]
            for shown, line in _round_lines(validators, shown):  # noqa: B020
                console.print(line)
                bar.update(task, completed=shown + 1 - rounds[0])
                spoke_at = time.monotonic()
            if up and time.monotonic() > spoke_at + QUIET_SECONDS:
                doing = _last_words(up[0]) or "starting"
                console.print(f"Block {local.ledger.head}, {up[0].name}: {doing}", no_wrap=True, overflow="ellipsis")
                spoke_at = time.monotonic()
            if epoch < local.ledger.epoch:
                epoch = local.ledger.epoch
                console.print(_epoch_line(local.ledger))
            for member in members:
                if (code := codes[member.name]) and member not in dead:
                    dead.append(member)
                    local.expect_clients(local.quorum - 1)
                    console.print(f"{member.name} (UID {member.uid}) died: {_cause_of_exit(member, code)}")
            local.allow_hurrying(shown >= rounds[-1] or any(member in up for member in validators))
            if local.hurries:
                validated_at = time.monotonic()
            elif all((codes[m.name] or 0) > 0 for m in validators) or time.monotonic() > validated_at + RETURN_SECONDS:
                first = validators[0]
                raise Setback(f"No validator is left. {first.name}: {_cause_of_exit(first, codes[first.name])}")
            if not up and local.hurries:
                return
            await asyncio.sleep(0.25)
