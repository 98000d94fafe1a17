"""The `quant` codec: through the compiled kernels on a CPU, and through torch elsewhere."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from template.averaging.codecs import Codec, finite, from_bytes, pack, row_sums, rows_of, to_bytes, unpack
from template.averaging.workspace import CPU

BLOCK = 64

# An install with no C compiler has none, and is slower.
KERNELS = ctypes.CDLL(_built.origin) if (_built := find_spec("template.averaging.kernels")) else None
if KERNELS is not None:
    KERNELS.quant_encode.argtypes = c_void_p, c_int64, c_int, c_void_p
    KERNELS.quant_add.argtypes = c_void_p, c_int, c_int64, c_int, c_void_p, c_float
    KERNELS.quant_reduce.argtypes = c_void_p, c_void_p, c_int, c_int64, c_int, c_int, c_void_p
    KERNELS.quant_norm.argtypes = KERNELS.quant_sound.argtypes = c_void_p, c_int64, c_int
    KERNELS.quant_norm.restype = c_double


def _kernels_for(values: Tensor) -> ctypes.CDLL | None:
    fits = values.is_cpu and values.dtype == torch.float32 and values.is_contiguous() and not len(values) % BLOCK
    return KERNELS if fits else None


def _spacing(data: bytes, blocks: int, device: torch.device = CPU) -> Tensor:
    return from_bytes(data[: 2 * blocks], torch.bfloat16).to(device).float()


@dataclass(frozen=True)
class Quant(Codec):
    """Every value as one of 2^bits evenly spaced levels. The bytes: a bf16 spacing for each block, then the codes."""

    bits: int

    def size(self, count: int) -> int:
        return -(-count // BLOCK) * (2 + BLOCK * self.bits // 8)

    def encode(self, values: Tensor, seed: str = "") -> bytes:
        if kernels := _kernels_for(values):
            out = ctypes.create_string_buffer(self.size(len(values)))
            kernels.quant_encode(values.data_ptr(), len(values) // BLOCK, self.bits, out)
            return out.raw
        blocks = rows_of(values, BLOCK)
        half = 1 << (self.bits - 1)
        if self.bits == 2:
            # Four levels cannot afford to span the outliers. This spacing has the least error on normal values.
            spacing = (row_sums(blocks.abs()) * (1.25 / BLOCK)).bfloat16()
        else:
            spacing = (blocks.abs().amax(dim=1, keepdim=True) * (1 / (half - 0.5))).bfloat16()
        levels = (blocks / spacing.float()).nan_to_num_(0.0).floor_().clamp_(-half, half - 1)
        return to_bytes(spacing.view(-1)) + pack(levels.add_(half).to(torch.uint8), self.bits)

    def _blocks(self, data: bytes, count: int) -> int:
        """Raises BadMessage unless every value that `data` holds is finite."""
        self.check_size(data, count)
        blocks = -(-count // BLOCK)
        if KERNELS is None or not KERNELS.quant_sound(data, blocks, self.bits):
            finite(_spacing(data, blocks) * (1 << (self.bits - 1)))
        return blocks

    def norm(self, data: bytes, count: int, seed: str = "") -> float:
        if KERNELS is None or count % BLOCK:
            return super().norm(data, count)
        return float(KERNELS.quant_norm(data, self._blocks(data, count), self.bits))

    def add(self, total: Tensor, data: bytes, scale: float = 1.0, seed: str = "") -> Tensor:
        blocks = self._blocks(data, len(total))
        half = 1 << (self.bits - 1)
        if kernels := _kernels_for(total):
            kernels.quant_add(total.data_ptr(), False, blocks, self.bits, data, scale)
            return total
        levels = unpack(data[2 * blocks :], self.bits, total.device).view(blocks, BLOCK).float().sub_(half - 0.5)
        levels.mul_(_spacing(data, blocks, total.device)[:, None])
        return total.add_(levels.mul_(scale).view(-1)[: len(total)])

    def fill(self, out: Tensor, data: bytes, seed: str = "") -> Tensor:
        if not (kernels := _kernels_for(out)):
            return super().fill(out, data, seed)
        kernels.quant_add(out.data_ptr(), True, self._blocks(data, len(out)), self.bits, data, 1.0)
        return out

    def reduce(
        self,
        parts: Iterable[bytes],
        scales: Sequence[float],
        count: int,
        into: Codec,
        seed: str = "",
        device: torch.device = CPU,
    ) -> bytes:
        if KERNELS is None or count % BLOCK or not isinstance(into, Quant) or device != CPU:
            return super().reduce(parts, scales, count, into, seed, device)
        sound = [data for data, _ in zip(parts, scales, strict=True) if self._blocks(data, count)]
        arrays = (c_char_p * len(sound))(*sound), (c_float * len(sound))(*scales)
        out = ctypes.create_string_buffer(into.size(count))
        KERNELS.quant_reduce(*arrays, len(sound), count // BLOCK, self.bits, into.bits, out)
        return out.raw
