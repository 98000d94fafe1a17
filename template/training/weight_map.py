"""Where each trainable parameter lies in the flat vector of weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from template.errors import WaggleError


class WeightMap:
    """The names, shapes and places of a model's parameters. It holds none of their values."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, shape in self._shapes.items():
            self.spans[name] = slice(self.size, self.size + shape.numel())
            self.size += shape.numel()

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        return {name: weights[span].view(self._shapes[name]) for name, span in self.spans.items()}

    def flat(self, named: Mapping[str, Tensor]) -> Tensor:
        if {name: values.shape for name, values in named.items()} != self._shapes:
            raise WaggleError("The checkpoint does not fit the model. Use the transformers and peft that wrote it.")
        return torch.cat([named[name].flatten() for name in self._shapes])
