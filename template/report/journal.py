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


def _whole_lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    """The lines from `offset` on, less one that is still being written."""
    if path.exists():
        with path.open("rb") as file:
            file.seek(offset)
            yield from (line for line in file if line.endswith(b"\n"))


def last_lines(path: Path) -> set[bytes]:
    """Enough of them to cover any one round."""
    return (
        {line.rstrip() for line in _whole_lines(path, max(0, path.stat().st_size - (8 << 20)))}
        if path.exists()
        else set()
    )


def write_event(folder: Path, event: str, **fields: Any) -> None:
    append_lines(folder / EVENTS_FILE, [json.dumps({"version": 1, "event": event, **fields}).encode()])


def read_events(folder: Path, event: str) -> list[dict[str, Any]]:
    events = (json.loads(line) for line in _whole_lines(folder / EVENTS_FILE) if line.strip())
    return [fields for fields in events if fields["event"] == event]


def node_folder(folder: Path) -> Path:
    """`folder` itself or, for a devnet's, that of its first validator."""
    if not (folder / NODES_FILE).exists():
        return folder
    nodes = json.loads((folder / NODES_FILE).read_bytes())
    return folder / str(next((node["name"] for node in nodes if node["role"] == "validator"), ""))


class ScoreLog:
    """The receipts in a neuron's folder, or those of a devnet's first validator."""

    def __init__(self, folder: Path) -> None:
        self._path = node_folder(folder) / SCORES_FILE
        self._offset = self._number = 0
        if not self._path.exists():
            raise WaggleError(f"{folder} has no {SCORES_FILE}. Name a devnet's or a neuron's folder, after a round.")

    def read_on(self) -> Iterator[Receipt]:
        """Those that have not been read yet."""
        for line in _whole_lines(self._path, self._offset):
            self._offset = self._offset + len(line)
            self._number = self._number + 1
            try:
                if line.strip():
                    yield Receipt.decode(line)
            except BadMessage as error:
                raise WaggleError(f"{self._path}, line {self._number}: {error}. Restore or remove it.") from error


def read_receipts(folder: Path) -> Iterator[Receipt]:
    return ScoreLog(folder).read_on()
