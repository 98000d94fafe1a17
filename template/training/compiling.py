"""A model's repeated blocks through torch.compile, which gives way to plain torch where it fails."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from torch.utils.checkpoint import checkpoint

from template.errors import first_line

log = logging.getLogger(__name__)


class Compiler:
    """Blocks of one kind share a graph. FSDP's hooks and checkpointing stay outside it, so neither breaks it."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self.on = False
        self._unwrapped = list(blocks)
        self._device = device

    def switch(self, on: bool) -> None:
        self.on = on
        while on and self._unwrapped:
            block = self._unwrapped.pop()
            block.forward = self._either(block.forward)
            if getattr(block, "gradient_checkpointing", False):  # transformers' own would lie inside the graph
                block.gradient_checkpointing = False  # type: ignore[assignment]
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def give_way(self, error: Exception) -> None:
        self.on = False
        log.warning("Going on without torch.compile, which failed: %s", first_line(error))

    def _either(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(plain)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Measuring in fp32 is all matrix products, so a graph for it would not pay.
            if self.on and (torch.is_grad_enabled() or torch.is_autocast_enabled(self._device.type)):
                try:
                    # So that the backward graph fails here too, where one rank can give way alone.
                    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                        return compiled(*args, **kwargs)
                except TorchDynamoException as error:
                    self.give_way(error)
            return plain(*args, **kwargs)

        return forward
