"""What every codec is: one part of a flat vector to bytes, and back.

Every node must get the same bytes, so this package keeps to element-wise operations that IEEE 754 rounds one way:
add, multiply, and divide by a tensor. It avoids reductions (their order follows the thread count), `alpha=` forms
(fused multiply-add) and division by a Python number (CUDA multiplies by the reciprocal).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from template.averaging.workspace import CPU
from template.errors import BadMessage


class Codec(ABC):
    """Works on the device that holds the tensor. `seed` names the round and the part."""

    @abstractmethod
    def size(self, count: int) -> int:
        """The most bytes that `count` values take."""

    @abstractmethod
    def encode(self, values: Tensor, seed: str = "") -> bytes:
        """Encode a flat fp32 tensor."""

    @abstractmethod
    def add(self, total: Tensor, data: bytes, scale: float = 1.0, seed: str = "") -> Tensor:
        """Add the decoded values, which are finite, times `scale`, and return `total`. Raises BadMessage."""

    def check_size(self, data: bytes, count: int) -> None:
        if len(data) != self.size(count):
            raise BadMessage(f"a part has the wrong shape: {len(data)} bytes where {self.size(count)} belong")

    def norm(self, data: bytes, count: int, seed: str = "") -> float:
        """That of the decoded values, up to rounding. Raises BadMessage."""
        values = self.decode(data, count, seed)
        return math.sqrt(values @ values)

    def decode(self, data: bytes, count: int, seed: str = "") -> Tensor:
        """Raises BadMessage, on a wrong size before it allocates."""
        self.check_size(data, count)
        return self.fill(torch.empty(count), data, seed)

    def fill(self, out: Tensor, data: bytes, seed: str = "") -> Tensor:
        """Decode into `out`, and return it. Raises BadMessage."""
        return self.add(out.zero_(), data, 1.0, seed)

    def reduce(
        self,
        parts: Iterable[bytes],
        scales: Sequence[float],
        count: int,
        into: "Codec",
        seed: str = "",
        device: torch.device = CPU,
    ) -> bytes:
        """The sum of the parts times their scales, added in order, as `into` encodes it. Raises BadMessage."""
        total = torch.zeros(count, device=device)
        for data, scale in zip(parts, scales, strict=True):
            self.add(total, data, scale, seed)
        return into.encode(total, seed)


def to_bytes(values: Tensor) -> bytes:
    return values.contiguous().view(torch.uint8).cpu().numpy().tobytes()


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


def finite(values: Tensor) -> Tensor:
    if not values.abs().max().isfinite():
        raise BadMessage(f"a part holds {'NaN' if values.isnan().any() else 'infinity'}")
    return values


def rows_of(values: Tensor, width: int) -> Tensor:
    """With zeros to fill the last."""
    return (pad(values, (0, -len(values) % width)) if len(values) % width else values).reshape(-1, width)


def row_sums(rows: Tensor) -> Tensor:
    """Sum each row by halves, an order that no backend can change. The width is a power of two."""
    while (half := rows.shape[1] // 2) > 0:
        rows = rows[:, :half] + rows[:, half:]
    return rows


def pack(codes: Tensor, bits: int) -> bytes:
    """uint8 codes of 1, 2, 4 or 8 bits, the first in the lowest."""
    places = rows_of(codes.flatten(), 8 // bits)
    packed = places[:, 0].clone()
    for place in range(1, places.shape[1]):
        packed |= places[:, place] << (place * bits)
    return to_bytes(packed)


def unpack(data: bytes, bits: int, device: torch.device) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
    return ((from_bytes(data, torch.uint8).to(device)[:, None] >> shifts) & ((1 << bits) - 1)).flatten()


@dataclass(frozen=True)
class Dense(Codec):
    """Every value as fp16 or fp32."""

    dtype: torch.dtype

    def size(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode(self, values: Tensor, seed: str = "") -> bytes:
        return to_bytes(values.to(self.dtype))

    def add(self, total: Tensor, data: bytes, scale: float = 1.0, seed: str = "") -> Tensor:
        self.check_size(data, len(total))
        return total.add_(finite(from_bytes(data, self.dtype).to(total.device).float()).mul_(scale))
