"""What a node does between the deadlines of a long round. In a short one, the next deadline comes soon enough."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from template import consensus
from template.node.follower import Follower
from template.node.obstacles import Cause

UPKEEP_BLOCKS = 25

Chore = Callable[[], Awaitable[None]]


@asynccontextmanager
async def keeping_up(follower: Follower, chore: Chore) -> AsyncIterator[None]:
    """Within the block, the node learns of new hotkeys and addresses, renews its peers' allowances, and does `chore`.

    Without it, a miner that registers in a long round would be sent no state until that round's commit deadline.
    """
    task = asyncio.create_task(_keep_up(follower, chore))
    try:
        yield
    finally:
        if task.cancel():
            await asyncio.wait([task])
        else:
            task.result()


async def _keep_up(follower: Follower, chore: Chore) -> None:
    node = follower.node
    while True:
        due = node.chain.last_seen + UPKEEP_BLOCKS
        async with node.chain.deadline(due) as passed:
            await passed.wait()
        if node.chain.last_seen < due:  # the chain is gone for good, which the round reports
            return
        if consensus.is_long(follower.head.run.spec.timing):
            node.server.renew_allowances()
            with node.obstacles.meeting(Cause.CHAIN, "reach the chain"):
                await node.look()
                await chore()
