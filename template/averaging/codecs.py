"""Codecs: one part of a flat vector to bytes, and back.

Every node must get the same bytes, so this package keeps to element-wise operations that IEEE 754 rounds one way:
add, multiply, and divide by a tensor. It avoids reductions (their order follows the thread count), `alpha=` forms
(fused multiply-add) and division by a Python number (CUDA multiplies by the reciprocal).
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from template import spec
from template.errors import BadMessage

BLOCK = 64


class Codec(Protocol):
    def size(self, count: int) -> int:
        """The most bytes that `count` values take."""

    def encode(self, values: Tensor) -> bytes:
        """Encode a flat fp32 tensor."""

    def decode(self, data: bytes, count: int) -> Tensor:
        """Decode to `count` finite fp32 values. Raises BadMessage, on a wrong size before it allocates."""


def to_bytes(values: Tensor) -> bytes:
    return values.contiguous().view(torch.uint8).cpu().numpy().tobytes()


def from_bytes(data: bytes, size: int) -> Tensor:
    """`data` as a uint8 tensor. Raises BadMessage unless it is `size` bytes long."""
    if len(data) != size:
        raise BadMessage(f"a part has the wrong shape: {len(data)} bytes where {size} belong")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise BadMessage(f"a part holds {'NaN' if values.isnan().any() else 'infinity'}")
    return values


def _block_sums(blocks: Tensor) -> Tensor:
    """Sum each row by halves, an order that no backend can change."""
    while (half := blocks.shape[1] // 2) > 0:
        blocks = blocks[:, :half] + blocks[:, half:]
    return blocks


@dataclass(frozen=True)
class Dense:
    """Every value as fp16 or fp32."""

    dtype: torch.dtype

    def size(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode(self, values: Tensor) -> bytes:
        return to_bytes(values.to(self.dtype))

    def decode(self, data: bytes, count: int) -> Tensor:
        return _finite(from_bytes(data, self.size(count)).view(self.dtype).float())


@dataclass(frozen=True)
class Quant:
    """Every value as one of 2^bits evenly spaced levels. The bytes: a bf16 spacing for each block, then the codes."""

    bits: int

    def size(self, count: int) -> int:
        return -(-count // BLOCK) * (2 + BLOCK * self.bits // 8)

    def encode(self, values: Tensor) -> bytes:
        blocks = pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
        half = 1 << (self.bits - 1)
        if self.bits == 2:
            # Four levels cannot afford to span the outliers. This spacing has the least error on normal values.
            spacing = _block_sums(blocks.abs()) * (1.25 / BLOCK)
        else:
            spacing = blocks.abs().amax(dim=1, keepdim=True) * (1 / (half - 0.5))
        spacing = spacing.bfloat16()
        levels = (blocks / spacing.float()).nan_to_num(0.0).floor().clamp(-half, half - 1)
        codes = (levels + half).to(torch.uint8).view(-1, 8 // self.bits)
        packed = codes[:, 0].clone()
        for place in range(1, codes.shape[1]):
            packed |= codes[:, place] << (place * self.bits)
        return to_bytes(spacing.view(-1)) + to_bytes(packed)

    def decode(self, data: bytes, count: int) -> Tensor:
        raw = from_bytes(data, self.size(count))
        blocks = -(-count // BLOCK)
        spacing = raw[: 2 * blocks].view(torch.bfloat16).float()
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8)
        codes = (raw[2 * blocks :, None] >> shifts) & ((1 << self.bits) - 1)
        levels = codes.view(blocks, BLOCK).float() - ((1 << (self.bits - 1)) - 0.5)
        return _finite((levels * spacing[:, None]).view(-1)[:count])


def make_codec(choice: spec.Codec) -> Codec:
    if choice.name == "dense":
        return Dense(torch.float16 if choice.bits == 16 else torch.float32)
    return Quant(choice.bits)
