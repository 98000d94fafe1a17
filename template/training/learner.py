"""A model on this machine's device: training steps, losses row by row, and its weights as one flat vector."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._dynamo.exc import ShortenTraceback as CompileError
from torch.nn.functional import cross_entropy

from template.errors import WaggleError
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.batches import collate
from template.training.documents import documents_of
from template.training.fusing import fuse_layers, has_plain_head
from template.training.loss import SummedLoss, token_losses
from template.training.meter import Meter
from template.training.model import blocks, build_model, embedding_ids
from template.training.optimizers import learning_rate, make_optimizers
from template.training.sharded import laid_out_like, whole
from template.training.shards import Row

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
log = logging.getLogger(__name__)
T = TypeVar("T")


class Halted(Exception):
    """The learner was told to stop in the middle of its work."""


@dataclass(frozen=True)
class Losses:
    """The loss of each trained token in nats, row after row, and how many of them each row has."""

    each: NDArray[np.float64]
    tokens: NDArray[np.int64]

    def by_row(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Add up a value for each token into one for each row."""
        rows = np.repeat(np.arange(len(self.tokens)), self.tokens)
        return np.bincount(rows, values, len(self.tokens)).astype(np.float64)

    @property
    def sums(self) -> NDArray[np.float64]:
        return self.by_row(self.each)

    @property
    def mean(self) -> float:
        return float(self.each.mean())


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    if name not in usable:
        raise WaggleError(f"This machine has no device {name!r}. Set --neuron.device to one of: {', '.join(usable)}.")
    return torch.device(name)


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"


