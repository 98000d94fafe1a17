"""The validator: tests every update, seals the round, and pays for the work that it found."""

import asyncio
import sys
from collections.abc import Sequence

from template.consensus import Round
from template.errors import WaggleError
from template.node.follower import Follower
from template.node.node import Node, launch, surviving
from template.node.run import Run
from template.node.scorer import Scorer
from template.node.sealing import announce, seal_idle_round, seal_round
from template.node.succession import Succession
from template.node.weights import WeightSetter
from template.node.work import Trainer
from template.protocol import Seal
from template.report.journal import write_event
from template.training.job import Update, train


class Validator:
    follower: Follower
    scorer: Scorer
    trainer: Trainer

    def __init__(self, node: Node) -> None:
        self.node, self.weights, self.succession = node, WeightSetter(node), Succession(node)

    async def run(self) -> None:
        await self.join()
        with self.follower.saving_on_exit():
            async for round_ in self.follower.rounds():
                await self.play(round_)
        await self.weights.update(self.follower.run, self.scorer.standings, wait=True)

    async def play(self, round_: Round) -> None:
        follower, next_run = self.follower, self.follower.run
        with surviving("bring in the owner's new charter"):
            next_run = await self.succession.due(follower, round_) or next_run
        with surviving(f"score round {round_.number}"):
            follower.check_current(round_)
            if next_run.digest != follower.run.digest:
                await seal_idle_round(follower, round_, next_run, self.succession.first_state(next_run, follower.state))
            elif follower.run.charter.ends:
                await seal_idle_round(follower, round_, next_run, follower.state.halted())
            else:
                await self.score(round_, next_run)
        with surviving(f"follow round {round_.number}"):
            await follower.follow(round_)  # the winning seal, which need not be this validator's
        with surviving("set weights"):
            await self.weights.update(follower.run, self.scorer.standings)
        await follower.finish(round_, loss=await self.loss(), roster=roster(follower.seal, round_.number))

    async def score(self, round_: Round, next_run: Run) -> None:
        reference = await self.train_reference(round_)
        screening, tally = await self.scorer.screen(round_, reference.delta), self.scorer.tally
        await self.scorer.settle(screening)
        with self.node.phases.timing("seal"):
            await seal_round(self.follower, round_, next_run, screening.entries, screening.judgement, tally)

    async def join(self) -> None:
        node = self.node
        if not node.me.permit:
            raise WaggleError(f"UID {node.me.uid} has no validator permit. Add stake, and wait for the next epoch.")
        if not await node.publish_address():
            raise WaggleError(
                "Miners must be able to call a validator, and no public address was found. Set --axon.external_ip."
            )
        await announce(node)
        self.follower = await Follower.join(node, self.succession.found)
        self.scorer, self.trainer = Scorer(self.follower), Trainer(self.follower, train)
        inputs = {"data": node.settings.data, "model": node.settings.model}  # where an audit will find them
        facts = {name: path and str(path.resolve()) for name, path in inputs.items()} | {"hotkey": node.wallet.hotkey}
        seal = self.follower.seal
        write_event(node.folder, "join", run=seal.run, round=seal.round, loss=await self.loss(), **facts)

    async def train_reference(self, round_: Round) -> Update:
        """While the miners train, train one honest update to hold theirs against, on rows that they cannot know."""
        secret = self.node.identity.sign(f"waggle/reference/{round_.number}".encode()).hex()
        with self.node.phases.timing("train"):
            return await self.trainer.train(round_, secret, self.follower.run.spec.inner.batch)

    async def loss(self) -> float | None:
        """The held-out loss of the state that this node holds."""
        with surviving("measure the held-out loss"):
            return (await asyncio.to_thread(self.scorer.judge.validate, self.follower.state)).mean
        return None


def roster(seal: Seal, round_number: int) -> list[int]:
    return [member.peer.uid for member in seal.roster] if seal.round == round_number else []


def main(argv: Sequence[str]) -> None:
    launch("validator", lambda node: Validator(node).run(), argv)


if __name__ == "__main__":
    main(sys.argv[1:])
