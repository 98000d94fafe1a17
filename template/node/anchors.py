"""States as blobs: served from memory in every round, and stored whole only now and then, as anchors."""

from collections.abc import Callable

from template.averaging.parts import across
from template.averaging.state import BYTES_PER_VALUE, State
from template.protocol import Seal
from template.spec import Spec
from template.storage.blobs import Blobs, Loan

REPLAY_ROUNDS = 15  # a state is as many bytes as this many 4-bit averages
# The states that a node serves from memory.
HELD = "held"
PROPOSED = "proposed"


def store_state(blobs: Blobs, state: State, shelf: str) -> list[str]:
    """Returns the digests of its blobs."""

    def store(part: tuple[Callable[[], bytes], str]) -> str:
        read, digest = part
        return digest if blobs.is_on(digest, shelf) else blobs.put(read(), shelf, digest)

    parts = across(store, zip(state.part_readers(), state.index.parts, strict=True))
    return [*parts, blobs.put(state.index.encode(), shelf)]


def lend_state(blobs: Blobs, state: State | None, purpose: str) -> None:
    """Serve a state from memory, in place of the last one for `purpose`."""
    loans = {}
    if state is not None:
        index = state.index.encode()
        loans[state.hash] = Loan(len(index), lambda: index)
        for digest, count, read in zip(state.index.parts, state.layout.counts, state.part_readers(), strict=True):
            loans[digest] = Loan(count * BYTES_PER_VALUE, read)
    blobs.lend(purpose, loans)


def step_rounds(spec: Spec, audited_rounds: int = 0) -> int:
    """The rounds for which averaged parts and anchors are kept. Each audited round needs the anchor before it."""
    return max(REPLAY_ROUNDS + 1, 2 * spec.save_every, audited_rounds + spec.save_every)


def is_anchor(seal: Seal, parent: Seal, spec: Spec) -> bool:
    """Whether the seal's state is stored whole, and validators upload it. Later states are replayed from it."""
    return seal.charter != parent.charter or seal.round // spec.save_every != parent.round // spec.save_every
