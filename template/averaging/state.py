"""The state that all nodes share, and the exact outer step."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from template.averaging.codecs import from_bytes, to_bytes
from template.averaging.parts import Layout, across
from template.averaging.workspace import CPU
from template.errors import BadMessage
from template.protocol import StateIndex
from template.spec import Outer

BYTES_PER_VALUE = 8  # a weight and its momentum, both fp32
T = TypeVar("T")


def _digest(weights: Tensor, momentum: Tensor) -> str:
    """That of a part's bytes, with no copy made of them."""
    digest = hashlib.sha256(weights.numpy().data)
    digest.update(momentum.numpy().data)
    return digest.hexdigest()


def _part_bytes(weights: Tensor, momentum: Tensor) -> bytes:
    return to_bytes(weights) + to_bytes(momentum)


Vectors = tuple[Tensor, Tensor]  # weights and momentum


class _Lazy(Generic[T]):
    """Something about a state that is worked out once, by the step that made it or when it is first needed."""

    def __init__(self) -> None:
        self._value: T | None = None

    def get(self, work_out: Callable[[], T]) -> T:
        if self._value is None:
            self._value = work_out()
        return self._value

    def forget(self) -> None:
        self._value = None


@dataclass(frozen=True, eq=False)
class State:
    """Flat fp32 weights and outer momentum. Never changed in place, so its hash holds.

    They lie on the CPU, where they are hashed, served and saved. The layout's workspace keeps a copy to work on.
    """

    layout: Layout
    weights: Tensor
    momentum: Tensor
    _index: _Lazy[StateIndex] = field(default_factory=_Lazy, init=False, repr=False)
    _on_device: _Lazy[Vectors] = field(default_factory=_Lazy, init=False, repr=False)

    @classmethod
    def at_rest(cls, layout: Layout, weights: Tensor) -> Self:
        return cls(layout, weights, torch.zeros_like(weights))

    @classmethod
    def assemble(cls, layout: Layout, index: StateIndex, read: Callable[[str], bytes]) -> Self:
        weights = torch.empty(layout.size)
        momentum = torch.empty(layout.size)
        for part, count, digest in zip(layout.ranges, layout.counts, index.parts, strict=True):
            if len(data := read(digest)) != count * BYTES_PER_VALUE:
                raise BadMessage(f"a part of the state has {len(data)} bytes where {count * BYTES_PER_VALUE} belong")
            values = from_bytes(data, torch.float32)
            weights[part] = values[:count]
            momentum[part] = values[count:]
        return cls(layout, weights, momentum)

    def part_readers(self) -> list[Callable[[], bytes]]:
        """For each part, a function that gives its bytes. They keep no memory on the device alive."""
        return [partial(_part_bytes, self.weights[part], self.momentum[part]) for part in self.layout.ranges]

    def parts(self) -> Iterator[bytes]:
        return (read() for read in self.part_readers())

    def in_workspace(self) -> Vectors:
        """The weights and momentum where the layout works. They go to a device once, and stay there."""

        def on(device: torch.device) -> Vectors:
            if device == CPU:
                self.leave_device()
                return self.weights, self.momentum
            return self._on_device.get(lambda: (self.weights.to(device), self.momentum.to(device)))

        return self.layout.workspace.attempt(on)

    def leave_device(self) -> None:
        """Give up the workspace's copy. It is made again if it is needed."""
        self._on_device.forget()

    @property
    def index(self) -> StateIndex:
        def hash_part(at: slice) -> str:
            return _digest(self.weights[at], self.momentum[at])

        return self._index.get(lambda: StateIndex(parts=across(hash_part, self.layout.ranges, hashing=True)))

    @cached_property
    def hash(self) -> str:
        return self.index.digest

    def step(self, averaged: Iterable[bytes], outer: Outer, round_number: int) -> "State":
        """The state after one Nesterov step along that round's averaged parts."""
        step = Step(self, outer, round_number)
        across(lambda part: step.take(*part), zip(range(len(self.layout)), averaged, strict=True))
        return step.state()

    def halted(self) -> "State":
        """The state after a seal with an empty roster: the same weights, and no momentum."""
        return State.at_rest(self.layout, self.weights)


class Step:
    """One Nesterov step, taken part by part as they arrive: in any order, and from any thread.

    Each part is hashed as soon as it has been stepped, while others are on their way or on the device.
    """

    def __init__(self, before: State, outer: Outer, round_number: int) -> None:
        self._before = before
        self._outer = outer
        self._layout = before.layout.at(round_number)
        self._after = State(before.layout, torch.empty_like(before.weights), torch.empty_like(before.momentum))
        self._digests: dict[int, str] = {}
        self._preparing = threading.Lock()

    def _vectors(self, device: torch.device) -> tuple[Vectors, Vectors]:
        """Those before the step and after it."""
        before = self._before
        after = self._after
        if device == CPU:
            return (before.weights, before.momentum), (after.weights, after.momentum)
        with self._preparing:
            weights, momentum = before.in_workspace()
            stepped = after._on_device.get(lambda: (torch.empty_like(weights), torch.empty_like(momentum)))
            return (weights, momentum), stepped

    def _move(self, index: int, data: bytes, device: torch.device) -> None:
        part = self._layout.ranges[index]
        outer = self._outer
        (old_weights, old_momentum), (new_weights, new_momentum) = self._vectors(device)
        delta = self._layout.average_part(index, data, device)
        momentum = torch.mul(old_momentum[part], outer.momentum, out=new_momentum[part]).add_(delta)
        move = torch.mul(momentum, outer.momentum, out=new_weights[part]).add_(delta).mul_(outer.lr)
        weights = torch.sub(old_weights[part], move, out=move)
        if device != CPU:
            self._after.weights[part].copy_(weights)
            self._after.momentum[part].copy_(momentum)

    def take(self, index: int, data: bytes) -> None:
        """Raises BadMessage."""
        part = self._layout.ranges[index]
        self._layout.workspace.attempt(partial(self._move, index, data))
        self._digests[index] = _digest(self._after.weights[part], self._after.momentum[part])

    def state(self) -> State:
        assert len(self._digests) == len(self._layout), "a part of the step is missing"
        self._after._index.get(lambda: StateIndex(parts=[self._digests[at] for at in range(len(self._layout))]))
        if self._layout.workspace.device == CPU:  # if it gave way in the middle, the device lacks some parts
            self._after.leave_device()
        return self._after
