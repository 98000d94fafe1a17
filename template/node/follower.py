"""Following the seals that count, and holding the head that they lead to."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from template import consensus
from template.averaging.state import State
from template.consensus import Claim, Round
from template.errors import Setback
from template.node.catching_up import CatchUp
from template.node.choice import Progress, Rival, Stay, seal_to_follow
from template.node.head import Head
from template.node.node import Node, surviving
from template.node.retention import Retention
from template.node.run import Run
from template.node.seals import fetch_charter, fetch_seal, holders, open_run
from template.node.stepping import Stepping
from template.protocol import Peer, Seal

log = logging.getLogger(__name__)


class Follower:
    """The owner of a node's `head`. It hands out the rounds, and moves the head to each seal that counts."""

    def __init__(self, node: Node, validating: bool, run: Run, sealer: Peer, seal: Seal, state: State) -> None:
        self.node = node
        self.head = Head(run, seal, state, sealer)
        self._validating = validating
        self._retention = Retention(node, validating)
        self._progress = Progress()
        self._stepping: Stepping | None = None  # of the round that is being played
        self._learner_users: list[Callable[[], Awaitable[object]]] = []

    @classmethod
    async def join(cls, node: Node, found: Callable[[], Awaitable[None]] | None = None) -> Self:
        """Wait for a run, and take it up from the best-ranked validator that can give it.

        A validator passes `found`, which may start a run when there is none.
        """
        log.info("Looking for the subnet's run")
        while True:
            with surviving("join the run"):
                for claim in (claim for claim in consensus.claims(await node.look()) if claim.has_seal):
                    with surviving(f"join through {claim.peer}"):
                        return await cls._join_through(node, claim, validating=found is not None)
                if found is not None:
                    await found()
                await node.chain.wait_for(await node.chain.block() + 1)
                continue
            await asyncio.sleep(node.chain.block_time)

    @classmethod
    async def _join_through(cls, node: Node, claim: Claim, validating: bool) -> Self:
        seal = await fetch_seal(node, claim)
        run = await open_run(node, claim, seal)
        state = await CatchUp(node, run, holders(node, claim, seal)).to(seal)
        node.phases.take()
        log.info("Joined run %s after round %d, at state %s", run.spec.name, seal.round, state.hash)
        follower = cls(node, validating, run, claim.peer, seal, state)
        await follower._retention.joined(follower.head)
        return follower

    def before_a_new_learner(self, stop: Callable[[], Awaitable[object]]) -> None:
        """Whoever uses the learner in the background says here how to stop."""
        self._learner_users.append(stop)

    def check_current(self, round_: Round) -> None:
        """Raises Setback for a node so far behind that its seal would undo rounds that others hold."""
        held = self.head.seal.round
        if self._progress.is_behind(held, round_.number):
            raise Setback(f"this node is at round {held}, and has yet to catch up to {self._progress.missed}")

    async def rounds(self) -> AsyncIterator[Round]:
        """Each round once it has begun, with the head brought up to date. Rounds that are over are skipped."""
        chain = self.node.chain
        last = self.node.settings.last_round
        played = 0
        while True:
            try:
                now = self.head.calendar.round_at(await chain.block()).number
                number = max(self.head.seal.round + 1, played + 1, now)
                if last is not None and number > last:
                    return
                await chain.wait_for(self.head.calendar.round(number).start)
            except Setback as error:
                log.warning("Waiting for the chain: %s", error)
                await asyncio.sleep(chain.block_time)
                continue
            if self._progress.should_follow(number - 1):
                with surviving("catch up"):
                    await self.follow(self.head.calendar.round(number - 1), live=False)
            played = number
            self.node.swarm.conduct.begin_round(number)
            yield self.head.calendar.round(number)

    async def follow(self, round_: Round, *, live: bool = True, proposal: State | None = None) -> None:
        """Wait for the round's seal, all-reduce, and step. With no seal, nothing changes. Raises Setback.

        `proposal` is the state that this node has sealed in the round. If that seal wins, it need not step again.
        """
        choice = await self._choose(round_)
        if choice is Stay.NO_SEAL:
            log.warning("Round %d has no seal, so the state stays as it is", round_.number)
        if isinstance(choice, Claim):
            # Each line of progress is how things stand if the next call fails.
            self._progress = Progress(round_.number, missed=choice.commitment.round)
            seal = await fetch_seal(self.node, choice)
            self._progress = replace(self._progress, try_again=live)
            in_time = live and seal.round == round_.number
            stepped = await self._step(choice, seal, round_, proposal) if in_time else None
            await self._adopt(choice, seal, stepped)
        self._progress = Progress(round_.number)

    async def _choose(self, round_: Round) -> Claim | Stay:
        metagraph = await self.node.look(round_.seal)
        share = self.head.run.spec.scoring.min_stake_share
        winner = consensus.winner(metagraph, self.head.calendar, share)
        leader = consensus.leader(metagraph, self.head.calendar, share)
        rival = None
        if leader is not None and leader != winner:
            with surviving(f"read the seal of {leader.peer}"):
                rival = Rival(leader, await fetch_seal(self.node, leader))
        return seal_to_follow(self.head.seal, winner, rival)

    async def _step(self, claim: Claim, seal: Seal, round_: Round, proposal: State | None) -> State | None:
        """None if the seal does not build on this node's state."""
        head = self.head
        if (seal.run, seal.state_before) != (head.run.digest, head.state.hash):
            return None
        self._stepping = Stepping(self.node, head, claim.peer, seal, round_)
        return await self._stepping.state_after(head, proposal, validating=self._validating)

    async def _adopt(self, claim: Claim, seal: Seal, state: State | None) -> None:
        """The one place where the head is replaced. With no `state`, it catches up to the seal's."""
        before = self.head.seal
        run = self.head.run
        if seal.charter != before.charter:
            run, state = await self._under_new_charter(claim, seal, state)
        elif state is None:
            state = await self._catch_up(run, claim, seal, self.head.state)
        self.head = Head(run, seal, state, claim.peer)
        await self._retention.adopted(self.head, before)

    async def _under_new_charter(self, claim: Claim, seal: Seal, state: State | None) -> tuple[Run, State]:
        """The learner is replaced last, so that a setback leaves the old run whole."""
        charter = await fetch_charter(self.node, claim, seal)
        for stop in self._learner_users:
            await stop()
        if state is None:
            state = await self._catch_up(await Run.preview(self.node, charter), claim, seal, None)
        run = await Run.open(self.node, charter)
        change = "ended" if charter.ends else "amended" if charter.amends else "started"
        log.info("The owner has %s run %s, after round %d", change, run.spec.name, seal.round)
        return run, replace(state, layout=run.layout)

    async def _catch_up(self, run: Run, claim: Claim, seal: Seal, held: State | None) -> State:
        log.info("Catching up to round %d, sealed by %s", seal.round, claim.peer)
        with self.node.phases.timing("catch-up"):
            return await CatchUp(self.node, run, holders(self.node, claim, seal), held).to(seal)

    async def finish(self, round_: Round, **fields: Any) -> None:
        """Serve the others until the round is over, then report it."""
        node = self.node
        head = self.head
        with surviving("wait for the round's end"):
            await node.chain.wait_for(round_.end)
        all_reduce = self._stepping.all_reduce if self._stepping else None
        self._stepping = None
        parts = set(head.seal.parts)
        node.telemetry.report_round(
            round=round_.number,
            time=time.time(),
            seal=head.seal.digest,
            state_hash=head.state.hash,
            sealed=head.seal.round == round_.number,
            run_ended=head.run.charter.ends,
            phases=node.phases.take(),
            **head.run.learner.meter.take(),
            **node.swarm.take_traffic(),
            repairs=all_reduce.repairs if all_reduce else 0,
            reduced=all_reduce.reduced if all_reduce else [],
            averaged_parts_sent=sum(count for (_, blob), count in node.server.take_served().items() if blob in parts),
            **fields,
        )
        await self._retention.finished(head, fields.get("loss"))

    @contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        """However the neuron ends, the state that it holds is left as a checkpoint."""
        try:
            yield
        finally:
            self._retention.save(self.head)
