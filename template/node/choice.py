"""Which seal a node follows next, and when it looks again. Every function here is pure."""

from dataclasses import dataclass
from enum import Enum, auto

from template.consensus import Claim
from template.protocol import Seal

ORPHAN_ROUNDS = 3  # after which a seal that no one can supply is given up


class Stay(Enum):
    """Why a node keeps the head that it has."""

    NO_SEAL = auto()
    UP_TO_DATE = auto()


@dataclass(frozen=True)
class Rival:
    """The best-ranked validator that sealed of late, if by this node's calendar its seal does not count."""

    claim: Claim
    seal: Seal

    def has_moved_on_from(self, held: Seal) -> bool:
        """Whether the calendar is another one now: two validators began the run at once, or its timing changed."""
        return self.seal.start_block != held.start_block and self.seal.round >= held.round


def seal_to_follow(held: Seal, winner: Claim | None, rival: Rival | None) -> Claim | Stay:
    """For a node whose last seal is `held`, once a seal deadline has passed."""
    claim = rival.claim if rival and rival.has_moved_on_from(held) else winner
    if claim is None or claim.commitment.round < held.round:
        return Stay.NO_SEAL
    if claim.commitment.digest == held.digest:
        return Stay.UP_TO_DATE
    return claim


@dataclass(frozen=True)
class Progress:
    """How a node's last try to follow a round ended."""

    round: int | None = None  # None before the first try
    missed: int | None = None  # the round of a winning seal that the node did not reach
    try_again: bool = False

    def should_follow(self, number: int) -> bool:
        """Whether to follow round `number`, which is over, before playing the next."""
        if self.round is None or self.round < number:
            return True
        return self.round == number and self.try_again

    def is_behind(self, held_round: int, playing: int) -> bool:
        """Whether a seal by this node would undo rounds that others hold."""
        if self.missed is None:
            return False
        return self.missed > held_round + 1 and playing <= self.missed + ORPHAN_ROUNDS
