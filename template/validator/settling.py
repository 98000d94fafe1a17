"""Closing a round's books in the background, while its seal is committed and followed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from template.node.follower import Follower
from template.node.node import surviving
from template.validator.scorer import Scorer, Screening


class Settling:
    """The owner of that task. It uses the learner, so it ends before the learner is replaced or used again."""

    def __init__(self, follower: Follower, scorer: Scorer) -> None:
        self._scorer = scorer
        self._task: asyncio.Task[None] | None = None
        follower.before_a_new_learner(self.wait)

    def start(self, screening: Screening) -> None:
        self._task = asyncio.create_task(self._settle(screening))

    async def _settle(self, screening: Screening) -> None:
        with surviving(f"count round {screening.tally.round}"):
            await self._scorer.settle(screening)

    async def wait(self) -> None:
        if self._task is not None:
            await self._task

    @asynccontextmanager
    async def by_the_end(self) -> AsyncIterator[None]:
        """What is started within the block is waited for at its end, or cancelled if the block fails."""
        try:
            yield
            await self.wait()
        finally:
            if self._task is not None and self._task.cancel():
                await asyncio.wait([self._task])
            self._task = None
