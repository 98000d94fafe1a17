"""Setting weights when the chain allows it, and reading them back."""

import logging

from template import consensus
from template.incentive.standings import Standings
from template.node.node import Node
from template.node.run import Run
from template.report.journal import write_event

ROUNDING = 1e-3  # the chain keeps 16 bits of each weight
log = logging.getLogger(__name__)


class WeightSetter:
    """Weights are "committed" once the chain has taken them, and "set" only once they have been read back."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._unconfirmed: list[dict[int, float]] = []

    async def update(self, run: Run, standings: Standings, *, wait: bool = False) -> None:
        """Set settled weights if they are due. With `wait`, set any as soon as they are due. Raises Setback."""
        node = self._node
        if run.charter.ends:
            standings = Standings(run=run.digest)
        elif not (standings.counted if wait else standings.settled(run.spec.scoring.window)):
            return
        if node.settings.disable_set_weights:
            return
        await node.look()
        due = node.me.weights_set_at + await node.chain.weights_interval()
        if wait or node.metagraph.block >= due:
            metagraph = await node.look(max(due, node.metagraph.block))
            weights = {uid: share for uid, share in standings.shares(consensus.miners(metagraph)).items() if share}
            if not weights:  # weight on the owner's UID is burned
                owner = metagraph.find(metagraph.owner)
                weights = {(owner or node.me).uid: 1.0}
            await node.chain.set_weights(node.wallet, weights)
            log.info("Weights committed: %s", ", ".join(f"UID {uid} {share:.3f}" for uid, share in weights.items()))
            self._unconfirmed = [*self._unconfirmed[-15:], weights]  # commit-reveal shows them an epoch later
        if self._unconfirmed:
            await self._read_back()

    async def _read_back(self) -> None:
        stored = (await self._node.chain.weights()).get(self._node.me.uid, {})
        for place, sent in reversed(list(enumerate(self._unconfirmed))):
            if all(abs(stored.get(uid, 0) - sent.get(uid, 0)) < ROUNDING for uid in stored.keys() | sent.keys()):
                log.info("Weights set: the chain shows them")
                write_event(self._node.folder, "weights", weights=stored)
                del self._unconfirmed[: place + 1]
                return
