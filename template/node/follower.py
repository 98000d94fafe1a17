"""Following the seals that count, and holding the state that they lead to."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from template import consensus
from template.averaging.state import State
from template.chain.keys import verify
from template.consensus import Calendar, Claim, Round
from template.errors import BadMessage, Setback
from template.node.node import Node, surviving
from template.node.run import FETCH_SECONDS, Run, checked_charter, validator_peers
from template.node.states import fetch_state, store_state
from template.protocol import Charter, Peer, Seal
from template.report.journal import write_event
from template.storage.blobs import PUBLIC
from template.storage.checkpoints import About, Checkpoints
from template.swarm.allreduce import AllReduce

log = logging.getLogger(__name__)


def _holders(node: Node, claim: Claim, seal: Seal | None = None) -> list[Peer]:
    """Who may have a seal or its state, the likeliest first."""
    reducers = [reducer.peer for reducer in seal.reducers] if seal else []
    return list(dict.fromkeys([claim.peer, *reducers, *validator_peers(node)]))


async def _fetch_seal(node: Node, claim: Claim) -> Seal:
    digest = claim.commitment.digest
    await node.swarm.fetch(digest, Seal.MAX_BYTES, _holders(node, claim), FETCH_SECONDS, PUBLIC)
    seal = Seal.decode(node.blobs.get(digest)).verified(verify, claim.neuron.hotkey)
    if seal.round != claim.commitment.round:
        raise BadMessage(f"{claim.peer} committed to round {claim.commitment.round} a seal of round {seal.round}")
    return seal


async def _open_run(node: Node, claim: Claim, seal: Seal) -> Run:
    await node.swarm.fetch(seal.run, Charter.MAX_BYTES, _holders(node, claim), FETCH_SECONDS, PUBLIC)
    charter = checked_charter(node, node.blobs.get(seal.run))
    if claim not in consensus.claims(node.metagraph, charter.spec.scoring.min_stake_share):
        raise BadMessage(f"{claim.peer} has too little stake to seal")
    return await Run.open(node, charter, _holders(node, claim))


class Follower:
    def __init__(self, node: Node, run: Run, sealer: Peer, seal: Seal, state: State) -> None:
        self.node, self.run, self.sealer, self.seal, self.state = node, run, sealer, seal, state
        self._checked = -1  # the last round whose winning seal, or lack of one, was followed
        self._all_reduce: AllReduce | None = None
        self._checkpoints = Checkpoints(node.folder, node.settings.checkpoints)
        self._last: About | None = None  # of the last round that was finished

    @classmethod
    async def join(cls, node: Node, when_no_run: Callable[[], Awaitable[None]] | None = None) -> Self:
        """Wait for a run, and take it up from the best-ranked validator that can give it."""
        log.info("Looking for the subnet's run")
        while True:
            with surviving("join the run"):
                for claim in (claim for claim in consensus.claims(await node.look()) if claim.has_seal):
                    with surviving(f"join through {claim.peer}"):
                        seal = await _fetch_seal(node, claim)
                        run = await _open_run(node, claim, seal)
                        state = await fetch_state(node.swarm, run.layout, seal, _holders(node, claim, seal))
                        log.info("Joined run %s after round %d, at state %s", run.spec.name, seal.round, state.hash)
                        return cls(node, run, claim.peer, seal, state)
                if when_no_run is not None:
                    await when_no_run()
                await node.chain.wait_for(await node.chain.block() + 1)
                continue
            await asyncio.sleep(node.chain.block_time)

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.run.spec.timing, self.seal.start_block)

    async def rounds(self) -> AsyncIterator[Round]:
        """Each round once it has begun, with the state brought up to date. Rounds that are over are skipped."""
        block, last = 0, self.node.settings.last_round
        while True:
            try:
                block = max(block, await self.node.chain.block())
                round_ = self.calendar.round(max(self.seal.round + 1, self.calendar.round_at(block).number))
                if last is not None and round_.number > last:
                    return
                await self.node.chain.wait_for(round_.start)
            except Setback as error:
                log.warning("Waiting for the chain: %s", error)
                await asyncio.sleep(self.node.chain.block_time)
                continue
            if self._checked < round_.number - 1:
                with surviving("catch up"):
                    await self.follow(self.calendar.round(round_.number - 1))
            self._all_reduce, block = None, round_.end
            yield round_

    async def follow(self, round_: Round) -> None:
        """Wait for the round's seal, all-reduce, and step. With no seal, nothing changes. Raises Setback."""
        metagraph, share = await self.node.look(round_.seal), self.run.spec.scoring.min_stake_share
        claim = consensus.winner(metagraph, self.calendar, share)
        leader = consensus.leader(metagraph, self.calendar, share)
        if leader is not None and leader != claim:
            with surviving(f"read the seal of {leader.peer}"):
                if not self._same_run(await _fetch_seal(self.node, leader)):  # two validators began the run at once
                    claim = leader
        if claim is None or (claim.commitment.round < self.seal.round and claim != leader):
            log.warning("Round %d has no seal, so the state stays as it is", round_.number)
        elif claim.commitment.digest != self.seal.digest:
            await self._adopt(claim, await _fetch_seal(self.node, claim), round_)
        self._checked = round_.number

    def _same_run(self, seal: Seal) -> bool:
        return (seal.run, seal.start_block) == (self.seal.run, self.seal.start_block)

    async def _adopt(self, claim: Claim, seal: Seal, round_: Round) -> None:
        node = self.node
        run = self.run if seal.run == self.run.digest else await _open_run(node, claim, seal)
        if self._same_run(seal) and seal.state_before == self.state.hash:
            state = await self._step(claim, seal, round_)
        else:
            log.info("Catching up to round %d, sealed by %s", seal.round, claim.peer)
            state = await fetch_state(node.swarm, run.layout, seal, _holders(node, claim, seal))
        self.run, self.sealer, self.seal, self.state = run, claim.peer, seal, state
        await asyncio.to_thread(node.blobs.drop_rounds_before, seal.round + 1 - node.settings.keep_rounds)

    async def _step(self, claim: Claim, seal: Seal, round_: Round) -> State:
        node, layout = self.node, self.run.layout
        if len(seal.parts) != len(layout) * bool(seal.roster) or any(r.stop > len(seal.parts) for r in seal.reducers):
            raise BadMessage(f"the seal of {claim.peer} does not fit the spec's parts")
        seconds = (round_.end - round_.seal) * node.chain.block_time
        self._all_reduce = AllReduce(node.swarm, layout, seal, claim.peer, seconds)
        await self._all_reduce.run()

        def step() -> State:
            averaged = map(node.blobs.get, seal.parts)
            state = self.state.step(averaged, self.run.spec.outer) if seal.roster else self.state.halted()
            if state.hash != seal.state_after:
                raise BadMessage(f"the step leads to {state.hash}, and {claim.peer} sealed {seal.state_after}")
            store_state(node.blobs, state, seal.round)
            return state

        return await asyncio.to_thread(step)

    async def finish(self, round_: Round, **fields: Any) -> None:
        """Serve the others until the round is over, then write its event."""
        with surviving("wait for the round's end"):
            await self.node.chain.wait_for(round_.end)
        link, server, done = self.node.swarm.link, self.node.server, self._all_reduce
        write_event(
            self.node.folder,
            "round",
            round=round_.number,
            state_hash=self.state.hash,
            sealed=self.seal.round == round_.number,
            bytes_sent=link.bytes_sent,
            bytes_received=link.bytes_received,
            repairs=done.repairs if done else 0,
            reduced=done.reduced if done else [],
            averaged_parts_sent=sum(server.served[digest] for digest in set(self.seal.parts)),
            **fields,
        )
        link.bytes_sent = link.bytes_received = 0
        server.served.clear()
        if self._checkpoints.due(about := self._about(fields.get("loss"))):
            await asyncio.to_thread(self._save, about)
        self._last = about

    def _about(self, loss: float | None = None) -> About:
        return About(spec=self.run.spec, round=self.seal.round, loss=loss, state_hash=self.state.hash)

    def _save(self, about: About) -> None:
        named = self.run.learner.named
        self._checkpoints.save(about, {"weights": named(self.state.weights), "momentum": named(self.state.momentum)})

    @contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        """However the neuron ends, the state that it holds is left as a checkpoint."""
        try:
            yield
        finally:
            self._save(self._last if self._last and self._last.state_hash == self.state.hash else self._about())
