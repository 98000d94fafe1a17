"""A model on this machine's device: one training step, losses row by row, and its weights as one flat vector."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from template.errors import WaggleError
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.batches import IGNORED, collate
from template.training.model import build_model, embedding_ids
from template.training.optimizers import learning_rate, make_optimizers
from template.training.shards import Row


class Halted(Exception):
    """The learner was told to stop in the middle of its work."""


@dataclass(frozen=True)
class Losses:
    """Each row's summed loss, in nats, and how many tokens it counts."""

    sums: NDArray[np.float64]
    tokens: NDArray[np.int64]

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.tokens.sum())


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    if name not in usable:
        raise WaggleError(f"This machine has no device {name!r}. Set --neuron.device to one of: {', '.join(usable)}.")
    return torch.device(name)


class Learner:
    def __init__(self, spec: Spec, data: DataIndex, compute: Compute) -> None:
        if compute.threads:
            torch.set_num_threads(compute.threads)
        self.spec = spec
        self.device = pick_device(compute.device)
        self.micro_batch = compute.micro_batch
        self.model = build_model(spec, data).to(self.device)
        self.halt = threading.Event()
        self.parameters = [p for _, p in sorted(self.model.named_parameters()) if p.requires_grad]
        self.size = sum(parameter.numel() for parameter in self.parameters)
        embeddings = embedding_ids(self.model)
        self.embedding_ranges = [span for parameter, span in self._spans() if id(parameter) in embeddings]
        self.optimizers = make_optimizers(self.model, spec.inner)

    def _spans(self) -> Iterator[tuple[Tensor, slice]]:
        at = 0
        for parameter in self.parameters:
            yield parameter, slice(at, at + parameter.numel())
            at += parameter.numel()

    @torch.no_grad()
    def weights(self) -> Tensor:
        """The trainable weights as a flat fp32 copy on the CPU, in order of name. Tied weights count once."""
        flat = torch.empty(self.size)
        for parameter, span in self._spans():
            flat[span] = parameter.flatten()
        return flat

    @torch.no_grad()
    def load(self, weights: Tensor) -> None:
        for parameter, span in self._spans():
            parameter.copy_(weights[span].view(parameter.shape))

    def forget(self) -> None:
        """Drop the optimisers' momentum."""
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def _row_losses(self, rows: Sequence[Row]) -> Tensor:
        if self.halt.is_set():
            raise Halted
        batch = collate(rows, self.device)
        logits = self.model(input_ids=batch.tokens, position_ids=batch.positions, use_cache=False).logits
        losses = cross_entropy(
            logits.flatten(0, 1).float(), batch.labels.flatten(), ignore_index=IGNORED, reduction="none"
        )
        return losses.view_as(batch.labels).sum(dim=1)

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        return (rows[at : at + self.micro_batch] for at in range(0, len(rows), self.micro_batch))

    @torch.no_grad()
    def losses(self, rows: Sequence[Row]) -> Losses:
        self.model.eval()
        sums = torch.cat([self._row_losses(some) for some in self._micro_batches(rows)])
        return Losses(sums.double().cpu().numpy(), np.array([row.targets for row in rows]))

    def step(self, rows: Sequence[Row], number: int) -> float:
        """Take inner step `number` of the run on `rows`, and return their loss before it."""
        self.model.train()
        self.model.zero_grad()
        targets = max(1, sum(row.targets for row in rows))  # of the whole step, however it is split
        total = torch.zeros((), device=self.device)
        for some in self._micro_batches(rows):
            loss = self._row_losses(some).sum() / targets
            loss.backward()
            total += loss.detach()
        if self.spec.inner.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.spec.inner.clip)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self.spec, number)
            optimizer.step()
        return float(total)
