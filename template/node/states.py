"""States as blobs, which is how they are kept for a restart and handed to a late joiner."""

import asyncio
from collections.abc import Sequence

from template.averaging.parts import Layout
from template.averaging.state import BYTES_PER_VALUE, State
from template.errors import BadMessage
from template.protocol import Peer, Seal, StateIndex
from template.storage.blobs import Blobs, round_shelf
from template.swarm.client import STREAMS, Swarm, together

PART_SECONDS = 60


def store_state(blobs: Blobs, state: State, round_number: int) -> None:
    """The index goes last, so whoever has it has the parts."""
    for part in state.parts():
        blobs.put(part, round_shelf(round_number))
    blobs.put(state.index.encode(), round_shelf(round_number))


async def fetch_state(swarm: Swarm, layout: Layout, seal: Seal, sources: Sequence[Peer]) -> State:
    """The state after `seal`. Parts that are already on disk are not fetched again. Raises Setback or BadMessage."""
    shelf = round_shelf(seal.round)
    await swarm.fetch(seal.state_after, StateIndex.MAX_BYTES, sources, PART_SECONDS, shelf)
    index = StateIndex.decode(swarm.blobs.get(seal.state_after))
    if len(index.parts) != len(layout):
        raise BadMessage(f"the sealed state has {len(index.parts)} parts, and the spec's model has {len(layout)}")
    wanted = zip(index.parts, layout.counts, strict=True)

    async def take_turns() -> None:
        for digest, count in wanted:
            await swarm.fetch(digest, count * BYTES_PER_VALUE, sources, PART_SECONDS, shelf)

    await together(take_turns() for _ in range(STREAMS))
    return await asyncio.to_thread(State.assemble, layout, index, swarm.blobs.get)
