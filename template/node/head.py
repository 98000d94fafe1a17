"""Where a run stands, as one value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from template.averaging.state import State
from template.consensus import Calendar
from template.protocol import Peer, Seal

if TYPE_CHECKING:  # it brings in the SDK and hivemind, which the GPU benchmark does without
    from template.node.run import Run


@dataclass(frozen=True)
class Head:
    """The last seal that a node has followed, with the run that it names and the state that it leads to.

    They always belong together. Only `Follower` replaces a node's head, and it replaces it whole.
    """

    run: Run
    seal: Seal
    state: State
    sealer: Peer

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.run.spec.timing, self.seal.start_block)

    @property
    def ends_at(self) -> int:
        """The block at which its seal's round ends."""
        return self.calendar.round(self.seal.round).end
