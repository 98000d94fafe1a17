"""Faster forms of a transformers model's layers. Each computes what the layer did, with the same parameters."""

from types import MethodType

import torch
import transformers
from torch import Tensor, nn

from template.training.model import CausalLM
from template.training.products import LEAST_WIDTH, linear


@torch.no_grad()
def has_plain_head(model: CausalLM) -> bool:
    """Whether the logits are one matrix product. Some models add a bias or an adapter, or scale or cap them."""
    head = model.get_output_embeddings()
    marked = torch.tensor([[[-1e4, 0.37, 1e4]]])
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    with head.register_forward_hook(lambda *_: marked.clone()):
        return torch.equal(model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits, marked)


def _fast_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias)


def fuse_layers(model: CausalLM) -> None:
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__ == "NewGELUActivation":  # eight operations, each of which keeps its input
                setattr(parent, name, nn.GELU("tanh"))
            elif (
                type(layer) in (nn.Linear, transformers.pytorch_utils.Conv1D) and min(layer.weight.shape) >= LEAST_WIDTH
            ):
                layer.forward = MethodType(_fast_forward, layer)
