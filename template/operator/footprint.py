"""The bytes that a run's nodes send, receive and keep, by arithmetic on its spec."""

import math
from dataclasses import dataclass

from template.averaging.parts import Layout
from template.averaging.state import BYTES_PER_VALUE
from template.consensus import is_long
from template.data.order import MIN_SHARDS
from template.data.shards import rows_in_a_shard
from template.node.anchors import step_rounds
from template.operator.requirements import PROGRESS_STATES, row_bytes, training_bytes
from template.protocol import DataIndex
from template.settings import Settings
from template.spec import Spec

USUAL = Settings.model_construct(netuid=1)
DIGEST_BYTES = 67  # in a manifest or a seal
MEMBER_BYTES = 450  # in a seal, with its line as a reducer
MESSAGE_BYTES = 1000  # a greeting, a receipt, or the rest of a manifest or a seal
REQUEST_BYTES = 200
LOGGED_RECEIPT_BYTES = 250  # compressed


@dataclass(frozen=True)
class Traffic:
    """One node's, in a usual round."""

    sent: float
    received: float


class Footprint:
    """With the settings' defaults. The validator holds the shards itself, and serves them to the miners."""

    def __init__(self, spec: Spec, data: DataIndex, layout: Layout, miners: int, members: int) -> None:
        """`members` are the miners on a round's roster."""
        self._spec = spec
        self._layout = layout
        self._miners = miners
        self._members = members
        self.update = layout.update_size
        self.average = sum(map(layout.average.size, layout.counts))
        self._manifest = MESSAGE_BYTES + DIGEST_BYTES * len(layout)
        self._seal = self._manifest + MEMBER_BYTES * members
        self._data = training_bytes(data)
        self._cache = min(self._data, USUAL.cache_mb << 20)
        shard_rows = rows_in_a_shard(data.max_length)
        shards = max(MIN_SHARDS, math.ceil(spec.inner.max_rows / shard_rows))
        self._drawn = min(self._data, shards * shard_rows * row_bytes(data))  # a stream's shards

    @property
    def exchanged(self) -> float:
        """What a miner on the roster sends in the all-reduce, and what it receives."""
        return (self.update + self.average) * (1 - 1 / self._members)

    def _cached_after(self, rounds: float) -> float:
        return min(self._cache, self._data * -math.expm1(-rounds * self._drawn / self._data))

    @property
    def shards_fetched(self) -> float:
        """By one miner in the run's middle round."""
        return self._drawn * (1 - self._cached_after(self._spec.rounds / 2) / self._data)

    @property
    def _tried(self) -> float:
        """A validator tries each reducer by asking for one part of the average."""
        return self.average / max(self._members, len(self._layout))

    def miner_traffic(self, validators: int) -> Traffic:
        talk = (self._members - 1) * (self._manifest + MESSAGE_BYTES) + 2 * len(self._layout) * REQUEST_BYTES
        revealed = validators * (self.update + self._manifest + MESSAGE_BYTES)
        sent = revealed + self._tried + self.exchanged + talk
        return Traffic(sent, self.exchanged + self.shards_fetched + self._seal + talk)

    def validator_traffic(self) -> Traffic:
        asking = self._members * len(self._layout) * REQUEST_BYTES
        sent = self._miners * (self.shards_fetched + self._seal + 2 * MESSAGE_BYTES) + asking
        received = self._members * (self.update + self._manifest + self._tried) + self._miners * MESSAGE_BYTES
        return Traffic(sent, received)

    def _disk(self, updates: int) -> float:
        """At the run's end, for a node that keeps so many whole updates of each round."""
        spec = self._spec
        steps = min(spec.rounds, step_rounds(spec, USUAL.keep_rounds))
        checkpoints = min(int(USUAL.checkpoints), math.ceil(spec.rounds / spec.save_every))
        states = checkpoints + math.ceil(steps / spec.save_every) + PROGRESS_STATES * is_long(spec.timing)
        kept = USUAL.keep_rounds * updates * self.update + steps * self.average
        return states * BYTES_PER_VALUE * self._layout.size + kept

    def miner_disk(self) -> float:
        """It keeps its own update, and its share of the others', which is about as much again."""
        return self._disk(2) + self._cached_after(self._spec.rounds)

    def validator_disk(self) -> float:
        """Without the shards."""
        best_weights = BYTES_PER_VALUE * self._layout.size / 2
        logs = min(USUAL.keep_logs_mb << 20, self._spec.rounds * self._miners * LOGGED_RECEIPT_BYTES)
        return self._disk(self._members + 1) + best_weights + logs
