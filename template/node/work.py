"""Training against the commit deadline and, for a machine that needs the time, on through the rest of the round."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from template.consensus import Round
from template.errors import Setback
from template.node.follower import Follower
from template.node.pacing import Pacer
from template.node.run import Run
from template.protocol import Receipt, Seal
from template.training.job import Job, Strategy, Update
from template.training.learner import Halted
from template.training.tuning import made_up_rows, rehearse

TIMED_PASSES = 4  # of each rank, at most, in the step by which a miner first times itself


@dataclass
class HeadStart:
    round: Round  # that it is for
    run: Run
    seal: Seal  # the last before it began
    steps: int  # that are left to take
    update: Update | None = None

    def holds(self, follower: Follower) -> bool:
        """Not after a rollback, a catch-up or a new charter."""
        return follower.run is self.run and self.seal.digest in (follower.seal.digest, follower.seal.parent)


class Trainer:
    """A step on the shared state is worth more than one taken ahead of it. So only those steps are taken ahead for
    which the last training phase had no room.
    """

    def __init__(self, follower: Follower, strategy: Strategy) -> None:
        self._follower, self._strategy, self._chain = follower, strategy, follower.node.chain
        self._ahead: tuple[HeadStart, asyncio.Task[None]] | None = None
        self._spare = 0  # steps to take ahead
        self._job: Job | None = None  # the last
        self._pace: tuple[Run, Pacer] | None = None
        self._pacing = False  # whether the last batch was left to the pacer
        follower.free_learner = self._stop_ahead

    async def pacer(self) -> Pacer:
        """That of the run in force. The first time, it times a step."""
        run = self._follower.run
        if self._pace is None or self._pace[0] is not run:
            learner, data = run.learner, run.dataset.index
            count = min(run.spec.inner.batch, TIMED_PASSES * learner.micro_batch * learner.ranks)
            seconds = await asyncio.to_thread(rehearse, learner, made_up_rows(data, count, data.max_length))
            await asyncio.to_thread(learner.rest)
            self._pace = run, Pacer(run.spec.inner, count, seconds)
        return self._pace[1]

    async def _paced_batch(self, round_: Round, head: HeadStart | None) -> int:
        """Steps that were taken ahead go on as they began."""
        run, pacer = self._follower.run, await self.pacer()
        if head and head.update:
            return run.spec.inner.batch
        seconds = (round_.stop - await self._chain.block()) * self._chain.block_time
        return pacer.batch(seconds, run.learner.micro_batch * run.learner.ranks)

    async def train(self, round_: Round, name: str, batch: int | None, receipt: Receipt | None = None) -> Update:
        """Run the strategy on the rows that belong to `name`. Raises Setback if the training phase is over.

        With no `batch`, it takes the largest that there is time for.
        """
        follower, head = self._follower, await self._stop_ahead()
        head = head if head and head.round == round_ and head.holds(follower) else None
        start = head.update if head else None
        self._pacing = batch is None
        batch = batch or await self._paced_batch(round_, head)
        if await self._chain.block() >= round_.stop:
            raise Setback("its training phase is over")
        async with self._chain.deadline(round_.stop) as passed:
            self._job = Job(
                learner=follower.run.learner,
                dataset=follower.run.dataset,
                weights=follower.state.weights,
                round=round_.number,
                outer_steps=follower.seal.steps,
                rows_hash=await self._chain.block_hash(round_.rows_block),
                hotkey=name,
                batch=batch,
                out_of_time=passed.is_set,
                receipt=receipt,
                head_start=start,
            )
            began = time.monotonic()
            update = await asyncio.to_thread(self._strategy, self._job)
            if self._pacing:
                (await self.pacer()).observe(update.rows - (start.rows if start else 0), time.monotonic() - began)
            missed = follower.run.spec.inner.steps - update.rows // batch if passed.is_set() else -1
        self._spare = (start.rows // batch if start else 0) + missed
        if self._pacing and batch > follower.run.spec.inner.batch:  # the next batch will be smaller instead
            self._spare = 0
        return update

    def go_on(self, update: Update) -> None:
        """Start on the next round's rows, from the weights that `update` has reached."""
        follower, job = self._follower, self._job
        if job is not None and self._spare > 0:
            head = HeadStart(follower.calendar.round(job.round + 1), follower.run, follower.seal, self._spare)
            self._ahead = head, asyncio.create_task(self._train_ahead(head, job, update.delta))

    async def _train_ahead(self, head: HeadStart, last: Job, delta: Tensor) -> None:
        follower = self._follower

        def pause_after_step(seal: Seal) -> Callable[[], bool]:
            def pause() -> bool:
                head.steps -= 1
                return head.steps <= 0 or follower.seal is not seal

            return pause

        with suppress(Setback, Halted):
            reached = await asyncio.to_thread(last.weights.sub, delta)
            if await self._chain.block() < head.round.rows_block:
                await self._chain.wait_for(head.round.rows_block)
            rows_hash = await self._chain.block_hash(head.round.rows_block)
            while head.steps > 0 and head.holds(follower):
                stepped, seal = follower.seal is not head.seal, follower.seal
                job = replace(
                    last,
                    weights=follower.state.weights if stepped else reached,
                    round=head.round.number,
                    outer_steps=seal.steps + (not stepped),
                    rows_hash=rows_hash,
                    out_of_time=pause_after_step(seal),
                    head_start=head.update,
                )
                head.update = await asyncio.to_thread(self._strategy, job)
                if follower.seal is seal:  # the strategy is done, and did not pause for a new state
                    break

    async def _stop_ahead(self) -> HeadStart | None:
        if self._ahead is None:
            return None
        (head, task), self._ahead = self._ahead, None
        head.steps = 0
        await task
        return head
