"""The validator: tests the updates that it has time for, seals the round, and pays for the work that it found."""

import asyncio
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from template import consensus
from template.averaging.state import State
from template.consensus import Round
from template.errors import Setback, WaggleError
from template.node.follower import Follower
from template.node.health import Cause, Waiting, surviving
from template.node.node import Node, launch
from template.node.run import Run
from template.protocol import Kind, Receipt, Seal, Tally, Verdict
from template.report.journal import write_event
from template.scoring.judge import Decision, settle
from template.scoring.measure import Measurer, RoundInputs
from template.scoring.standings import Standings
from template.storage.blobs import round_shelf
from template.training.job import Update
from template.validator.books import Bookkeeper
from template.validator.budget import BlockClock, Budget
from template.validator.charters import Charters
from template.validator.disclosure import Moment
from template.validator.fetch import Fetcher, UpdateReader
from template.validator.held_out import HeldOutRows
from template.validator.public_feed import PublicFeed
from template.validator.round import Blame, Reach, Resources, Screening, Tested
from template.validator.seal import Sealer
from template.validator.weights import WeightSetter

QUIET_BLOCKS = 10  # before a seal deadline, in which no weights are sent that the seal would have to wait for
TOO_LATE = "this validator came to the round too late, so no miner's standing changes"
log = logging.getLogger("neurons.validator")


async def join_as_validator(node: Node, sealer: Sealer, charters: Charters) -> Follower:
    """If there is no run, and the owner's charter is at hand, it starts one."""
    if not node.view.me.permit:
        kinds = [
            commitment.kind
            for neuron, commitment in consensus.commitments(node.view.metagraph)
            if neuron == node.view.me
        ]
        refusal = Setback if Kind.SEAL in kinds else WaggleError  # one that has validated may get its permit back
        raise refusal(f"UID {node.view.me.uid} has no validator permit. Add stake, and wait for the next epoch.")
    if not await node.publish_address():
        raise WaggleError(
            "Miners must be able to call a validator, and no public address was found. Set --axon.external_ip."
        )
    await sealer.announce()
    return await Follower.join(node, charters.found)


