"""What a miner's links do from the commit deadline to the seal."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from template.consensus import Round
from template.miner.packing import shelve_update
from template.node.node import Node, surviving
from template.node.run import Run, validator_peers
from template.protocol import Seal
from template.swarm.precedence import Precedence
from template.swarm.prefetch import Prefetch
from template.swarm.shares import parts_of


class Links:
    """The owner of a round's precedence and of its fetching ahead. Both end at the seal."""

    def __init__(self, node: Node) -> None:
        self._node = node

    async def serve_update(self, round_: Round, blobs: Sequence[bytes]) -> None:
        """Serve a packed update from now on, to the validators first."""
        node = self._node
        seconds = (round_.reveal - round_.commit) * node.chain.block_time
        node.server.begin_precedence(Precedence(blobs[0], validator_peers(node), seconds))
        node.publish(await asyncio.to_thread(shelve_update, node.blobs, blobs, round_.number))

    @asynccontextmanager
    async def before_the_seal(self, run: Run, last: Seal, round_: Round) -> AsyncIterator[None]:
        """Within the block, the node fetches the parts that the `last` seal gave it to average."""
        node = self._node
        block_time = node.chain.block_time
        precedence = node.server.precedence
        with ExitStack() as ending:
            ending.callback(node.server.end_precedence)
            if precedence is not None or parts_of(last.reducers, node.swarm.peer_id):
                with surviving("read the round's commitments"):
                    neurons = (await node.look(round_.commit)).neurons
                    if precedence is not None:
                        precedence.expect(validator_peers(node))  # one may have started since the last look
                    prefetch = Prefetch(node.swarm, run.layout, last, round_.number)
                    prefetch.start(neurons, (round_.end - round_.commit) * block_time)
                    ending.callback(prefetch.stop, (round_.end - round_.seal) * block_time)
            yield
