"""The state that all nodes share, and the exact outer step."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from template.averaging.codecs import from_bytes, to_bytes
from template.averaging.parts import Layout
from template.errors import BadMessage
from template.protocol import StateIndex
from template.spec import Outer

BYTES_PER_VALUE = 8  # a weight and its momentum, both fp32


@dataclass(frozen=True, eq=False)
class State:
    """Flat fp32 weights and outer momentum, on the CPU. Never changed in place, so its hash holds."""

    layout: Layout
    weights: Tensor
    momentum: Tensor

    @classmethod
    def at_rest(cls, layout: Layout, weights: Tensor) -> Self:
        return cls(layout, weights, torch.zeros_like(weights))

    @classmethod
    def assemble(cls, layout: Layout, index: StateIndex, read: Callable[[str], bytes]) -> Self:
        weights, momentum = torch.empty(layout.size), torch.empty(layout.size)
        for part, count, digest in zip(layout.ranges, layout.counts, index.parts, strict=True):
            if len(data := read(digest)) != count * BYTES_PER_VALUE:
                raise BadMessage(f"a part of the state has {len(data)} bytes where {count * BYTES_PER_VALUE} belong")
            values = from_bytes(data, torch.float32)
            weights[part], momentum[part] = values[:count], values[count:]
        return cls(layout, weights, momentum)

    def parts(self) -> Iterator[bytes]:
        for part in self.layout.ranges:
            yield to_bytes(self.weights[part]) + to_bytes(self.momentum[part])

    @cached_property
    def index(self) -> StateIndex:
        return StateIndex(parts=tuple(map(self._digest, self.layout.ranges)))

    def _digest(self, part: slice) -> str:
        """That of the part's bytes, with no copy made of them."""
        digest = hashlib.sha256(self.weights[part].numpy().data)
        digest.update(self.momentum[part].numpy().data)
        return digest.hexdigest()

    @cached_property
    def hash(self) -> str:
        return self.index.digest

    def step(self, averaged: Iterable[bytes], outer: Outer, round_number: int) -> "State":
        """The state after one Nesterov step along that round's averaged parts."""
        weights, momentum = torch.empty_like(self.weights), torch.empty_like(self.momentum)
        layout = self.layout.at(round_number)
        for index, (part, data) in enumerate(zip(layout.ranges, averaged, strict=True)):
            delta = layout.average_part(index, data)
            torch.mul(self.momentum[part], outer.momentum, out=momentum[part]).add_(delta)
            move = torch.mul(momentum[part], outer.momentum, out=weights[part]).add_(delta).mul_(outer.lr)
            torch.sub(self.weights[part], move, out=move)
        return State(self.layout, weights, momentum)

    def halted(self) -> "State":
        """The state after a seal with an empty roster: the same weights, and no momentum."""
        return State.at_rest(self.layout, self.weights)
