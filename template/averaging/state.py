"""The state that all nodes share, and the exact outer step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from template.averaging.codecs import from_bytes, to_bytes
from template.averaging.parts import Layout
from template.protocol import StateIndex, digest_of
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
            values = from_bytes(read(digest), count * BYTES_PER_VALUE).view(torch.float32)
            weights[part], momentum[part] = values[:count], values[count:]
        return cls(layout, weights, momentum)

    def parts(self) -> Iterator[bytes]:
        for part in self.layout.ranges:
            yield to_bytes(self.weights[part]) + to_bytes(self.momentum[part])

    @cached_property
    def index(self) -> StateIndex:
        return StateIndex(parts=tuple(map(digest_of, self.parts())))

    @cached_property
    def hash(self) -> str:
        return self.index.digest

    def step(self, averaged: Iterable[bytes], outer: Outer) -> "State":
        """The state after one Nesterov step along the averaged parts."""
        weights, momentum = torch.empty_like(self.weights), torch.empty_like(self.momentum)
        for part, count, data in zip(self.layout.ranges, self.layout.counts, averaged, strict=True):
            delta = self.layout.average.decode(data, count)
            momentum[part] = self.momentum[part] * outer.momentum + delta
            weights[part] = self.weights[part] - (momentum[part] * outer.momentum + delta) * outer.lr
        return State(self.layout, weights, momentum)

    def halted(self) -> "State":
        """The state after a seal with an empty roster: the same weights, and no momentum."""
        return State.at_rest(self.layout, self.weights)
