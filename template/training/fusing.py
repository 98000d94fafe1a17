"""Faster forms of a transformers model's layers. Each computes what the layer did, with the same parameters."""

import torch
from torch import nn

from template.training.model import CausalLM


@torch.no_grad()
def has_plain_head(model: CausalLM) -> bool:
    """Whether the logits are one matrix product. Some models add a bias or an adapter, or scale or cap them."""
    head, marked = model.get_output_embeddings(), torch.tensor([[[-1e4, 0.37, 1e4]]])
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    with head.register_forward_hook(lambda *_: marked.clone()):
        return torch.equal(model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits, marked)


def fuse_layers(model: CausalLM) -> None:
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__ == "NewGELUActivation":  # eight operations, each of which keeps its input
                setattr(parent, name, nn.GELU("tanh"))
