"""Which seal a node followed last. With it, a run can go on from this node's disk when the chain leads nowhere."""

from contextlib import suppress
from pathlib import Path

from template.errors import BadMessage
from template.files import write_atomically
from template.protocol import Charter, Count, Hotkey, Message, Seal
from template.spec import Digest, Spec

HEAD_FILE = "head.json"


class Mark(Message):
    """A head, as head.json keeps it."""

    seal: Digest
    run: Digest
    round: Count
    steps: Count
    charter: Digest
    owner: Hotkey  # who signed that charter

    def is_left_behind_by(self, seal: Seal, spec: Spec) -> bool:
        """Whether the seal is of another run, or has undone more steps than lie between two checkpoints."""
        return seal.run != self.run or seal.steps + spec.save_every < self.steps


class Bookmark:
    """A file that is missing or damaged is as none, since the chain is asked first."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / HEAD_FILE
        self.mark: Mark | None = None
        with suppress(FileNotFoundError, BadMessage):
            self.mark = Mark.decode(self._path.read_bytes())

    def move_to(self, seal: Seal, charter: Charter) -> None:
        place = seal.model_dump(include={"run", "round", "steps", "charter"})
        self.mark = Mark(seal=seal.digest, owner=charter.signer, **place)

    def save(self) -> None:
        if self.mark is not None:
            write_atomically(self._path, self.mark.encode())
