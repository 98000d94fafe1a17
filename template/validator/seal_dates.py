"""How late a charter must be, to take the place of a run of which only commitments are left."""

import time

from template import consensus
from template.metagraph import Neuron
from template.node.node import Node
from template.protocol import NO_DIGEST, Commitment, Kind

FINALITY_BLOCKS = 2  # by which the finalized block is older than the newest, at least


class SealDates:
    """When each seal on the chain was committed, as nearly as this node can tell.

    A validator that gets a new peer ID commits its last seal again. That must not make the seal look any newer.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._dates: dict[str, float] = {}  # seconds since 1970, by digest
        # The run's validators may have left. Anyone can commit, so the others' word counts only up to this start.
        self._others = max((self._date(neuron) for neuron, _ in self._trained()), default=0.0)
        self.latest()

    def _trained(self) -> list[tuple[Neuron, Commitment]]:
        commitments = consensus.commitments(self._node.metagraph)
        return [(neuron, each) for neuron, each in commitments if each.round and each.digest != NO_DIGEST]

    def _date(self, neuron: Neuron) -> float:
        blocks = self._node.metagraph.block + FINALITY_BLOCKS - neuron.committed_at
        return time.time() - blocks * self._node.chain.block_time

    def latest(self) -> float:
        """Of those that the node sees now."""
        seals = [(neuron, each.digest) for neuron, each in self._trained() if each.kind is Kind.SEAL and neuron.permit]
        self._dates = {digest: self._dates.get(digest) or self._date(neuron) for neuron, digest in seals}
        return max([self._others, *self._dates.values()])
