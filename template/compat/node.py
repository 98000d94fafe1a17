"""Parts of a node in 0.1.0 that took a run, a seal and a state one by one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from template.averaging.state import State
from template.consensus import Round
from template.miner.links import Links
from template.node.head import Head
from template.node.node import Node
from template.node.retention import Retention
from template.node.run import Run
from template.protocol import Seal
from template.training.job import Update

NO_SEALER: Any = None  # retention does not ask who sealed


class Keeper:
    """Today's `Retention`."""

    def __init__(self, node: Node, validating: bool) -> None:
        self._retention = Retention(node, validating)

    async def adopted(self, run: Run, seal: Seal, before: Seal, state: State) -> None:
        await self._retention.adopted(Head(run, seal, state, NO_SEALER), before)

    async def anchor(self, run: Run, seal: Seal, state: State) -> None:
        await self._retention.anchor(Head(run, seal, state, NO_SEALER))

    async def finished(self, run: Run, seal: Seal, state: State, loss: float | None) -> None:
        await self._retention.finished(Head(run, seal, state, NO_SEALER), loss)

    def save(self, run: Run, seal: Seal, state: State) -> None:
        self._retention.save(Head(run, seal, state, NO_SEALER))


@dataclass
class HeadStart:
    """What `TrainingAhead` keeps to itself today."""

    round: Round
    run: Run
    seal: Seal
    steps: int
    update: Update | None = None

    def holds(self, follower: Any) -> bool:
        return follower.run is self.run and self.seal.digest in (follower.seal.digest, follower.seal.parent)


@asynccontextmanager
async def before_the_seal(node: Node, run: Run, last: Seal, round_: Round) -> AsyncIterator[None]:
    async with Links(node).before_the_seal(run, last, round_):
        yield
