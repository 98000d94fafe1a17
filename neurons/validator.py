"""The validator: tests the updates that it has time for, seals the round, and pays for the work that it found."""

import asyncio
import sys
from collections.abc import Sequence
from functools import partial
from typing import Self

from template import consensus
from template.averaging.state import State
from template.consensus import Round
from template.errors import Setback, WaggleError
from template.node.follower import Follower
from template.node.node import Node, launch, surviving
from template.node.obstacles import Cause, Waiting
from template.node.persistence import persist
from template.node.run import Run
from template.node.training_phase import progress_of
from template.node.upkeep import keeping_up
from template.protocol import Kind, Seal
from template.report.journal import write_event
from template.training.job import Update
from template.validator.chronicler import Chronicler
from template.validator.kept_reference import KeptReference
from template.validator.scorer import Scorer
from template.validator.sealing import announce, check_stake, proposing, seal_idle_round, seal_round
from template.validator.settling import Settling
from template.validator.succession import Succession
from template.validator.weights import WeightSetter

QUIET_BLOCKS = 10  # before a seal deadline, in which no weights are sent that the seal would have to wait for


async def join_as_validator(node: Node, succession: Succession) -> Follower:
    """If there is no run, and the owner's charter is at hand, it starts one."""
    if not node.me.permit:
        kinds = [commitment.kind for neuron, commitment in consensus.commitments(node.metagraph) if neuron == node.me]
        refusal = Setback if Kind.SEAL in kinds else WaggleError  # one that has validated may get its permit back
        raise refusal(f"UID {node.me.uid} has no validator permit. Add stake, and wait for the next epoch.")
    if not await node.publish_address():
        raise WaggleError(
            "Miners must be able to call a validator, and no public address was found. Set --axon.external_ip."
        )
    await announce(node)
    return await Follower.join(node, succession.found)


class ValidatorLoop:
    """A validator that has joined a run. `play` is its round."""

    def __init__(self, follower: Follower, succession: Succession) -> None:
        self.node = follower.node
        self.follower = follower
        self.succession = succession
        self.scorer = Scorer(follower)
        self.weights = WeightSetter(follower.node)
        self.settling = Settling(follower, self.scorer)
        self.chronicler = Chronicler(follower, succession.offered)

    @classmethod
    async def joined(cls, node: Node) -> Self:
        succession = Succession(node)
        validator = cls(await join_as_validator(node, succession), succession)
        await validator.note_joining()
        return validator

    async def run(self) -> None:
        await self.scorer.disclose()
        with surviving("rehearse a round"):
            await self.scorer.means()  # so that the first round does not pay for it
        with self.follower.saving_on_exit():
            async with keeping_up(self.follower, self.keep_up):
                async for round_ in self.follower.rounds():
                    await self.play(round_)
        await self.weights.update(self.follower.head.run, self.scorer.standings, wait=True)

    async def play(self, round_: Round) -> None:
        follower = self.follower
        obstacles = self.node.obstacles
        next_run = follower.head.run
        proposal = None
        await self.scorer.disclose()
        check_stake(self.node, follower.head.run.spec)
        with obstacles.meeting(Cause.CHARTER, "bring in the owner's new charter"):
            next_run = await self.succession.due(follower, round_) or next_run
        async with self.settling.by_the_end():
            with proposing(self.node):
                with obstacles.meeting(Cause.PLAYING, f"score round {round_.number}"):
                    proposal = await self.propose(round_, next_run)
                with obstacles.meeting(Cause.FOLLOWING, f"follow round {round_.number}"):
                    await follower.follow(round_, proposal=proposal)  # the winning seal need not be this validator's
            await self.scorer.disclose()
            await self.set_weights()  # which takes blocks, and does not wait for the books
        merged = roster(follower.head.seal, round_.number)
        self.node.telemetry.subnet.report_miners(
            self.scorer.receipts, merged, self.node.metagraph, self.node.wallet.hotkey
        )
        figures = await self.chronicler.figures(round_) | self.scorer.take_figures()
        await follower.finish(round_, loss=await self.loss(), roster=merged, **figures)

    async def set_weights(self) -> None:
        with self.node.obstacles.meeting(Cause.WEIGHTS, "set weights"):
            await self.weights.update(self.follower.head.run, self.scorer.standings)
            if self.weights.is_troubled:
                raise Waiting("No weights are set until that is mended")

    async def keep_up(self) -> None:
        """Within a long round. The chain stops counting a validator whose weights are older than its cutoff."""
        block = self.node.metagraph.block
        if not 0 <= self.follower.head.calendar.round_at(block).seal - block <= QUIET_BLOCKS:
            await asyncio.shield(self.node.in_background(self.set_weights()))  # the run's last weights wait for these

    async def propose(self, round_: Round, next_run: Run) -> State | None:
        """Seal the round. Returns the state after it, unless no one trains in it."""
        follower = self.follower
        head = follower.head
        if next_run.digest == head.run.digest or next_run.charter.state == "latest":  # or no state is carried over
            follower.check_current(round_)
        stalled = head.ends_at < round_.start  # then an amendment must not wait for a round that can be scored
        if next_run.digest != head.run.digest:
            await seal_idle_round(follower, round_, next_run, self.succession.first_state(next_run, head.state))
        elif head.run.charter.ends or (stalled and next_run is not head.run):
            await seal_idle_round(follower, round_, next_run, head.state.halted())
        else:
            return await self.score(round_, next_run)
        return None

    async def score(self, round_: Round, next_run: Run) -> State:
        last_tally = self.scorer.tally
        training = partial(self.train_reference, round_)
        reference = await persist(self.node, round_, round_.commit, training, Cause.PLAYING)
        screening = await self.scorer.screen(round_, reference.delta)
        self.settling.start(screening)  # what only sets pay is measured from now on, in the background
        with self.node.phases.timing("seal"), (await self.scorer.means()).publishing(self.node.chain.block_time):
            return await seal_round(self.follower, round_, next_run, screening.entries, screening.judgement, last_tally)

    async def train_reference(self, round_: Round) -> Update:
        """While the miners train, train one honest update to hold theirs against, on rows that they cannot know."""
        node = self.node
        secret = node.identity.sign(f"waggle/reference/{round_.number}".encode()).hex()
        means = await self.scorer.means()
        head = self.follower.head
        progress = await progress_of(node, head, round_, secret, round_.last_call)
        kept = KeptReference(node.folder, progress.task)
        with node.phases.timing("train"):
            if (reference := await kept.find()) is None:
                reference = await means.reference.train(node.chain, head, round_, secret, progress)
                await kept.keep(round_, reference)
        progress.discard()
        return reference

    async def note_joining(self) -> None:
        """The event tells an audit where to find the data and the model."""
        node = self.node
        seal = self.follower.head.seal
        inputs = {"data": node.settings.data, "model": node.settings.model}
        facts = {name: path and str(path.resolve()) for name, path in inputs.items()} | {"hotkey": node.wallet.hotkey}
        write_event(node.folder, "join", run=seal.run, round=seal.round, loss=await self.loss(), **facts)

    async def loss(self) -> float | None:
        """The held-out loss of the state that this node holds."""
        with self.node.obstacles.meeting(Cause.MEASURING, "measure the held-out loss"):
            self.follower.check_learner()
            return (await asyncio.to_thread(self.scorer.judge.validate, self.follower.head.state)).mean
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
