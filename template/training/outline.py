"""A spec's model in numbers. No weight of it is made or downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers.initialization import no_init_weights

from template.data import hub
from template.spec import Model, Spec
from template.training.model import adapt, configure, embedding_ids, model_errors

NEWTON_SCHULZ_STEPS = 5


def config_of(model: Model, vocab_size: int) -> Any:
    """`vocab_size` is the data's, for a model from scratch. Raises WaggleError."""
    if model.architecture:
        base = {"vocab_size": vocab_size, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        with model_errors():
            return configure(model.architecture, base, model.config)
    folder = hub.download(model.hub, model.revision, ["config.json"]) if model.hub else Path(str(model.path))
    with model_errors():
        stored = json.loads((folder / "config.json").read_bytes())
        return configure(stored["model_type"], stored, model.config)


def _muon_flops(shape: torch.Size) -> float:
    short, long = sorted(shape)
    return NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)


@dataclass(frozen=True)
class Outline:
    """What decides a model's memory and arithmetic."""

    weights: int
    trained: int
    multiplied: float  # the weights that one token is multiplied by
    layers: int
    width: int
    optimizer_flops: float  # in a step

    @classmethod
    def of(cls, spec: Spec, vocab_size: int) -> Self:
        config = config_of(spec.model, vocab_size)
        text = config.get_text_config()
        with model_errors(), torch.device("meta"), no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
            model.tie_weights()
            model = adapt(model, spec.model.lora, None) if spec.model.lora else model
        ends = embedding_ids(model)
        body = [each for each in model.parameters() if id(each) not in ends]
        chosen = getattr(text, "num_experts_per_tok", None) or 1  # experts lie stacked, in one tensor
        multiplied = sum(each.numel() * (min(1, chosen / len(each)) if each.ndim == 3 else 1) for each in body)
        matrices = [each.shape for each in body if each.requires_grad and each.ndim == 2]
        return cls(
            weights=sum(each.numel() for each in model.parameters()),
            trained=sum(each.numel() for each in model.parameters() if each.requires_grad),
            multiplied=multiplied + text.vocab_size * text.hidden_size,
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            optimizer_flops=sum(map(_muon_flops, matrices)) if spec.inner.optimizer == "muon" else 0.0,
        )

    def row_flops(self, length: int) -> float:
        """Of a forward pass."""
        return 2 * self.multiplied * length + 2 * self.layers * self.width * length**2

    def step_flops(self, rows: int, length: int) -> float:
        """A frozen weight needs no gradient of its own."""
        return (2 + self.trained / self.weights) * rows * self.row_flops(length) + self.optimizer_flops
