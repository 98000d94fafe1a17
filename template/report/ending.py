"""Whether the run that a folder last followed has ended."""

from contextlib import suppress
from pathlib import Path

from template.errors import BadMessage
from template.protocol import Charter, Seal
from template.report.journal import last_event
from template.storage.blobs import PUBLIC


def last_charter(folder: Path) -> Charter | None:
    """The one in force after the last round that a neuron finished. None if its folder does not show it."""
    public = folder / "blobs" / PUBLIC
    event = last_event(folder, "round") or {}
    with suppress(FileNotFoundError, BadMessage):
        seal = Seal.decode((public / str(event.get("seal"))).read_bytes())
        return Charter.decode((public / seal.charter).read_bytes())
    return None


def ended(charter: Charter) -> str:
    return f"The owner has ended the run {charter.spec.name}. No miner has a share until the owner starts another."
