"""The state that all nodes share, and the exact outer step."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from template.averaging.codecs import from_bytes, to_bytes
from template.averaging.parts import Layout, across
from template.errors import BadMessage
from template.protocol import StateIndex
from template.spec import Outer

BYTES_PER_VALUE = 8  # a weight and its momentum, both fp32


def _digest(weights: Tensor, momentum: Tensor) -> str:
    """That of a part's bytes, with no copy made of them."""
    digest = hashlib.sha256(weights.numpy().data)
    digest.update(momentum.numpy().data)
    return digest.hexdigest()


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
        return StateIndex(parts=across(lambda at: _digest(self.weights[at], self.momentum[at]), self.layout.ranges))

    @cached_property
    def hash(self) -> str:
        return self.index.digest

    def step(self, averaged: Iterable[bytes], outer: Outer, round_number: int) -> "State":
        """The state after one Nesterov step along that round's averaged parts."""
        step = Step(self, outer, round_number)
        for index, data in zip(range(len(self.layout)), averaged, strict=True):
            step.take(index, data)
        return step.state()

    def halted(self) -> "State":
        """The state after a seal with an empty roster: the same weights, and no momentum."""
        return State.at_rest(self.layout, self.weights)


class Step:
    """One Nesterov step, taken part by part as they arrive: in any order, and from any thread."""

    def __init__(self, before: State, outer: Outer, round_number: int) -> None:
        self._before, self._outer, self._layout = before, outer, before.layout.at(round_number)
        self._weights, self._momentum = torch.empty_like(before.weights), torch.empty_like(before.momentum)
        self._left = set(range(len(self._layout)))

    def take(self, index: int, data: bytes) -> None:
        """Raises BadMessage."""
        part, before, outer = self._layout.ranges[index], self._before, self._outer
        delta = self._layout.average_part(index, data)
        momentum = torch.mul(before.momentum[part], outer.momentum, out=self._momentum[part]).add_(delta)
        move = torch.mul(momentum, outer.momentum, out=self._weights[part]).add_(delta).mul_(outer.lr)
        torch.sub(before.weights[part], move, out=move)
        self._left.remove(index)

    def state(self) -> State:
        assert not self._left, "a part of the step is missing"
        return State(self._before.layout, self._weights, self._momentum)
