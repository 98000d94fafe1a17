"""Append-only logs of one JSON object a line: a neuron's events, and receipts."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from template.errors import BadMessage, WaggleError
from template.protocol import Receipt

EVENTS_FILE = "events.jsonl"
SCORES_FILE = "scores.jsonl"
NODES_FILE = "nodes.json"


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """A last line that a crash cut short is replaced, so that it cannot spoil the next."""
    with path.open("a+b") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - (1 << 20)))
        file.truncate(file.seek(-len(file.read().rpartition(b"\n")[2]), os.SEEK_END))
        file.write(b"".join(line + b"\n" for line in lines))


def _whole_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Numbered lines, less blank ones and one that is still being written."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and line.endswith(b"\n"):
                    yield number, line


def write_event(folder: Path, event: str, **fields: Any) -> None:
    append_lines(folder / EVENTS_FILE, [json.dumps({"version": 1, "event": event, **fields}).encode()])


def read_events(folder: Path, event: str) -> list[dict[str, Any]]:
    events = (json.loads(line) for _, line in _whole_lines(folder / EVENTS_FILE))
    return [fields for fields in events if fields["event"] == event]


def node_folder(folder: Path) -> Path:
    """`folder` itself or, for a devnet's, that of its first validator."""
    if not (folder / NODES_FILE).exists():
        return folder
    nodes = json.loads((folder / NODES_FILE).read_bytes())
    return folder / str(next((node["name"] for node in nodes if node["role"] == "validator"), ""))


def read_receipts(folder: Path) -> Iterator[Receipt]:
    folder = node_folder(folder)
    if not (folder / SCORES_FILE).exists():
        raise WaggleError(f"{folder} has no {SCORES_FILE}. Name a devnet's or a neuron's folder, once a round is over.")
    for number, line in _whole_lines(folder / SCORES_FILE):
        try:
            yield Receipt.decode(line)
        except BadMessage as error:
            raise WaggleError(f"{folder / SCORES_FILE}, line {number}: {error}. Restore or remove it.") from error