class Learner:
    def __init__(self, spec: Spec, data: DataIndex, compute: Compute) -> None:
        if compute.threads:
            torch.set_num_threads(compute.threads)
        self.spec, self.micro_batch, self.halt = spec, compute.micro_batch, threading.Event()
        self.device, self.meter = pick_device(compute.device), Meter()
        self.model = build_model(spec, data)
        self._plain_head = has_plain_head(self.model)
        if not compute.compile:  # which fuses them itself
            fuse_layers(self.model)
        if compute.gradient_checkpointing:
            self.model.activation_checkpointing_enable({"use_reentrant": False})
        if compute.compile:
            for block in blocks(self.model):
                block.compile()
        self._forward = self._place(data, compute)
        self.parameters = {name: p for name, p in sorted(self.model.named_parameters()) if p.requires_grad}
        self.size = sum(parameter.numel() for parameter in self.parameters.values())
        embeddings = embedding_ids(self.model)
        self.embedding_ranges = [span for _, parameter, span in self._spans() if id(parameter) in embeddings]
        self.optimizers = make_optimizers(self.model, spec.inner)
        self._precision = PRECISIONS[compute.precision]
        self._scaler = torch.amp.GradScaler(self.device.type, init_scale=1024, enabled=compute.precision == "fp16")

    def _place(self, data: DataIndex, compute: Compute) -> Callable[..., Any]:
        """Put the model on its device, and return what to call for a forward pass."""
        placed: Callable[..., Any] = self.model.to(self.device)
        return placed

    def _spans(self) -> Iterator[tuple[str, Tensor, slice]]:
        at = 0
        for name, parameter in self.parameters.items():
            yield name, parameter, slice(at, at + parameter.numel())
            at += parameter.numel()

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector, by parameter name."""
        return {name: weights[span].view(parameter.shape) for name, parameter, span in self._spans()}

    def flat(self, named: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `named`. Raises WaggleError for a checkpoint of another model."""
        if {name: value.shape for name, value in named.items()} != {n: p.shape for n, p in self.parameters.items()}:
            raise WaggleError("The checkpoint does not fit the model. Use the transformers and peft that wrote it.")
        return torch.cat([named[name].flatten() for name in self.parameters])

    @torch.no_grad()
    def weights(self) -> Tensor:
        """The trainable weights as a flat fp32 copy on the CPU, in order of name. Tied weights count once."""
        flat = torch.empty(self.size)
        for name, values in self.named(flat).items():
            values.copy_(whole(self.parameters[name]))
        return flat

    @torch.no_grad()
    def load(self, weights: Tensor) -> None:
        for name, values in self.named(weights).items():
            self.parameters[name].copy_(laid_out_like(self.parameters[name], values))

    def memory(self) -> dict[str, Tensor]:
        """All that the optimisers carry from step to step, on the CPU."""
        kept = {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        for name, parameter in self.parameters.items():
            for optimizer in self.optimizers:
                kept |= {
                    f"{name}/{key}": whole(value).cpu() for key, value in optimizer.state.get(parameter, {}).items()
                }
        return kept

    def recall(self, memory: Mapping[str, Tensor]) -> None:
        """Replace the optimisers' memory. With none, they start afresh."""
        owners = {id(p): o for o in self.optimizers for group in o.param_groups for p in group["params"]}
        for optimizer in self.optimizers:
            optimizer.state.clear()
        scaler = {}
        for label, value in memory.items():
            name, _, key = label.partition("/")
            if name == "scaler":
                scaler[key] = value.item()
            else:
                parameter = self.parameters[name]
                placed = value.to(self.device) if key == "step" else laid_out_like(parameter, value)
                owners[id(parameter)].state[parameter][key] = placed.clone()
        if scaler:
            self._scaler.load_state_dict(scaler)

    def seed(self, number: int) -> None:
        """Seed dropout."""
        torch.manual_seed(number)

    def _check_halt(self) -> None:
        if self.halt.is_set():
            raise Halted

    def _token_losses(self, rows: Sequence[Row]) -> Tensor:
        """The loss of each trained token, row after row; in training, they may come summed.

        The head sees no other position, which saves its cost. It is replaced rather than called afterwards, since
        under FSDP its weight is whole only within the model's own forward pass.
        """
        self._check_halt()
        batch, head = collate(rows, self.device), self.model.get_output_embeddings()
        project = head.forward

        def trained_only(hidden: Tensor) -> Tensor:
            hidden = hidden.flatten(0, 1)[batch.places]
            if not self._plain_head:
                return project(hidden[None])  # type: ignore[no-any-return]
            fused = SummedLoss.apply if torch.is_grad_enabled() else token_losses
            return fused(hidden, head.weight, batch.labels).reshape(1, -1, 1)

        head.forward = trained_only
        try:
            with documents_of(batch):
                result = self._forward(input_ids=batch.tokens, position_ids=batch.positions, use_cache=False)
        finally:
            head.forward = project
        out: Tensor = result.logits
        return out.flatten() if self._plain_head else cross_entropy(out[0].float(), batch.labels, reduction="none")

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        return (rows[at : at + self.micro_batch] for at in range(0, len(rows), self.micro_batch))

    def _fitting_memory(self, work: Callable[[], T], rows: int) -> T:
        """Do `work`, halving the micro-batch and starting it again whenever memory runs out."""
        while True:
            try:
                return work()
            except CompileError as error:
                cause = str(error).strip().partition("\n")[0]
                raise WaggleError(f"torch.compile failed: {cause}. Leave out --neuron.compile.") from error
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                    raise
            self._shrink(min(self.micro_batch, rows))

    def _shrink(self, failed: int) -> None:
        if failed <= 1:
            raise WaggleError(
                "Out of memory with one row at a time. Try --neuron.gradient_checkpointing, --neuron.precision bf16, "
                "or several GPUs with --neuron.parallel fsdp."
            )
        self.micro_batch = failed // 2
        log.warning("Out of memory: the micro-batch is halved to %d rows", self.micro_batch)

    def _row_losses(self, rows: Sequence[Row]) -> list[Tensor]:
        batches = self._micro_batches(rows)
        return [each for b in batches for each in self._token_losses(b).cpu().split([row.targets for row in b])]

    @torch.no_grad()
    def losses(self, rows: Sequence[Row]) -> Losses:
        """Always in fp32: scoring rests on small differences between them."""
        self.model.eval()
        order = np.argsort([len(row) for row in rows], kind="stable")  # rows of a length need no padding
        found = self._fitting_memory(lambda: self._row_losses([rows[at] for at in order]), len(rows))
        each = torch.cat([found[at] for at in np.argsort(order)]).double().numpy()
        return Losses(each, np.array([row.targets for row in rows]))

    def _backward(self, rows: Sequence[Row], weight: float) -> Tensor:
        """Add the gradient of the rows' summed loss times `weight`, and return that loss."""
        with torch.autocast(self.device.type, self._precision, enabled=self._precision is not None):
            loss = self._token_losses(rows).sum() * weight
        self._scaler.scale(loss).backward()
        return loss.detach()

    def _gradient(self, rows: Sequence[Row], weight: float) -> Tensor:
        def attempt() -> Tensor:
            self.model.zero_grad()
            losses = (self._backward(some, weight) for some in self._micro_batches(rows))
            return sum(losses, torch.zeros((), device=self.device))

        return self._fitting_memory(attempt, len(rows))

    def step(self, rows: Sequence[Row], number: int, share: float = 1.0) -> Tensor:
        """Take inner step `number` of the run, at `share` of its rate.

        Returns the loss of `rows` before it, still on the device, since reading it would make the host wait.
        """
        self.model.train()
        # Each token counts alike, however the step is split into micro-batches and ranks.
        loss = self._gradient(rows, 1 / max(1, sum(row.targets for row in rows)))
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        if self.spec.inner.clip:
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.spec.inner.clip)
            if self._scaler.is_enabled() and not whole(norm).isfinite():  # clipping has spread it to every gradient
                self._scaler.update(self._scaler.get_scale() / 2)
                return loss
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self.spec, number) * share
            self._scaler.step(optimizer)
        self._scaler.update()
        return loss
