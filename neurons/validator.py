"""The validator: tests every update, seals the round, and pays for the work that it found."""

import asyncio
import logging
import sys
from collections.abc import Sequence

from template import consensus
from template.consensus import Round
from template.errors import WaggleError
from template.node.follower import Follower
from template.node.node import Node, launch, surviving
from template.node.scorer import Scorer, Screening
from template.node.sealing import Founder, announce, seal_round
from template.node.weights import WeightSetter
from template.node.work import train_round
from template.protocol import Seal
from template.report.journal import write_event
from template.training.job import Update, train

log = logging.getLogger("neurons.validator")


class Validator:
    follower: Follower
    scorer: Scorer

    def __init__(self, node: Node) -> None:
        self.node = node
        self.weights = WeightSetter(node)

    async def run(self) -> None:
        await self.join()
        with self.follower.saving_on_exit():
            async for round_ in self.follower.rounds():
                await self.play(round_)
        await self.weights.update(self.scorer.standings, self.follower.run.spec.scoring.window, wait=True)

    async def play(self, round_: Round) -> None:
        with surviving(f"score round {round_.number}"):
            reference = await self.train_reference(round_)
            screening = await self.scorer.screen(round_, reference.delta)
            with surviving(f"seal round {round_.number}"):
                await self.seal(round_, screening)
            await asyncio.to_thread(self.scorer.settle, screening)
        with surviving(f"follow round {round_.number}"):
            await self.follower.follow(round_)  # the winning seal, which need not be this validator's
        with surviving("set weights"):
            await self.weights.update(self.scorer.standings, self.follower.run.spec.scoring.window)
        await self.follower.finish(round_, loss=await self.loss(), roster=roster(self.follower.seal, round_.number))

    async def join(self) -> None:
        node, founder = self.node, Founder(self.node)
        if not node.me.permit:
            raise WaggleError(f"UID {node.me.uid} has no validator permit. Add stake, and wait for the next epoch.")
        if not await node.publish_address():
            raise WaggleError(
                "Miners must be able to call a validator, and no public address was found. Set --axon.external_ip."
            )
        await announce(node)
        self.follower = await Follower.join(node, founder.found)
        self.scorer = Scorer(self.follower)
        inputs = {"data": node.settings.data, "model": node.settings.model}  # where an audit will find them
        facts = {name: path and str(path.resolve()) for name, path in inputs.items()} | {"hotkey": node.wallet.hotkey}
        seal = self.follower.seal
        write_event(node.folder, "join", run=seal.run, round=seal.round, loss=await self.loss(), **facts)

    async def train_reference(self, round_: Round) -> Update:
        """While the miners train, train one honest update to hold theirs against, on rows that they cannot know."""
        secret = self.node.identity.sign(f"waggle/reference/{round_.number}".encode()).hex()
        return await train_round(self.follower, round_, train, secret, self.follower.run.spec.inner.batch)

    async def seal(self, round_: Round, screening: Screening) -> None:
        share = self.follower.run.spec.scoring.min_stake_share
        if consensus.should_seal(self.node.metagraph, self.node.wallet.hotkey, round_.number, share):
            await seal_round(self.follower, round_, screening.entries, screening.judgement, self.scorer.tally)

    async def loss(self) -> float | None:
        """The held-out loss of the state that this node holds."""
        with surviving("measure the held-out loss"):
            loss = (await asyncio.to_thread(self.scorer.judge.validate, self.follower.state)).mean
            log.info("After round %d: loss %.4f, state %s", self.follower.seal.round, loss, self.follower.state.hash)
            return loss
        return None


def roster(seal: Seal, round_number: int) -> list[int]:
    return [member.peer.uid for member in seal.roster] if seal.round == round_number else []


def main(argv: Sequence[str]) -> None:
    launch("validator", lambda node: Validator(node).run(), argv)


if __name__ == "__main__":
    main(sys.argv[1:])
