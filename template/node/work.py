"""Training for one round, against the commit deadline."""

import asyncio

from template.consensus import COMMIT_MARGIN, Round
from template.errors import Setback
from template.node.follower import Follower
from template.protocol import Receipt
from template.training.job import Job, Strategy, Update


async def train_round(
    follower: Follower, round_: Round, strategy: Strategy, name: str, batch: int, receipt: Receipt | None = None
) -> Update:
    """Run `strategy` on the rows that belong to `name`. Raises Setback if the training phase is over."""
    chain, run, last_block = follower.node.chain, follower.run, round_.commit - COMMIT_MARGIN
    if await chain.block() >= last_block:
        raise Setback("its training phase is over")
    async with chain.deadline(last_block) as passed:
        job = Job(
            learner=run.learner,
            dataset=run.dataset,
            weights=follower.state.weights,
            round=round_.number,
            outer_steps=follower.seal.steps,
            rows_hash=await chain.block_hash(round_.rows_block),
            hotkey=name,
            batch=batch,
            out_of_time=passed.is_set,
            receipt=receipt,
        )
        return await asyncio.to_thread(strategy, job)
