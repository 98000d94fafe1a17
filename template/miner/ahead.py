"""Training on through the rest of a round, for a machine whose steps do not all fit the training phase."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from template.consensus import Round
from template.errors import Setback
from template.node.follower import Follower
from template.node.head import Head
from template.node.training_phase import Trained
from template.training.job import Job, Strategy, Update
from template.training.learner import Halted


def steps_to_take_ahead(last: Trained, steps: int) -> int:
    """Of the next round's `steps`. One on the shared state is worth more, so it is as few as will do."""
    batch = last.job.batch
    taken_ahead = last.job.head_start.rows // batch if last.job.head_start else 0
    if last.ran_out_of_time:
        missed = steps - last.update.rows // batch
        return taken_ahead + missed
    return max(0, taken_ahead - 1)  # there was time to spare


def follows_on(began: Head, now: Head) -> bool:
    """Whether steps begun at one head still count at another. Not after a rollback, a catch-up or a new charter."""
    return now.run is began.run and began.seal.digest in (now.seal.digest, now.seal.parent)


class TrainingAhead:
    """Takes `steps` on the next round's rows in the background, from the weights that `update` has reached.

    When the round's seal moves the head, the progress so far is carried onto the new state.
    """

    def __init__(self, follower: Follower, strategy: Strategy, last: Job, update: Update, steps: int) -> None:
        self._follower = follower
        self._strategy = strategy
        self._began = follower.head
        self._round = follower.head.calendar.round(last.round + 1)
        self._steps_left = steps
        self._progress: Update | None = None
        self._task = asyncio.create_task(self._train(last, update))

    async def stop(self) -> None:
        """Returns after the step in hand."""
        self._steps_left = 0
        await self._task

    def head_start(self, round_: Round) -> Update | None:
        """What it has done that counts for that round."""
        counts = round_ == self._round and follows_on(self._began, self._follower.head)
        return self._progress if counts else None

    def _pause_after_step(self, head: Head) -> Callable[[], bool]:
        def pause() -> bool:
            self._steps_left -= 1
            return self._steps_left <= 0 or self._follower.head is not head

        return pause

    async def _train(self, last: Job, update: Update) -> None:
        chain = self._follower.node.chain
        with suppress(Setback, Halted):
            reached = await asyncio.to_thread(last.weights.sub, update.delta)
            if await chain.block() < self._round.rows_block:
                await chain.wait_for(self._round.rows_block)
            rows_hash = await chain.block_hash(self._round.rows_block)
            while self._steps_left > 0 and follows_on(self._began, head := self._follower.head):
                stepped = head is not self._began
                job = replace(
                    last,
                    weights=head.state.weights if stepped else reached,
                    round=self._round.number,
                    outer_steps=head.seal.steps if stepped else head.seal.steps + 1,
                    rows_hash=rows_hash,
                    out_of_time=self._pause_after_step(head),
                    head_start=self._progress,
                )
                self._progress = await asyncio.to_thread(self._strategy, job)
                if self._follower.head is head:  # the strategy is done, and did not pause for a new state
                    break
