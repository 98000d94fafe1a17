"""The validator of 0.1.0, which is built before it has joined."""

from neurons.validator import ValidatorLoop, join_as_validator
from template.miner.trainer import Trainer
from template.node.node import Node
from template.training.job import train
from template.validator.chronicler import Chronicler
from template.validator.scorer import Scorer
from template.validator.settling import Settling
from template.validator.succession import Succession
from template.validator.weights import WeightSetter


class Validator(ValidatorLoop):
    """It has no `follower`, `scorer` or `trainer` until `join` has run."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.weights = WeightSetter(node)
        self.succession = Succession(node)

    async def join(self) -> None:
        self.follower = await join_as_validator(self.node, self.succession)
        self.scorer = Scorer(self.follower)
        self.settling = Settling(self.follower, self.scorer)
        self.chronicler = Chronicler(self.follower, self.succession.offered)
        self.trainer = Trainer(self.follower, train)
        await self.note_joining()

    async def run(self) -> None:
        await self.join()
        await super().run()
