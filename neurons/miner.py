"""The miner: trains on its own rows, commits to its update, and averages with the others."""

import asyncio
import logging
import sys
from collections.abc import Sequence
from functools import partial
from typing import Self

from template.consensus import Round
from template.errors import Setback, WaggleError
from template.metagraph import Metagraph
from template.miner.pacing import last_try
from template.miner.proof import Proof
from template.miner.receipts import Receipts
from template.miner.trainer import Trainer
from template.miner.upload import Upload, pack_update
from template.node.follower import Follower
from template.node.health import Cause
from template.node.node import Node, launch
from template.protocol import NO_DIGEST, Commitment, Kind, Receipt, digest_of
from template.tasks import both, first, together
from template.training.job import Strategy, Update, train

log = logging.getLogger("neurons.miner")


def _upload_of(node: Node) -> Upload:
    return Upload(node.view, node.swarm, node.server, node.folder, node.publish)


async def join_as_miner(node: Node) -> Follower:
    node.in_background(_upload_of(node).serve_kept_when_due())
    if not await node.publish_address():
        log.warning("No public address was found, so this miner only calls out. Set --axon.external_ip to reduce.")
    return await Follower.join(node)


class MinerLoop:
    """A miner that has joined a run. `play` is its round."""

    def __init__(self, follower: Follower, strategy: Strategy = train) -> None:
        self.node = node = follower.node
        self.follower = follower
        self.trainer = Trainer(node.chain, lambda: follower.head, strategy, node.saving)
        follower.before_a_new_learner(self.trainer.stop_ahead)
        self.upload = _upload_of(node)
        self._receipts = Receipts(node.view, node.swarm, node.folder)
        self.receipts = self._receipts.latest
        self.proof = Proof()

    @classmethod
    async def joined(cls, node: Node, strategy: Strategy = train) -> Self:
        return cls(await join_as_miner(node), strategy)

    async def run(self) -> None:
        most = self.follower.head.run.spec.inner.max_batch
        if (batch := self.node.settings.batch) and batch > most and not self.node.settings.auxiliary:
            raise WaggleError(f"--neuron.batch is {batch}, and the run allows {most}. Lower it.")
        if not self.node.settings.auxiliary:
            await self.trainer.pacer()  # so that the first round does not pay for the timing
        with self.follower.saving_on_exit():
            async with self.follower.keeping_up(self.greet_validators):
                async for round_ in self.follower.rounds():
                    await self.play(round_)

    async def play(self, round_: Round) -> None:
        run = self.follower.head.run
        health = self.node.health
        update = None
        receipt = None
        with health.reporting(Cause.PLAYING, f"take part in round {round_.number}"):
            await self.check_in()
            self.follower.check_current(round_)
            if self.node.settings.auxiliary:
                await self.offer_to_reduce(round_)
            elif kept := await self.upload.kept(round_, self.follower.head):  # from before a restart
                await self.commit_again(round_, kept)
                await self.reveal(round_, kept)
            elif not run.charter.ends:
                update = await self.train(round_)
                await self.trainer.go_on(update, self.fixed_batch)  # with the next round's rows, in the background
                blobs = await self.commit(round_, update)
                await self.reveal(round_, blobs)
        with health.reporting(Cause.FOLLOWING, f"follow round {round_.number}"):
            async with self.upload.before_the_seal(run, self.follower.head.seal, round_):
                await self.node.view.wait_within(round_, round_.seal)
            await self.follower.follow(round_)  # all-reduces and steps
            if run.digest == self.follower.head.run.digest and not run.charter.ends:
                receipt = await self.fetch_receipt(round_)
        paid = {}
        if receipt is not None:
            self.follow_proof(receipt)
            paid = receipt.model_dump(mode="json", include={"verdict", "reason", "weight"})
            paid["receipt_round"] = receipt.round
        trained = {"train_loss": update and update.loss, "busy_share": update and self.trainer.busy_share}
        await self.follower.finish(round_, **trained, **paid)

    async def check_in(self) -> None:
        """Raises Setback while the hotkey has no UID."""
        if not self.node.view.is_registered:
            last = "; ".join(f"round {r.round}, weight {r.weight:.3f}, {r.reason}" for r in self.receipts) or "none"
            raise Setback(f"the hotkey has been deregistered, and waits to be registered again. Last receipts: {last}")

    async def greet_validators(self) -> None:
        """Greet the validators, who need this node's binding and, behind NAT, a connection to call back on."""
        node = self.node
        await together(node.swarm.greet(peer, node.chain.block_time / 2) for peer in node.view.validator_peers())

    async def offer_to_reduce(self, round_: Round) -> None:
        offer = Commitment(Kind.AUXILIARY, round_.number, self.node.swarm.peer_id, NO_DIGEST)
        await together([self.node.chain.commit(self.node.wallet, offer.encode()), self.greet_validators()])

    def follow_proof(self, receipt: Receipt) -> None:
        """Holding back idles the card, which is worth it only where an unpaid miner can be evicted."""
        size = self.follower.head.run.spec.inner.size_of(receipt.rows or 0)
        is_full = len(self.node.view.metagraph.neurons) >= self.node.view.metagraph.seats
        self.proof.note(proven=receipt.proven, tested_size=size if is_full and receipt.work is not None else 0)
        if self.proof.holds_back and not self.node.settings.batch:
            log.info("Taking a stock miner's batch for now, which proves its work sooner than a large one")

    @property
    def fixed_batch(self) -> int | None:
        """The operator's, within the run's limit, which the owner can lower. Or a stock miner's, until it is proven."""
        inner = self.follower.head.run.spec.inner
        if batch := self.node.settings.batch:
            return min(batch, inner.max_batch)
        return inner.batch if self.proof.holds_back else None

    async def train(self, round_: Round) -> Update:
        node = self.node
        receipt = self.receipts[-1] if self.receipts else None
        with node.phases.timing("train"):
            training = partial(self.trainer.train, round_, node.wallet.hotkey, self.fixed_batch, receipt)
            return await node.view.retry_until(round_, last_try(round_), training, Cause.PLAYING)

    async def commit(self, round_: Round, update: Update) -> list[bytes]:
        """Commit to the update on chain, and return its blobs, which are not served yet."""
        node = self.node
        run = self.follower.head.run
        about = {"run": run.digest, "peer_id": node.swarm.peer_id, "base": self.follower.head.state.hash}
        with node.phases.timing("commit"), self.trainer.committing():
            packing = asyncio.to_thread(pack_update, update, run.layout, node.wallet, number=round_.number, **about)
            blobs, _ = await both(packing, self.greet_validators())
            await self.upload.keep(round_, blobs)
            failure = await self.send_commitment(round_, digest_of(blobs[0]))
        await self.check_landed(round_, digest_of(blobs[0]), failure)
        return blobs

    async def commit_again(self, round_: Round, blobs: Sequence[bytes]) -> None:
        """Commit to a kept update, unless the chain shows that commitment or it would come too late."""
        digest = digest_of(blobs[0])
        metagraph = await self.node.view.look()
        if not self.is_committed(metagraph, round_, digest) and metagraph.block <= round_.stop:
            await self.check_landed(round_, digest, await self.send_commitment(round_, digest))

    async def send_commitment(self, round_: Round, digest: str) -> Setback | None:
        """Returns what went wrong, if the chain has not confirmed it by the deadline. It may have landed even so."""

        async def send() -> Setback | None:
            try:
                await self.node.view.retry_until(round_, round_.stop, partial(self.put_on_chain, round_, digest))
            except Setback as failure:
                return failure
            return None

        async def give_up() -> Setback:
            async with self.node.chain.deadline(round_.commit) as passed:
                await passed.wait()
            return Setback("its commitment was not on chain by the deadline")

        return await first(send(), give_up())

    async def check_landed(self, round_: Round, digest: str, failure: Setback | None) -> None:
        """Raises the failure to send a commitment, unless the chain shows that commitment at the deadline."""
        if failure is not None:
            view = self.node.view
            metagraph = await view.retry_until(round_, round_.reveal, partial(view.look, round_.commit))
            if not self.is_committed(metagraph, round_, digest):
                raise failure

    def is_committed(self, metagraph: Metagraph, round_: Round, digest: str) -> bool:
        me = metagraph.find(self.node.wallet.hotkey)
        wanted = Commitment(Kind.UPDATE, round_.number, self.node.swarm.peer_id, digest)
        return me is not None and me.commitment == wanted.encode()

    async def put_on_chain(self, round_: Round, digest: str) -> None:
        commitment = Commitment(Kind.UPDATE, round_.number, self.node.swarm.peer_id, digest)
        await self.node.chain.commit(self.node.wallet, commitment.encode())

    async def reveal(self, round_: Round, blobs: Sequence[bytes]) -> None:
        """Serve the update once the commit deadline is final, when no one can copy it into this round."""
        await self.node.view.wait_within(round_, round_.commit)
        await self.upload.serve(round_, blobs)
        await self.greet_validators()  # either side may have restarted since the commitment

    async def fetch_receipt(self, round_: Round) -> Receipt | None:
        node = self.node
        seal = self.follower.head.seal
        sealer = self.follower.head.sealer
        if seal.round != round_.number:
            return None
        if node.view.me.address and any(m.peer.uid == node.view.me.uid and not m.peer.address for m in seal.roster):
            log.warning(
                "%s found %s closed, so this miner only calls out. Open or map that port.", sealer, node.view.me.address
            )
        return await self._receipts.fetch(sealer, seal)


def main(argv: Sequence[str], strategy: Strategy = train) -> None:
    async def live(node: Node) -> None:
        miner = await MinerLoop.joined(node, strategy)
        await miner.run()

    launch("miner", live, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
