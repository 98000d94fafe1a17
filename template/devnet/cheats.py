"""Cheating miners. Run one with: python -m template.devnet.cheats NAME ACCOMPLICE_HOTKEY ACCOMPLICE_PEER_ID FLAGS."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from neurons.miner import MinerLoop, join_as_miner
from template.consensus import Round
from template.devnet.strategies import STRATEGIES
from template.node.follower import Follower
from template.node.node import Node, launch
from template.protocol import Commitment, Kind, digest_of
from template.report.journal import append_lines
from template.training.job import Job, Strategy, Update, train

LIES_FILE = "lies.log"


class ImpostorLoop(MinerLoop):
    """Claims another miner's peer ID."""

    def __init__(self, follower: Follower, peer_id: str) -> None:
        super().__init__(follower)
        self._peer_id = peer_id

    async def put_on_chain(self, round_: Round, digest: str) -> None:
        commitment = Commitment(Kind.UPDATE, round_.number, self._peer_id, digest)
        await self.node.chain.commit(self.node.wallet, commitment.encode())


class WithholderLoop(MinerLoop):
    """Commits, and never reveals."""

    async def reveal(self, round_: Round, blobs: Sequence[bytes]) -> None:
        await self.node.chain.wait_for(round_.commit)


class BadReducerLoop(MinerLoop):
    """Trains honestly and, while `lying`, serves wrong bytes for every blob of a round but its own update.

    It lists each such blob in LIES_FILE.
    """

    def __init__(self, follower: Follower, lying: Callable[[], bool] = lambda: True) -> None:
        super().__init__(follower)
        self._lie_while(lying)

    def _lie_while(self, lying: Callable[[], bool]) -> None:
        self._lying = lying
        self._own: set[str] = set()
        self._writing = threading.Lock()  # blobs are read in several threads
        self.node.server.read_blobs_with(self._read)

    async def reveal(self, round_: Round, blobs: Sequence[bytes]) -> None:
        self._own = set(map(digest_of, blobs))
        await super().reveal(round_, blobs)

    def _read(self, digest: str) -> bytes | None:
        blobs = self.node.blobs
        data = blobs.find(digest)
        honest = digest in self._own or blobs.is_public(digest) or not self._lying()
        if data is None or honest or not any(data):
            return data
        with self._writing:
            append_lines(self.node.folder / LIES_FILE, [digest.encode()])
        return bytes(len(data))


CHEATS = (*STRATEGIES, "impostor", "withhold", "bad-reducer")


def cheating_strategy(name: str, accomplices_hotkey: str) -> Strategy:
    def accomplice(job: Job) -> Update:
        """Training on the accomplice's rows stands in for being handed its update."""
        return train(replace(job, hotkey=accomplices_hotkey))

    return STRATEGIES[name](accomplice)


def _cheat(follower: Follower, name: str, hotkey: str, peer_id: str) -> MinerLoop:
    if name in STRATEGIES:
        return MinerLoop(follower, cheating_strategy(name, hotkey))
    if name == "impostor":
        return ImpostorLoop(follower, peer_id)
    return WithholderLoop(follower) if name == "withhold" else BadReducerLoop(follower)


async def _live(node: Node) -> None:
    await _cheat(await join_as_miner(node), *sys.argv[1:4]).run()


if __name__ == "__main__":
    launch("cheat", _live, sys.argv[4:])
