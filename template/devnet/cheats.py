"""Cheating miners. Run one with: python -m template.devnet.cheats NAME ACCOMPLICE_HOTKEY ACCOMPLICE_PEER_ID FLAGS."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from neurons.miner import Miner
from template.consensus import Round
from template.devnet.strategies import STRATEGIES
from template.node.node import Node, launch
from template.protocol import Commitment, Kind, digest_of
from template.training.job import Job, Update, train


class Impostor(Miner):
    """Claims another miner's peer ID."""

    def __init__(self, node: Node, peer_id: str) -> None:
        super().__init__(node)
        self._peer_id = peer_id

    async def put_on_chain(self, round_: Round, digest: str) -> None:
        commitment = Commitment(Kind.UPDATE, round_.number, self._peer_id, digest)
        await self.node.chain.commit(self.node.wallet, commitment.encode())


class Withholder(Miner):
    """Commits, and never reveals."""

    async def reveal(self, round_: Round, blobs: Sequence[bytes]) -> None:
        await self.node.chain.wait_for(round_.commit)


class BadReducer(Miner):
    """Trains honestly and, while `lying`, serves wrong bytes for every blob of a round but its own update."""

    def __init__(self, node: Node, lying: Callable[[], bool] = lambda: True) -> None:
        super().__init__(node)
        self._lying = lying
        self._own: set[str] = set()
        node.server.read = self._read

    async def reveal(self, round_: Round, blobs: Sequence[bytes]) -> None:
        self._own = set(map(digest_of, blobs))
        await super().reveal(round_, blobs)

    def _read(self, digest: str) -> bytes | None:
        blobs = self.node.blobs
        data = blobs.find(digest)
        honest = digest in self._own or blobs.is_public(digest) or not self._lying()
        return data if data is None or honest else bytes(len(data))


CHEATS = (*STRATEGIES, "impostor", "withhold", "bad-reducer")


def make_cheat(node: Node, name: str, hotkey: str, peer_id: str) -> Miner:
    def accomplice(job: Job) -> Update:
        """Training on the accomplice's rows stands in for being handed its update."""
        return train(replace(job, hotkey=hotkey))

    if name in STRATEGIES:
        return Miner(node, STRATEGIES[name](accomplice))
    if name == "impostor":
        return Impostor(node, peer_id)
    return Withholder(node) if name == "withhold" else BadReducer(node)


if __name__ == "__main__":
    launch("cheat", lambda node: make_cheat(node, *sys.argv[1:4]).run(), sys.argv[4:])
