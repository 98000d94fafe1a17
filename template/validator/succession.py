"""Bringing the owner's latest charter into force, when it is due."""

import asyncio
from dataclasses import dataclass

from torch import Tensor

from template import consensus
from template.averaging.state import State
from template.consensus import Round
from template.errors import Setback
from template.node.follower import Follower
from template.node.head import Head
from template.node.node import Node
from template.node.obstacles import passing
from template.node.run import Run, callable_peers, validator_peers
from template.node.seals import read_charter
from template.protocol import Charter
from template.validator.first_weights import first_weights
from template.validator.founding import Founding
from template.validator.offers import Offers
from template.validator.seal_dates import SealDates

WAIT_BLOCKS = 2  # of a round, for a charter's data and model. If they take longer, the old run goes on meanwhile.
LONG_WAIT_SHARE = 0.1  # of a long round's training phase, in place of that


@dataclass(frozen=True)
class _Prepared:
    run: Run
    weights: Tensor | None  # that a new run starts from, unless those are the latest


def _blocks_to_wait(round_: Round) -> float:
    return max(WAIT_BLOCKS, LONG_WAIT_SHARE * (round_.commit - round_.start)) if round_.is_long else WAIT_BLOCKS


class Succession:
    """Holds the owner's latest charter until a seal of this validator's, or another's, brings it into force."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._offers = Offers(node)
        self._dates = SealDates(node)
        self._started = node.metagraph.block
        self._preparing: tuple[tuple[str, str], asyncio.Task[_Prepared]] | None = None  # for a charter and a run
        self._prepared: _Prepared | None = None
        self._due_since: int | None = None  # the round

    def offered(self) -> Charter | None:
        """The owner's latest, which may be in force already."""
        return self._offers.latest

    async def found(self) -> None:
        """Start the offered run, for a validator that can join none. Raises Setback."""
        last_sealed = self._dates.latest()
        if (charter := self._offers.latest) is not None:
            self._offers.pass_on()
            await Founding(self._node, charter, self._started, self._offers.since, last_sealed).attempt()

    async def due(self, follower: Follower, round_: Round) -> Run | None:
        """A preview of the run under the offered charter, if this round's seal should bring it in. Raises Setback."""
        head = follower.head
        self._offers.note(head.run.charter)
        offered = self._offers.latest
        if offered is None or offered == head.run.charter:
            self._forget()
            return None
        self._offers.pass_on()
        if round_.number + 2 < offered.from_round:
            return None
        self._prepared = await self._ready(offered, head, _blocks_to_wait(round_))
        if round_.number + 1 < offered.from_round:
            return None
        self._check_the_leader(head, round_)
        return self._prepared.run

    def _forget(self) -> None:
        if self._preparing is not None:
            self._preparing[1].cancel()
        self._preparing = None
        self._prepared = None
        self._due_since = None

    async def _ready(self, offered: Charter, head: Head, blocks: float) -> _Prepared:
        node = self._node
        key = (offered.digest, head.run.digest)
        if self._preparing is None or self._preparing[0] != key:
            self._forget()
            self._preparing = key, node.in_background(self._prepare(offered, head))
        task = self._preparing[1]
        await asyncio.wait([task], timeout=blocks * node.chain.block_time)
        if not task.done():
            raise Setback("its data and model are still on their way")
        if task.exception() is not None:
            self._preparing = None
        with passing():
            return task.result()

    async def _prepare(self, charter: Charter, head: Head) -> _Prepared:
        node = self._node
        sources = [*validator_peers(node), *callable_peers(node)]
        if charter.amends not in (None, head.run.digest):
            charter = await read_charter(node, charter.run, sources)  # its seal may have been rolled back
            if not charter.supersedes(head.run.charter, node.metagraph.owner):
                raise Setback("it amends a run that has since been replaced. The owner must sign another")
        run = await Run.preview(node, charter)
        if charter.amends and run.layout.counts != head.run.layout.counts:
            raise Setback("the amendment changes the shape of the state")
        # A state that cannot be had must leave the old run going.
        weights = None if charter.amends else await first_weights(node, run, head.state, sources)
        return _Prepared(run, None if charter.state == "latest" else weights)

    def _check_the_leader(self, head: Head, round_: Round) -> None:
        """A validator whose seals lose to one that keeps to the old charter goes on scoring under that."""
        node = self._node
        if self._due_since is None:
            self._due_since = round_.number
        ranked = [neuron.hotkey for neuron in consensus.validators(node.metagraph)]
        better = ranked[: ranked.index(node.wallet.hotkey)] if node.wallet.hotkey in ranked else ranked
        if head.seal.signer in better and head.seal.round == round_.number - 1 >= self._due_since:
            raise Setback(f"{head.sealer} leads, and has not brought it in. It has been passed on; that log says more")

    def first_state(self, run: Run, current: State) -> State:
        """Of the new run that `due` returned."""
        weights = self._prepared.weights if self._prepared else None
        return State.at_rest(run.layout, current.weights if weights is None else weights)
