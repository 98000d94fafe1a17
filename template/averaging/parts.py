"""The flat parameter vector cut into parts, and the exact average of each."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from template import spec
from template.averaging.codecs import Codec, Dense
from template.averaging.quant import Quant
from template.averaging.sparse import Slice, TopK


def make_codec(choice: spec.Codec) -> Codec:
    match choice.name:
        case "dense":
            return Dense(torch.float16 if choice.bits == 16 else torch.float32)
        case "quant":
            return Quant(choice.bits)
    return (TopK if choice.name == "topk" else Slice)(choice.bits, choice.keep)


class Layout:
    """The ranges and codecs of a run whose state has `size` weights. Decoding raises BadMessage."""

    def __init__(self, codecs: spec.Codecs, size: int) -> None:
        self.size, self._round = size, 0
        self.ranges = [slice(at, min(at + codecs.part_size, size)) for at in range(0, size, codecs.part_size)]
        self.counts = [part.stop - part.start for part in self.ranges]
        self.update = make_codec(codecs.update)
        self.average = make_codec(codecs.average)

    def __len__(self) -> int:
        return len(self.ranges)

    def at(self, round_number: int) -> Self:
        """The layout in that round, whose number seeds the `slice` codec."""
        layout = copy.copy(self)
        layout._round = round_number
        return layout

    def _seed(self, index: int) -> str:
        return f"{self._round}/{index}"

    def encode_update(self, delta: Tensor) -> list[bytes]:
        return [self.update.encode(delta[part], self._seed(index)) for index, part in enumerate(self.ranges)]

    def update_norm(self, parts: Iterable[bytes]) -> float:
        counted = enumerate(zip(parts, self.counts, strict=True))
        return math.hypot(*(self.update.norm(data, count, self._seed(index)) for index, (data, count) in counted))

    def average_part(self, index: int, data: bytes) -> Tensor:
        return self.average.decode(data, self.counts[index], self._seed(index))

    def decode_update(self, parts: Iterable[bytes]) -> Tensor:
        delta = torch.zeros(self.size)
        for index, (part, data) in enumerate(zip(self.ranges, parts, strict=True)):
            self.update.add(delta[part], data, 1.0, self._seed(index))
        return delta

    def reduce(self, index: int, parts: Iterable[bytes], scales: Sequence[float]) -> bytes:
        """Encode the sum of every member's part `index` times its scale, added in roster order."""
        total = torch.zeros(self.counts[index])
        for data, scale in zip(parts, scales, strict=True):
            self.update.add(total, data, scale, self._seed(index))
        return self.average.encode(total, self._seed(index))
