"""What a miner's links do from the commit deadline to the seal."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from template.consensus import Round
from template.node.node import Node, surviving
from template.node.run import Run, validator_peers
from template.protocol import Seal
from template.swarm.prefetch import Prefetch
from template.swarm.shares import parts_of


@asynccontextmanager
async def before_the_seal(node: Node, run: Run, last: Seal, round_: Round) -> AsyncIterator[None]:
    """Until the block ends, validators get this node's update first, and it fetches what it expects to average."""
    with ExitStack() as ending:
        if (precedence := node.server.precedence) is not None:
            ending.callback(node.server.end_precedence)
        if precedence is not None or parts_of(last.reducers, node.swarm.peer_id):
            with surviving("read the round's commitments"):
                neurons = (await node.look(round_.commit)).neurons
                if precedence is not None:
                    precedence.expect(validator_peers(node))  # one may have started since the last look
                prefetch, block_time = Prefetch(node.swarm, run.layout, last, round_.number), node.chain.block_time
                prefetch.start(neurons, (round_.end - round_.commit) * block_time)
                ending.callback(prefetch.stop, (round_.end - round_.seal) * block_time)
        yield
