"""Outlasting a lost chain or peer. A short round is given up for it, but a long one holds too much work for that."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from template.chain.refusals import Refused
from template.consensus import Round
from template.errors import Setback
from template.node.node import Node
from template.node.obstacles import Cause

T = TypeVar("T")


async def persist(
    node: Node, round_: Round, until: int, attempt: Callable[[], Awaitable[T]], cause: Cause = Cause.CHAIN
) -> T:
    """In a long round, try again for as long as the block `until` has not been seen. Raises Setback."""
    while round_.is_long:
        try:
            result = await attempt()
        except Setback as error:
            if isinstance(error, Refused) or node.chain.last_seen >= until:
                raise
            node.obstacles.note(cause, f"Round {round_.number} is held up: {error}. It is tried again")
            await asyncio.sleep(node.chain.block_time)
        else:
            node.obstacles.clear(cause)
            return result
    return await attempt()


async def wait_within(node: Node, round_: Round, block: int) -> None:
    """Idle until a block of that round is final. Raises Setback."""
    await persist(node, round_, block, partial(node.chain.wait_for, block))
