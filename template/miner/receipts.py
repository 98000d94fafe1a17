"""A miner's own receipts, from the validator whose seal it followed."""

import logging
from collections import deque

from template.chain.keys import verify
from template.errors import BadMessage
from template.node.node import Node, surviving
from template.protocol import Peer, Receipt, Seal
from template.report.journal import SCORES_FILE, append_lines
from template.swarm.client import Unavailable

log = logging.getLogger(__name__)


class Receipts:
    """A busy validator measures work until well into the next round. Its receipt is then asked for again."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.latest: deque[Receipt] = deque(maxlen=3)
        self._awaited: tuple[Peer, Seal] | None = None

    async def fetch(self, sealer: Peer, seal: Seal) -> Receipt | None:
        """That of the seal's round or, failing that, one that was late for the round before. Raises BadMessage."""
        late = None
        if self._awaited is not None:
            with surviving(f"fetch the receipt of round {self._awaited[1].round}"):
                late = await self._ask(*self._awaited)
                log.info("Receipt of round %d: weight %.3f, %s: %s", late.round, late.weight, late.verdict, late.reason)
        self._awaited = None
        try:
            return await self._ask(sealer, seal)
        except Unavailable:
            log.info("%s has no receipt for round %d yet, and will be asked again", sealer, seal.round)
            self._awaited = (sealer, seal)
            return late

    async def _ask(self, sealer: Peer, seal: Seal) -> Receipt:
        node = self._node
        receipt = await node.swarm.receipt(sealer, seal.round, node.me.uid, node.chain.block_time)
        if (receipt.verified(verify, seal.signer).round, receipt.uid) != (seal.round, node.me.uid):
            raise BadMessage(f"{sealer} sent another receipt than the one asked for")
        self.latest.append(receipt)
        append_lines(node.folder / SCORES_FILE, [receipt.encode()])
        return receipt
