"""Matrix products through oneDNN, which on some CPUs is twice as fast as the BLAS that torch picks for fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LEAST_WIDTH = 128  # below which the call costs more than it saves
TRANSPOSES_WELL = torch.backends.cpu.get_cpu_capability() == "AVX512"  # on AVX2, oneDNN takes twice the BLAS's time


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    plain = inputs.is_cpu and weight.dtype == torch.float32 and not torch.compiler.is_compiling()
    return plain and inputs.numel() > 0 and min(weight.shape) >= LEAST_WIDTH and torch.backends.mkldnn.is_available()


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_contiguous() or TRANSPOSES_WELL):
        return functional.linear(inputs, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        needs = context.needs_input_grad
        rows = outer.flatten(0, -2)
        return (
            _product(outer, weight.T) if needs[0] else None,
            _product(rows.T, inputs.flatten(0, -2).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if not _suits(inputs, weight):
        return functional.linear(inputs, weight, bias)
    if not torch.is_autocast_enabled("cpu"):
        return _Linear.apply(inputs, weight, bias)  # type: ignore[no-any-return]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return functional.linear(inputs, weight, bias)
    # On a CPU with no 16-bit units, torch's own products crawl. This rounds as they do, and sums in fp32.
    half = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        return _Linear.apply(inputs.to(half).float(), weight.to(half).float(), bias).to(half)  # type: ignore[no-any-return]
