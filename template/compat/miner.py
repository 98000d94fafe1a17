"""The miner of 0.1.0, which is built before it has joined."""

from neurons.miner import MinerLoop, join_as_miner
from template.miner.links import Links
from template.miner.receipts import Receipts
from template.miner.trainer import Trainer
from template.node.node import Node
from template.training.job import Strategy, train


class Miner(MinerLoop):
    """It has no `follower` or `trainer` until `run` has joined."""

    def __init__(self, node: Node, strategy: Strategy = train) -> None:
        self.node = node
        self.strategy = strategy
        self.links = Links(node)
        self._receipts = Receipts(node)
        self.receipts = self._receipts.latest

    async def run(self) -> None:
        self.follower = await join_as_miner(self.node)
        self.trainer = Trainer(self.follower, self.strategy)
        await super().run()
