"""The loss that keeps a mixture of experts from sending every token to a few of them."""

from dataclasses import replace
from typing import Any, Self

from torch import Tensor, nn

from template.training.model import CausalLM

COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")  # its names in transformers' configs


class RouterLoss:
    """Lets the model work out its own `aux_loss`, over a batch's real tokens.

    The model would tell padding by the attention mask, which here says where documents lie. So that mask goes past it
    to its body, and the padding is taken out of the router logits that come back.
    """

    def __init__(self, model: CausalLM, coefficient: float) -> None:
        self.coefficient = coefficient
        self._mask: Tensor | None = None
        self._real: Tensor | None = None  # from `inputs` until the body has run
        body = model.get_decoder()
        body.register_forward_pre_hook(self._with_the_mask, with_kwargs=True)
        body.register_forward_hook(self._without_padding, always_call=True)

    @classmethod
    def of(cls, model: CausalLM) -> Self | None:
        """None for a model that has no such loss."""
        config = model.config.get_text_config()
        coefficient = next(filter(None, (getattr(config, name, None) for name in COEFFICIENTS)), None)
        return cls(model, coefficient) if coefficient and hasattr(config, "output_router_logits") else None

    def inputs(self, inputs: dict[str, Any], real: Tensor) -> dict[str, Any]:
        """The arguments for the next forward pass. `real` has the places of the tokens that are not padding."""
        self._mask = inputs.get("attention_mask")
        self._real = real
        return inputs | {"attention_mask": None, "output_router_logits": True}

    def _with_the_mask(self, body: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs if self._real is None else kwargs | {"attention_mask": self._mask}

    def _without_padding(self, body: nn.Module, args: Any, output: Any) -> Any:
        real = self._real
        self._real = None
        if real is None or not getattr(output, "router_logits", None):
            return output
        layers = (logits.flatten(0, -2).index_select(0, real) for logits in output.router_logits)
        return replace(output, router_logits=tuple(layers))
