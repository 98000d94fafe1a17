"""Causal attention within each document of packed rows, with no mask, through transformers' attention interface.

The kernels take tensors of [tokens, heads, width].
"""

import inspect
import logging
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from template.data.shards import STARTS, TRAINED, Row
from template.errors import first_line
from template.training.batches import Batch, collate, send
from template.training.model import CausalLM

_FLASH_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11
NAME = "waggle_documents"
WINDOWS = ("sliding_window", "attention_chunk_size")  # config fields that limit how far a token looks back
UNSUPPORTED = ("softcap", "s_aux", "position_bias")  # arguments of attention that change its scores
ROUNDING = 2e-5  # of the largest logit, in fp32
log = logging.getLogger(__name__)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Keys or values, repeated for each of the heads that share them."""
    times = query.shape[1] // shared.shape[1]
    return shared if times == 1 else shared[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def flash_suits(query: Tensor, value: Tensor, dropout: float) -> bool:
    width = query.shape[2]
    return query.dtype != torch.float32 and not dropout and value.shape[2] == width <= 256 and width % 8 == 0


def flash(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None) -> Tensor:
    """All documents in one variable-length kernel, on a GPU. `bounds` is on the device."""
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}  # which is causal
    if _FLASH_SHARES_HEADS:
        options["enable_gqa"] = True
    else:
        key = _for_each_head(key, query)
        value = _for_each_head(value, query)
    out = varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)
    assert isinstance(out, Tensor)
    return out


def _in_turn(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, dropout: float = 0.0
) -> Tensor:
    if not query.is_cpu:  # a GPU's only fp32 kernel for shared heads makes the whole matrix of scores
        key = _for_each_head(key, query)
        value = _for_each_head(value, query)
    runs = [(len(list(alike)), length) for length, alike in groupby(bounds.diff().tolist())]
    sizes = [count * length for count, length in runs]
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": key.shape[1] < query.shape[1]}
    outs = []
    for shape, *inputs in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        queries, keys, values = (each.unflatten(0, shape).transpose(1, 2) for each in inputs)
        out = scaled_dot_product_attention(queries, keys, values, is_causal=True, **options)
        outs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outs) if len(outs) > 1 else outs[0]


# To torch.compile the loop is one operation, so its graph does not depend on where the documents lie.
@torch.library.custom_op("waggle::attend", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None) -> Tensor:
    return _in_turn(query, key, value, bounds, scale).contiguous()


@torch.library.custom_op("waggle::attend_backward", mutates_args=())
def _attend_backward(
    outer: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None
) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda *inputs: _in_turn(*inputs, bounds, scale), query, key, value)[1]  # type: ignore[call-arg]
    return [slope.contiguous() for slope in pull_back(outer)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


_attend.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_attend_backward.register_fake(lambda outer, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_attend.register_autograd(
    lambda ctx, outer: (*_attend_backward(outer, *ctx.saved_tensors, ctx.scale), None, None), setup_context=_remember
)


def in_turn(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, dropout: float) -> Tensor:
    """One call for each run of documents of one length, on any device. `bounds` is on the host."""
    if not torch.compiler.is_compiling():
        return _in_turn(query, key, value, bounds, scale, dropout)
    if dropout:  # the operation's backward pass would draw it anew
        return torch.compiler.disable(_in_turn)(query, key, value, bounds, scale, dropout)  # type: ignore[no-any-return]
    return _attend(query, key, value, bounds, scale)  # type: ignore[no-any-return]


def flash_works(device: torch.device) -> bool:
    """Whether the flash kernel runs on this device, and gives the plain path's results and gradients. Warns if not."""
    generator = torch.Generator().manual_seed(0)
    bounds = torch.tensor([0, 1, 70, 256, 300], dtype=torch.int32)
    inputs = [torch.randn(300, heads, 64, generator=generator).to(device).requires_grad_() for heads in (4, 2, 2)]
    try:
        query, key, value = inputs
        rounded = flash(query.bfloat16(), key.bfloat16(), value.bfloat16(), bounds.to(device), 256, None)
        outs = rounded, _in_turn(query, key, value, bounds, None)
        fast, plain = ([out.float(), *torch.autograd.grad(out.float().square().sum(), inputs)] for out in outs)
        if any(not (one - other).norm() < 0.05 * other.norm() for one, other in zip(fast, plain, strict=True)):
            raise RuntimeError("it gave wrong results")
    except (RuntimeError, TypeError) as error:
        log.warning("Going on without flash attention, which failed its trial: %s", first_line(error))
        return False
    return True


