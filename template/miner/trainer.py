"""A miner's training, which goes on through the whole round."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from template.chain.client import Chain
from template.consensus import Round
from template.data.shards import Row
from template.errors import Setback
from template.miner.pacing import Pacer, TrainingDeadline
from template.node.progress import SavedProgress, Saving
from template.node.run import Head, Run
from template.node.training_phase import progress_of, train_until_deadline
from template.protocol import Receipt
from template.training.job import Job, Strategy, Update, guess_after, train_on_a_guess
from template.training.learner import Halted, Learner
from template.training.tuning import StepTime, made_up_rows, time_step

TIMED_PASSES = 4  # of each rank, at most, in the step by which a miner first times itself
TIMED_SECONDS = 1.0  # after a step this long it times no larger one, which could cost a slow device whole rounds


def time_steps(learner: Learner, rows: Callable[[int], Sequence[Row]]) -> StepTime:
    """`rows` makes up as many as it is asked for."""
    most = min(learner.spec.inner.max_batch, TIMED_PASSES * learner.micro_batch * learner.ranks)
    few = many = min(most, learner.ranks)
    short = long = time_step(learner, rows(few), tries=2)  # the first warms up
    while many < most and (many == few or long < TIMED_SECONDS):
        many = min(most, 4 * many)
        long = time_step(learner, rows(many), tries=2)
    learner.free_memory()
    return StepTime.through(few, short, many, long)


def follows_on(began: Head, now: Head) -> bool:
    """Whether steps begun at one head still count at another. Not after a rollback, a catch-up or a new charter."""
    return now.run is began.run and began.seal.digest in (now.seal.digest, now.seal.parent)


class TrainingAhead:
    """Trains on the next round's rows in the background, while the last round is sealed and averaged.

    It takes up to `steps` from the state that `update` lets it guess. Once the seal has moved the head, it goes on
    from the new state.
    """

    def __init__(
        self, chain: Chain, head: Callable[[], Head], strategy: Strategy, job: Job, update: Update, steps: int
    ) -> None:
        """`job` is the last round's, with the batch for the next."""
        self._chain = chain
        self._head = head
        self._strategy = strategy
        self._began = head()
        self._round = head().calendar.round(job.round + 1)
        self._is_stopped = False
        self.batch = job.batch
        self.seconds = 0.0  # that it has trained for
        self.progress: Update | None = None
        self._task = asyncio.create_task(self._train(job, update, steps))

    async def stop(self) -> None:
        """Stop training, and wait for the current step to end."""
        self._is_stopped = True
        await self._task

    def counts_for(self, round_: Round) -> bool:
        return self.progress is not None and round_ == self._round and follows_on(self._began, self._head())

    def _must_leave(self, head: Head) -> bool:
        return self._is_stopped or self._head() is not head

    async def _advance(self, work: Callable[[], Update]) -> None:
        began = time.monotonic()
        self.progress = await asyncio.to_thread(work)
        self.seconds += time.monotonic() - began

    async def _train(self, last: Job, update: Update, steps: int) -> None:
        with suppress(Setback, Halted):
            job = replace(
                last,
                weights=await asyncio.to_thread(guess_after, last.weights, update),
                round=self._round.number,
                outer_steps=self._began.seal.steps + 1,
                rows_hash=await self._chain.block_hash(self._round.rows_block),
                out_of_time=lambda: self._must_leave(self._began),
            )
            await self._advance(lambda: train_on_a_guess(self._strategy, job, steps))
            head = self._head()
            if not self._is_stopped and head is not self._began and follows_on(self._began, head):
                job = replace(
                    job,
                    weights=head.state.weights,
                    outer_steps=head.seal.steps,
                    out_of_time=lambda: self._must_leave(head),
                    head_start=self.progress,
                )
                await self._advance(lambda: self._strategy(job))