class ValidatorLoop:
    """A validator that has joined a run. `play` is its round, and `score` takes the updates through it."""

    def __init__(self, follower: Follower, sealer: Sealer, charters: Charters) -> None:
        self.node = node = follower.node
        self.follower = follower
        self.sealer = sealer
        self.charters = charters
        run = follower.head.run.digest
        self.bookkeeper = Bookkeeper(node.folder, node.wallet, node.blobs, node.server, node.publish, run)
        self.weights = WeightSetter(node.view, node.telemetry, node.folder, disabled=node.settings.disable_set_weights)
        bucket = node.mirror.url if node.mirror else None
        self.feed = PublicFeed(lambda: follower.head, charters.offered, node.chain, node.blobs, node.folder, bucket)
        self.feed.open(node.server, node.settings.share_mbps)
        self.held_out = HeldOutRows(node, lambda: follower.head.run)
        self._resources: Resources | None = None
        self._settling: asyncio.Task[None] | None = None  # the round's one background task, which uses the learner
        self._blame = Blame()
        self._figures: dict[str, Any] = {}  # for the round's event
        follower.before_a_new_learner(self.wait_for_books)

    @classmethod
    async def joined(cls, node: Node) -> Self:
        node.telemetry.subnet.watch_weights(lambda: node.view.metagraph, node.wallet.hotkey)
        sealer = Sealer(node.view, node.swarm, node.health, node.publish)
        charters = Charters(node, sealer)
        validator = cls(await join_as_validator(node, sealer, charters), sealer, charters)
        await validator.note_joining()
        return validator

    async def run(self) -> None:
        await self.disclose()
        with surviving("rehearse a round"):
            await self.resources()  # so that the first round does not pay for it
        with self.follower.saving_on_exit():
            async with self.follower.keeping_up(self.keep_up):
                async for round_ in self.follower.rounds():
                    await self.play(round_)
        await self.weights.update(self.follower.head.run, self.standings, wait=True)

    async def play(self, round_: Round) -> None:
        follower = self.follower
        health = self.node.health
        next_run = follower.head.run
        proposal = None
        self._figures = {}
        self.sealer.check_stake(follower.head.run.spec)
        with health.reporting(Cause.CHARTER, "bring in the owner's new charter"):
            next_run = await self.charters.due(follower.head, round_) or next_run
        try:
            with self.sealer.proposing():
                with health.reporting(Cause.PLAYING, f"score round {round_.number}"):
                    proposal = await self.propose(round_, next_run)
                with health.reporting(Cause.FOLLOWING, f"follow round {round_.number}"):
                    await follower.follow(round_, proposal=proposal)  # the winning seal need not be this validator's
            await self.disclose()
            await self.set_weights()  # by the last standings that were counted, which may lack this round
            await self.wait_for_books()
        finally:
            await self.stop_settling()
        await self.report(round_)

    async def propose(self, round_: Round, next_run: Run) -> State | None:
        """Seal the round. Returns the state after it, unless no one trains in it."""
        follower = self.follower
        head = follower.head
        if next_run.digest == head.run.digest or next_run.charter.state == "latest":  # or no state is carried over
            follower.check_current(round_)
        stalled = head.ends_at < round_.start  # then an amendment must not wait for a round that can be scored
        if next_run.digest != head.run.digest:
            await self.sealer.seal_idle_round(head, round_, next_run, self.charters.first_state(next_run, head.state))
        elif head.run.charter.ends or (stalled and next_run is not head.run):
            await self.sealer.seal_idle_round(head, round_, next_run, head.state.halted())
        else:
            return await self.score(round_, next_run)
        return None

    async def score(self, round_: Round, next_run: Run) -> State:
        """Collect, measure, decide, seal and settle. Returns the state that it has sealed. Raises Setback."""
        node = self.node
        resources = await self.resources()
        last_tally = self.bookkeeper.books.tally
        training = partial(self.train_reference, round_)
        reference = await node.view.retry_until(round_, round_.commit, training, Cause.PLAYING)
        held_out = await node.view.retry_until(round_, round_.commit, self.held_out.check, Cause.PLAYING)

        screening, tally = await self.collect(round_, reference, resources)
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(screening.close)
            tested = await self.measure(round_, screening, resources)
            with node.phases.timing("screen"):
                decision = await screening.decide(tested.entries, resources.run.spec, held_out)
            on_failure.pop_all()

        self.feed.note_proposal(decision.state.hash, decision.loss)
        # What only sets pay is measured while the seal is committed and followed.
        self._settling = asyncio.create_task(self.settle(screening, tested, decision, tally, resources))
        with node.phases.timing("seal"), resources.costs.timing_the_seal(node.chain.block_time):
            last = last_tally.digest if last_tally else None
            return await self.sealer.seal_round(self.follower.head, round_, next_run, tested.entries, decision, last)

    async def train_reference(self, round_: Round) -> Update:
        """While the miners train, train one honest update to hold theirs against, on rows that they cannot know."""
        node = self.node
        secret = node.identity.sign(f"waggle/reference/{round_.number}".encode()).hex()
        resources = await self.resources()
        with node.phases.timing("train"):
            return await resources.reference.find_or_train(node.chain, node.saving, self.follower.head, round_, secret)

    async def collect(self, round_: Round, reference: Update, resources: Resources) -> tuple[Screening, Tally]:
        """Read the commitments at their deadline, and start to fetch the updates. The tally has no outcome yet."""
        node = self.node
        run = resources.run
        state = self.follower.head.state
        parts = await asyncio.to_thread(run.layout.at(round_.number).encode_update, reference.delta)
        digests = await asyncio.to_thread(lambda: tuple(node.blobs.put(p, round_shelf(round_.number)) for p in parts))

        await node.view.wait_within(round_, round_.commit - 1)  # the clock must see the deadline itself arrive
        clock = await BlockClock.waiting_for(node.chain, round_.commit)
        miners = consensus.miners(await node.view.look(round_.commit))
        standings = self.standings.following(miners)
        if await node.chain.block() >= round_.last_call or standings.round >= round_.number:
            raise Setback(TOO_LATE)
        if round_.was_hidden(node.chain.seen_late):
            raise Setback("the chain's finality jumped over the miners' time, so no miner's standing changes")
        tally = await self.begin_tally(round_, digests)

        inputs = RoundInputs(round_.number, state, miners, parts, tally.seed, standings)
        measurer = await asyncio.to_thread(Measurer, run.learner, run.dataset, inputs)
        reader = UpdateReader(node.swarm, run, state.hash, round_, tally.rows_hash, node.chain.block_time)
        fetcher = Fetcher(reader, resources.downlink, miners, standings, tally.deadline_hash)
        budget = Budget(resources.costs, clock, round_, measurer.lanes)
        return Screening(inputs, fetcher, measurer, budget, resources.disk.room(run.layout)), tally

    async def begin_tally(self, round_: Round, reference: tuple[str, ...]) -> Tally:
        node = self.node
        head = self.follower.head
        rows_hash, deadline_hash = [await node.chain.block_hash(b) for b in (round_.rows_block, round_.commit)]
        return Tally(
            signer=node.wallet.hotkey,
            run=head.run.digest,
            charter=head.run.charter.digest,
            round=round_.number,
            base=head.state.hash,
            rows_hash=rows_hash,
            deadline_hash=deadline_hash,
            peer_id=node.swarm.peer_id,
            # No miner can know this seed before it reveals, and anyone can check it afterwards.
            seed=node.identity.sign(Tally.seeding(deadline_hash)).hex(),
            reference=reference,
            reference_gain=(0.0, 0.0),
            receipts={},
        )

    async def measure(self, round_: Round, screening: Screening, resources: Resources) -> Tested:
        """Test updates until the cut-off. Raises Setback if this validator should leave the round to another."""
        node = self.node
        spec = resources.run.spec
        began = time.monotonic()
        await screening.measure()
        node.phases.add("reveal", screening.waited)
        node.phases.add("screen", time.monotonic() - began - screening.waited)
        if await node.chain.block() >= round_.seal:  # it was frozen, and the miners were not slow
            raise Setback(TOO_LATE)

        capacity = resources.capacity(round_, node.chain.block_time)
        link_rate = None if capacity.link is None else resources.downlink.rate
        self._figures = {"offered": screening.offered, "tested": screening.tested, "link_rate": link_rate}
        self._figures |= capacity.fields
        log.info(
            "Round %d: tested %d of %d. This validator %s", round_.number, screening.tested, screening.offered, capacity
        )

        entries = screening.entries(capacity.skip_reason)
        reach, excused = self._blame.at_the_cut_off(entries, screening.inputs.standings, spec.scoring.window)
        if reach is Reach.CUT_OFF:
            raise Setback("this validator reached too few miners, so it seals and counts nothing. Check its link")
        if not screening.tested and any(entry.verdict is Verdict.SKIPPED for entry in entries.values()):
            raise Setback("no update came in time to be tested, so this validator seals and counts nothing")
        may_seal = consensus.may_seal(node.view.metagraph, spec, node.wallet.hotkey, newcomer=node.wallet.hotkey)
        return Tested(excused, reach, capacity.skip_reason, may_seal)

    async def settle(
        self, screening: Screening, tested: Tested, decision: Decision, tally: Tally, resources: Resources
    ) -> None:
        """Measure what is left. Then sign, log and serve a receipt for every miner, and keep the new standings."""
        inputs = screening.inputs
        spec = resources.run.spec
        with surviving(f"count round {tally.round}"):
            with self.node.phases.timing("work"):
                try:
                    await screening.measure_the_rest()
                    entries = screening.entries(tested.skip_reason)
                finally:
                    await screening.close()
                entries = self._blame.at_the_end(entries, tested, inputs.standings, spec.scoring.window)
                measured = screening.measured(entries)
                settlement = await asyncio.to_thread(settle, inputs, measured, spec, decision, may_seal=tested.may_seal)
            with resources.costs.closing.timing():
                await self.bookkeeper.enter(list(entries.values()), settlement, tally, spec.scoring.receipt_delay)
            paid = [(receipt.norm, receipt.weight) for receipt in self.bookkeeper.books.receipts]
            resources.reference.stretch.learn(screening.measurer.reference_norm, paid)
            await self.disclose()

    async def wait_for_books(self) -> None:
        """Wait until the round has been settled."""
        if self._settling is not None:
            await self._settling

    async def stop_settling(self) -> None:
        if self._settling is not None and self._settling.cancel():
            await asyncio.wait([self._settling])
        self._settling = None

    async def set_weights(self) -> None:
        with self.node.health.reporting(Cause.WEIGHTS, "set weights"):
            await self.weights.update(self.follower.head.run, self.standings)
            if self.weights.is_troubled:
                raise Waiting("No weights are set until that is mended")

    async def keep_up(self) -> None:
        """Set weights between deadlines, as the chain stops counting those that are older than its cutoff."""
        block = self.node.view.metagraph.block
        if not 0 <= self.follower.head.calendar.round_at(block).seal - block <= QUIET_BLOCKS:
            await asyncio.shield(self.node.in_background(self.set_weights()))  # the run's last weights wait for these
            await self.disclose()

    async def report(self, round_: Round) -> None:
        """Write the round's metrics and its event, once it has ended."""
        node = self.node
        merged = roster(self.follower.head.seal, round_.number)
        node.telemetry.subnet.report_miners(self.receipts, merged, node.view.metagraph)
        figures = await self.feed.figures(round_) | self._figures
        await self.follower.finish(round_, loss=await self.loss(), roster=merged, **figures)

    @property
    def standings(self) -> Standings:
        return self.bookkeeper.standings(self.follower.head.run.digest)

    @property
    def receipts(self) -> list[Receipt]:
        """The receipts of the last round that was counted, unless its run is over."""
        run = self.follower.head.run
        return [] if run.charter.ends else [r for r in self.bookkeeper.books.receipts if r.run == run.digest]

    async def resources(self) -> Resources:
        """The first call under each charter times this machine, on a made-up update."""
        head = self.follower.head
        if self._resources is None or self._resources.run is not head.run:
            self._resources = await asyncio.to_thread(Resources.timed, head.run, head.state, self.node.folder)
            log.info("This validator %s", self._resources.capacity(head.calendar.round(0), self.node.chain.block_time))
        return self._resources

    async def disclose(self) -> None:
        """Make public the receipts that need be private no longer."""
        node = self.node
        head = self.follower.head
        with surviving("make receipts public"):
            rules = await self.weights.current_rules()
            block = node.chain.last_seen
            window = head.run.spec.scoring.window * head.run.spec.timing.blocks
            now = Moment(block, head.calendar.last_deadline_by(block), rules, node.view.me.weights_set_at, window)
            await self.bookkeeper.disclosure.open_what_is_due(now)

    async def note_joining(self) -> None:
        """The event tells an audit where to find the data and the model."""
        node = self.node
        seal = self.follower.head.seal
        inputs = {"data": node.settings.data, "model": node.settings.model}
        facts = {name: path and str(path.resolve()) for name, path in inputs.items()} | {"hotkey": node.wallet.hotkey}
        write_event(node.folder, "join", run=seal.run, round=seal.round, loss=await self.loss(), **facts)

    async def loss(self) -> float | None:
        """The held-out loss of the state that this node holds. None while it lacks the rows."""
        with self.node.health.reporting(Cause.MEASURING, "measure the held-out loss"):
            self.follower.check_learner()
            if (held_out := await self.held_out.measure()) is not None:
                return (await asyncio.to_thread(held_out.losses, self.follower.head.state)).mean
        return None


def roster(seal: Seal, round_number: int) -> list[int]:
    return [member.peer.uid for member in seal.roster] if seal.round == round_number else []


def main(argv: Sequence[str]) -> None:
    async def live(node: Node) -> None:
        validator = await ValidatorLoop.joined(node)
        await validator.run()

    launch("validator", live, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
