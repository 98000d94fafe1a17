"""Waiting for a run, and taking it up."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from template import consensus
from template.consensus import Claim
from template.errors import BadMessage, Setback, WaggleError
from template.node.catching_up import CatchUp
from template.node.head import Head
from template.node.node import Node
from template.node.obstacles import Cause, Waiting
from template.node.recovery import Search
from template.node.run import Run
from template.node.seals import fetch_lead, holders
from template.protocol import Charter

PAUSE_BLOCKS = 3  # between two tries
NO_RUN = "No validator has started a run yet. The subnet's owner gives them one with: waggle run start"
CURE = "Start a node that holds the run's state, or the subnet's owner can sign a new charter with: waggle run start"
log = logging.getLogger(__name__)


class Joining:
    """A node that has no head yet. A validator passes `found`, which may start a run when there is none to join."""

    def __init__(self, node: Node, found: Callable[[], Awaitable[None]] | None) -> None:
        self._node = node
        self._found = found
        self._run: Run | None = None

    async def head(self) -> Head:
        node = self._node
        log.info("Looking for the subnet's run")
        while True:
            head = None
            with node.obstacles.meeting(Cause.JOINING, "join the run"):
                head = await self._try()
            if head is not None:
                node.obstacles.clear(Cause.FOUNDING)
                return head
            if self._found is not None:
                with node.obstacles.meeting(Cause.FOUNDING, "start the owner's run"):
                    await self._found()
            await self._pause()

    async def _pause(self) -> None:
        chain = self._node.chain
        try:
            await chain.wait_for(await chain.block() + PAUSE_BLOCKS)
        except Setback:
            await asyncio.sleep(chain.block_time)

    async def _try(self) -> Head:
        """Through the best-ranked validator that can give the run, or else from the newest state that anyone has."""
        node = self._node
        metagraph = await node.look()
        await node.publish_address()
        if not consensus.has_had_a_run(metagraph):
            raise Waiting(NO_RUN)
        failures = []
        held = node.bookmark.mark.round if node.bookmark.mark else 0
        for claim in (c for c in consensus.claims(metagraph) if c.has_seal and c.commitment.round >= held):
            try:
                return await self._through(claim)
            except (Setback, BadMessage) as error:
                failures.append(f"{claim.peer}: {error}")
        if (head := await self._recovered()) is not None:
            log.warning("No validator could give the run, so this node goes on from round %d", head.seal.round)
            return head
        raise Setback(f"{failures[0] if failures else 'no validator has a seal that leads to it'}. {CURE}")

    async def _through(self, claim: Claim) -> Head:
        node = self._node
        lead = await fetch_lead(node, claim)
        run = await self._open(lead.charter)
        state = await CatchUp(node, run, holders(node, claim, lead.seal), None, node.checkpoints).to(lead.seal)
        return Head(run, lead.seal, state, claim.peer)

    async def _recovered(self) -> Head | None:
        search = await Search.begin(self._node)
        return await search.newest(await search.leads(), self._open)

    async def own_head(self) -> Head | None:
        """The one that this node held when it stopped, on the CPU, if its own disk still leads to it."""
        node = self._node
        search = Search(node, 0, {})
        with suppress(WaggleError, OSError):
            return await search.newest(await search.leads([]), partial(Run.outline, node))
        return None

    async def _open(self, charter: Charter) -> Run:
        """Tuning a learner can take minutes, so a later try under the same charter keeps it."""
        if self._run is None or self._run.charter != charter:
            self._run = None
            self._run = await Run.open(self._node, charter)
        return self._run