class Trainer:
    """Runs a miner's strategy, at the batch that keeps its device busy from one commitment to the next."""

    def __init__(self, chain: Chain, head: Callable[[], Head], strategy: Strategy, saving: Saving) -> None:
        self._head = head
        self._saving = saving
        self._strategy = strategy
        self._chain = chain
        self._pace: tuple[Run, Pacer] | None = None
        self._job: Job | None = None  # of the last training
        self._progress: SavedProgress | None = None  # likewise
        self._ahead: TrainingAhead | None = None
        self._deadline = TrainingDeadline()
        self._sync_began: tuple[int, float] | None = None  # its block, and the time
        self._sync_block_time = chain.block_time  # as last seen, since a devnet's chain hurries through the sync
        self._worked = (0.0, 0.0)  # the seconds of the last training, and the time at which it ended
        self._sent_until: float | None = None  # when the training of the last update to be committed ended
        self.busy_share: float | None = None  # of the time between those two, once that update is committed too

    async def pacer(self) -> Pacer:
        """Return the pacer for the run in force. The first call for a run times some steps."""
        run = self._head().run
        if self._pace is None or self._pace[0] is not run:
            data = run.dataset.index
            step = await asyncio.to_thread(time_steps, run.learner, lambda n: made_up_rows(data, n, data.max_length))
            self._pace = run, Pacer(run.spec.inner, step)
            self._deadline.note_step(step.of(run.spec.inner.batch))
        return self._pace[1]

    def _batch_for(self, pacer: Pacer, seconds: float) -> int:
        learner = self._head().run.learner
        return pacer.batch(seconds, learner.micro_batch * learner.ranks)

    def _time_the_sync(self) -> None:
        if self._sync_began is not None:
            block, began = self._sync_began
            each = (time.monotonic() - began) / max(1, self._chain.last_seen - block)
            self._sync_block_time = min(self._chain.block_time, each)
        self._sync_began = None

    async def train(self, round_: Round, name: str, batch: int | None, receipt: Receipt | None = None) -> Update:
        """Run the strategy on the rows that belong to `name`. Raises Setback if the training phase is over.

        Steps that were saved or taken ahead go on at their batch. Otherwise, with no `batch`, it fills the time left.
        """
        chain = self._chain
        self._time_the_sync()
        ahead = await self.stop_ahead()
        ahead = ahead if ahead and ahead.counts_for(round_) else None
        pacer = await self.pacer()
        head = self._head()
        stop = self._deadline.stop(round_, chain.block_time)
        progress = self._progress = await progress_of(chain, self._saving, head, round_, name, stop)
        if begun := progress.milestone() or ahead:
            batch = begun.batch
        batch = batch or self._batch_for(pacer, (stop - await chain.block()) * chain.block_time)
        start = ahead and ahead.progress
        about: dict[str, Any] = {"name": name, "batch": batch, "receipt": receipt, "head_start": start}
        trained = await train_until_deadline(chain, head, round_, self._strategy, stop=stop, progress=progress, **about)
        rows = trained.update.rows
        seconds = trained.seconds + (ahead.seconds if ahead else 0)
        pacer.observe(rows, batch, seconds)
        self._deadline.note_step(seconds * batch / max(batch, rows))
        self._job = trained.job
        self._worked = seconds, time.monotonic()
        self.busy_share = None
        return trained.update

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Time what follows training, so that the next round's stops early enough for it.

        Once that has worked, the saved progress is of no more use.
        """
        began = time.monotonic()
        yield
        self._deadline.note_commit(time.monotonic() - began, self._chain.block_time)
        seconds, ended = self._worked
        if self._sent_until is not None:
            self.busy_share = min(1.0, seconds / (ended - self._sent_until))
        self._sent_until = ended
        if self._progress is not None:
            self._progress.discard()

    async def go_on(self, update: Update, batch: int | None) -> None:
        """Start on the next round's rows, from the state that the last training's `update` lets it guess.

        A step on the shared state is worth more. So it takes as few ahead as will do.
        """
        assert self._job is not None
        chain = self._chain
        head = self._head()
        pacer = await self.pacer()
        round_ = head.calendar.round(self._job.round + 1)
        self._sync_began = chain.last_seen, time.monotonic()
        syncing = (round_.start - chain.last_seen) * self._sync_block_time
        training = (self._deadline.stop(round_, chain.block_time) - round_.start) * chain.block_time
        job = replace(self._job, batch=batch or self._batch_for(pacer, syncing + training))
        if steps := pacer.steps_past(training, job.batch):
            self._ahead = TrainingAhead(chain, self._head, self._strategy, job, update, steps)

    async def stop_ahead(self) -> TrainingAhead | None:
        ahead = self._ahead
        self._ahead = None
        if ahead is not None:
            await ahead.stop()
        return ahead
