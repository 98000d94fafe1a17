"""Following the seals that count, and holding the state that they lead to."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

from template import consensus
from template.averaging.state import State, Step
from template.consensus import Calendar, Claim, Round
from template.errors import Setback
from template.node.interval import before_the_seal
from template.node.keeper import Keeper
from template.node.node import Node, surviving
from template.node.run import Run, validator_peers
from template.node.seals import fetch_seal, holders, open_run
from template.node.states import CatchUp, as_sealed, check_shape
from template.protocol import Peer, Seal
from template.report.journal import write_event
from template.swarm.allreduce import AllReduce

ORPHAN_ROUNDS = 3  # after which a seal that no one can supply is given up
log = logging.getLogger(__name__)


class Follower:
    def __init__(self, node: Node, validating: bool, run: Run, sealer: Peer, seal: Seal, state: State) -> None:
        self.node, self.run, self.sealer, self.seal, self.state = node, run, sealer, seal, state
        self._validating, self._keeper = validating, Keeper(node, validating)
        self._checked = -1  # the last round whose winning seal, or lack of one, was followed as far as it could be
        self._missed: int | None = None  # the round of a winning seal that this node has not reached
        self._all_reduce: AllReduce | None = None
        self.proposed: State | None = None  # the state that this node has sealed in this round
        self.free_learner: Callable[[], Awaitable[object]] | None = None  # awaited before another is built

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
        await follower._keeper.joined(run, seal, state)
        return follower

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.run.spec.timing, self.seal.start_block)

    def check_current(self, round_: Round) -> None:
        """Raises Setback for a node so far behind that its seal would undo rounds that others hold."""
        if self._missed and self._missed > self.seal.round + 1 and round_.number <= self._missed + ORPHAN_ROUNDS:
            raise Setback(f"this node is at round {self.seal.round}, and has yet to catch up to {self._missed}")

    async def rounds(self) -> AsyncIterator[Round]:
        """Each round once it has begun, with the state brought up to date. Rounds that are over are skipped."""
        played, last = 0, self.node.settings.last_round
        while True:
            try:
                now = self.calendar.round_at(await self.node.chain.block()).number
                number = max(self.seal.round + 1, played + 1, now)
                if last is not None and number > last:
                    return
                await self.node.chain.wait_for(self.calendar.round(number).start)
            except Setback as error:
                log.warning("Waiting for the chain: %s", error)
                await asyncio.sleep(self.node.chain.block_time)
                continue
            if self._checked < number - 1:
                with surviving("catch up"):
                    await self.follow(self.calendar.round(number - 1), live=False)
            self._all_reduce = self.proposed = None
            self.node.swarm.conduct.round = played = number
            yield self.calendar.round(number)

    async def follow(self, round_: Round, *, live: bool = True) -> None:
        """Wait for the round's seal, all-reduce, and step. With no seal, nothing changes. Raises Setback."""
        async with before_the_seal(self.node, self.run, self.seal, round_) if live else nullcontext():
            metagraph, share = await self.node.look(round_.seal), self.run.spec.scoring.min_stake_share
        claim = consensus.winner(metagraph, self.calendar, share)
        leader = consensus.leader(metagraph, self.calendar, share)
        if leader is not None and leader != claim:
            with surviving(f"read the seal of {leader.peer}"):
                # The calendar is not this node's any more: two validators began the run at once, or its timing changed.
                if (seal := await fetch_seal(self.node, leader)).start_block != self.seal.start_block and (
                    seal.round >= self.seal.round
                ):
                    claim = leader
        self._checked = round_.number
        if claim is None or claim.commitment.round < self.seal.round:
            log.warning("Round %d has no seal, so the state stays as it is", round_.number)
        elif claim.commitment.digest != self.seal.digest:
            self._missed = claim.commitment.round
            seal = await fetch_seal(self.node, claim)
            self._checked -= live  # if what follows fails, it is worth another try before the next round
            await self._adopt(claim, seal, round_ if live and seal.round == round_.number else None)
            self._checked = round_.number
        self._missed = None

    async def _adopt(self, claim: Claim, seal: Seal, live: Round | None) -> None:
        node, before, run, state = self.node, self.seal, self.run, None
        if live and (seal.run, seal.state_before) == (run.digest, self.state.hash):
            state = await self._step(claim, seal, live)
        if seal.charter != before.charter:
            if self.free_learner is not None:
                await self.free_learner()
            await asyncio.to_thread(run.learner.rest)  # the next needs the device's memory to tune itself
            run = await open_run(node, claim, seal)
            state = state and replace(state, layout=run.layout)
            change = "ended" if run.charter.ends else "amended" if run.charter.amends else "started"
            log.info("The owner has %s run %s, after round %d", change, run.spec.name, seal.round)
        if state is None:
            log.info("Catching up to round %d, sealed by %s", seal.round, claim.peer)
            with node.phases.timing("catch-up"):
                held = self.state if run is self.run else None
                state = await CatchUp(node, run, holders(node, claim, seal), held).to(seal)
        self.run, self.sealer, self.seal, self.state = run, claim.peer, seal, state
        await self._keeper.adopted(run, seal, before, state)

    def _step_to(self, seal: Seal) -> Step | State:
        """The step that is to be taken, or its end if that is known."""
        proposed, self.proposed = self.proposed, None
        if not seal.roster:
            return self.state.halted()
        if proposed is not None and proposed.hash == seal.state_after:
            return proposed
        return Step(self.state, self.run.spec.outer, seal.round)

    async def _step(self, claim: Claim, seal: Seal, round_: Round) -> State:
        node, layout = self.node, self.run.layout
        check_shape(seal, len(layout))
        seconds = (round_.end - round_.seal) * node.chain.block_time
        self._all_reduce = AllReduce(node.swarm, layout, seal, [claim.peer, *validator_peers(node)], seconds)
        checking = self._validating and seal.signer != node.wallet.hotkey
        step = self._step_to(seal)
        take = step.take if isinstance(step, Step) else None
        with node.phases.timing("all-reduce"):
            await self._all_reduce.run(check_all=checking, publish=node.publish, take=take)
        if self._all_reduce.wrong:
            write_event(node.folder, "wrong-average", round=seal.round, uid=claim.peer.uid, seal=seal.digest)
        with node.phases.timing("step"):
            state = step.state() if isinstance(step, Step) else step
            await asyncio.to_thread(as_sealed, self.state, state, seal)
        if self._validating:
            await self._all_reduce.test_reducers()
        return state

    async def finish(self, round_: Round, **fields: Any) -> None:
        """Serve the others until the round is over, then report it."""
        with surviving("wait for the round's end"):
            await self.node.chain.wait_for(round_.end)
        swarm, server, done, parts = self.node.swarm, self.node.server, self._all_reduce, set(self.seal.parts)
        self.node.telemetry.report_round(
            round=round_.number,
            time=time.time(),
            seal=self.seal.digest,
            state_hash=self.state.hash,
            sealed=self.seal.round == round_.number,
            phases=self.node.phases.take(),
            **self.run.learner.meter.take(),
            **swarm.take_traffic(),
            repairs=done.repairs if done else 0,
            reduced=done.reduced if done else [],
            averaged_parts_sent=sum(count for (_, digest), count in server.served.items() if digest in parts),
            **fields,
        )
        server.served.clear()
        await self._keeper.finished(self.run, self.seal, self.state, fields.get("loss"))

    @contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        """However the neuron ends, the state that it holds is left as a checkpoint."""
        try:
            yield
        finally:
            self._keeper.save(self.run, self.seal, self.state)
