"""Watching a devnet while it runs."""

import asyncio
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress

from template.chain.local.server import LocalChain
from template.devnet.processes import OUTPUT_FILE, Member
from template.errors import Setback
from template.report.journal import read_events
from template.report.logs import as_text


def _last_words(member: Member) -> str:
    lines = (member.dir / OUTPUT_FILE).read_text(errors="replace").splitlines()
    return f"{as_text(lines[-1]) if lines else 'no output'} (see {member.dir / OUTPUT_FILE})"


async def watch(
    members: Sequence[Member],
    processes: Sequence[asyncio.subprocess.Process],
    local: LocalChain,
    rounds: int,
    console: Console,
) -> None:
    """Print a line for each round until every neuron has ended. Raises Setback if every validator dies."""
    validators = [member for member in members if member.role == "validator"]
    dead: list[Member] = []
    shown = 0
    console.print(f"Starting {len(members)} neurons on {local.endpoint}")
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Rounds", total=rounds)
        while True:
            ended = all(process.returncode is not None for process in processes)
            events = {event["round"]: event for member in validators for event in read_events(member.dir, "round")}
            for number in sorted(number for number in events if number > shown):
                event, shown = events[number], number
                loss = "unknown" if event["loss"] is None else f"{event['loss']:.4f}"
                console.print(
                    f"Round {number}: loss {loss}, state {event['state_hash'][:12]}, roster {event['roster']}"
                )
                bar.update(task, completed=number)
            for member, process in zip(members, processes, strict=True):
                if process.returncode and member not in dead:
                    dead.append(member)
                    local.quorum -= 1
                    console.print(f"{member.name} (UID {member.uid}) died: {_last_words(member)}")
            if all(member in dead for member in validators):
                raise Setback(f"No validator is left. The last words of the first: {_last_words(validators[0])}")
            if ended:
                return
            await asyncio.sleep(0.25)
