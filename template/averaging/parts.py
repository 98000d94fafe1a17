"""The flat parameter vector cut into parts, and the exact average of each."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from template.averaging.codecs import make_codec
from template.spec import Codecs


class Layout:
    """The ranges and codecs of a run whose state has `size` weights."""

    def __init__(self, codecs: Codecs, size: int) -> None:
        self.size = size
        self.ranges = [slice(at, min(at + codecs.part_size, size)) for at in range(0, size, codecs.part_size)]
        self.counts = [part.stop - part.start for part in self.ranges]
        self.update = make_codec(codecs.update)
        self.average = make_codec(codecs.average)

    def __len__(self) -> int:
        return len(self.ranges)

    def encode_update(self, delta: Tensor) -> list[bytes]:
        return [self.update.encode(delta[part]) for part in self.ranges]

    def decode_update(self, parts: Iterable[bytes]) -> Tensor:
        """Raises BadMessage if any part does not decode."""
        delta = torch.empty(self.size)
        for part, count, data in zip(self.ranges, self.counts, parts, strict=True):
            delta[part] = self.update.decode(data, count)
        return delta

    def reduce(self, index: int, parts: Iterable[bytes], scales: Sequence[float]) -> bytes:
        """Encode the sum of every member's part `index` times its scale, added in roster order."""
        total = torch.zeros(self.counts[index])
        for data, scale in zip(parts, scales, strict=True):
            total += self.update.decode(data, len(total)) * scale
        return self.average.encode(total)
