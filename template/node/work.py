"""Training against the commit deadline and, for a machine that needs the time, on through the rest of the round."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from template.consensus import Round
from template.errors import Setback
from template.node.follower import Follower
from template.node.run import Run
from template.protocol import Receipt, Seal
from template.training.job import Job, Strategy, Update
from template.training.learner import Halted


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
        follower.free_learner = self._stop_ahead

    async def train(self, round_: Round, name: str, batch: int, receipt: Receipt | None = None) -> Update:
        """Run the strategy on the rows that belong to `name`. Raises Setback if the training phase is over."""
        follower, head = self._follower, await self._stop_ahead()
        if await self._chain.block() >= round_.stop:
            raise Setback("its training phase is over")
        start = head.update if head and head.round == round_ and head.holds(follower) else None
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
            update = await asyncio.to_thread(self._strategy, self._job)
            missed = follower.run.spec.inner.steps - update.rows // batch if passed.is_set() else -1
        self._spare = (start.rows // batch if start else 0) + missed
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
