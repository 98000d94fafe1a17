"""The cheating miners of 0.1.0, which are built before they have joined."""

from collections.abc import Callable

from template.compat.miner import Miner
from template.devnet.cheats import BadReducerLoop, ImpostorLoop, WithholderLoop, cheating_strategy
from template.devnet.strategies import STRATEGIES
from template.node.node import Node


class Impostor(Miner, ImpostorLoop):
    """Claims another miner's peer ID."""

    def __init__(self, node: Node, peer_id: str) -> None:
        super().__init__(node)
        self._peer_id = peer_id


class Withholder(Miner, WithholderLoop):
    """Commits, and never reveals."""


class BadReducer(Miner, BadReducerLoop):
    """Serves wrong bytes while `lying`."""

    def __init__(self, node: Node, lying: Callable[[], bool] = lambda: True) -> None:
        super().__init__(node)
        self._lie_while(lying)


def make_cheat(node: Node, name: str, hotkey: str, peer_id: str) -> Miner:
    if name in STRATEGIES:
        return Miner(node, cheating_strategy(name, hotkey))
    if name == "impostor":
        return Impostor(node, peer_id)
    return Withholder(node) if name == "withhold" else BadReducer(node)