class Bounds:
    """Where a batch's documents lie. It is no tuple or dataclass, whose tensors FSDP would move to the device."""

    def __init__(self, on_host: Tensor, on_device: Tensor | None) -> None:
        self.on_host = on_host
        self.on_device = on_device  # if the flash kernel may be used


def _attend_by_document(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """Takes [rows, heads, length, width]. A call that did not come from a learner gets transformers' own attention."""
    if (bounds := given.pop("document_bounds", None)) is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **given)  # type: ignore[no-any-return]
    if attention_mask is None or attention_mask.numel() or any(given.get(name) is not None for name in UNSUPPORTED):
        raise NotImplementedError("its attention has a mask or a bias of its own")
    rows, _, length, _ = query.shape
    scale = given.get("scaling")
    dropout = given.get("dropout", 0.0)
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    query, key, value = (each.to(dtype).transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    if bounds.on_device is not None and flash_suits(query, value, dropout):
        out = flash(query, key, value, bounds.on_device, length, scale)
    else:
        out = in_turn(query, key, value, bounds.on_host, scale, dropout)
    return out.unflatten(0, (rows, length)), None


def model_inputs(batch: Batch, *, by_document: bool, flash: bool = False) -> dict[str, Any]:
    """The arguments of a forward pass. Without `by_document`, transformers finds the documents and makes a mask."""
    inputs = {"input_ids": batch.tokens, "position_ids": batch.positions, "use_cache": False}
    if not by_document:
        return inputs
    assert batch.bounds is not None
    rows, length = batch.tokens.shape
    device = batch.tokens.device
    if batch.positions is None:  # one form for every batch, so that a compiled block has one graph
        inputs["position_ids"] = torch.arange(length, device=device).repeat(rows, 1)
    bounds = Bounds(batch.bounds, send(batch.bounds, device) if flash else None)
    for each in filter(torch.is_tensor, (bounds.on_host, bounds.on_device)):
        torch._dynamo.maybe_mark_dynamic(each, 0)
    # transformers takes a mask of four dimensions as ready, and so neither makes one nor asks the device about it.
    ready = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device)
    return inputs | {"attention_mask": ready, "document_bounds": bounds}


@torch.no_grad()
def keeps_documents_apart(model: CausalLM) -> bool:
    """Whether a packed document gets the logits that it would get alone.

    A convolution or a recurrence does not know where documents start. While it is untrained, its logits may hide that.
    """
    if getattr(model, "_is_stateful", False) or any(isinstance(layer, nn.Conv1d) for layer in model.modules()):
        return False
    tokens = torch.tensor([[1, 0, 1, 0, 1, 1]], device=model.device)
    positions = torch.tensor([[0, 1, 2] * 2], device=model.device)
    packed = model.eval()(input_ids=tokens, position_ids=positions, use_cache=False).logits[:, 3:]
    alone = model(input_ids=tokens[:, 3:], use_cache=False).logits
    return torch.allclose(packed, alone, rtol=0, atol=ROUNDING * float(alone.abs().max()))


@torch.no_grad()
def _try(model: CausalLM) -> None:
    """Raises unless the model gives the same logits by document as with a mask."""
    flags = np.array([STARTS, TRAINED, TRAINED, STARTS, TRAINED, TRAINED, TRAINED], np.uint8)
    batch = collate([Row(np.array([0, 1, 1, 0, 0, 1, 0], np.int32), flags)] * 2, model.device)
    masked, ours = (model(**model_inputs(batch, by_document=by_document)).logits for by_document in (False, True))
    if not torch.allclose(ours, masked, atol=1e-4 * float(masked.abs().max())):
        raise NotImplementedError("it gives other results that way")


def attend_by_document(model: CausalLM, length: int) -> bool:
    """Switch the model's attention over for rows of up to `length`. False, with a warning, if it cannot be."""
    AttentionInterface.register(NAME, _attend_by_document)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    config = model.config.get_text_config()
    before = model.config._attn_implementation
    try:
        if before != "sdpa":
            raise NotImplementedError("it has an attention of its own")
        if any(0 < (getattr(config, window, None) or 0) < length for window in WINDOWS):
            raise NotImplementedError("its window is shorter than a row")
        model.set_attn_implementation(NAME)
        _try(model.eval())
    except Exception as error:  # noqa: BLE001 - each architecture refuses in a way of its own
        model.set_attn_implementation(before)
        log.warning(
            "This %s model takes packed rows with a mask, more slowly: %s", config.model_type, first_line(error)
        )
        return False
    return True
