"""Running a strategy until the commit deadline: a miner's update, or a validator's reference."""

import asyncio
import time
from dataclasses import dataclass

from template.chain.client import Chain
from template.consensus import Round
from template.errors import Setback
from template.node.head import Head
from template.protocol import Receipt
from template.training.job import Job, Strategy, Update


@dataclass(frozen=True)
class Trained:
    """What came of one training phase."""

    job: Job
    update: Update
    seconds: float
    ran_out_of_time: bool


async def train_until_deadline(
    chain: Chain,
    head: Head,
    round_: Round,
    strategy: Strategy,
    *,
    name: str,
    batch: int,
    receipt: Receipt | None = None,
    head_start: Update | None = None,
    stop: int | None = None,
) -> Trained:
    """Run the strategy in a thread, on the rows that belong to `name`. Raises Setback if the phase is over.

    It has until the block `stop`, or else until the round's.
    """
    stop = stop or round_.stop
    if await chain.block() >= stop:
        raise Setback("its training phase is over")
    async with chain.deadline(stop) as passed:
        job = Job(
            learner=head.run.learner,
            dataset=head.run.dataset,
            weights=head.state.weights,
            round=round_.number,
            outer_steps=head.seal.steps,
            rows_hash=await chain.block_hash(round_.rows_block),
            hotkey=name,
            batch=batch,
            out_of_time=passed.is_set,
            receipt=receipt,
            head_start=head_start,
        )
        began = time.monotonic()
        update = await asyncio.to_thread(strategy, job)
        return Trained(job, update, time.monotonic() - began, passed.is_set())
