"""A model on this machine's device: training steps, losses row by row, and its weights as one flat vector."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from template.data.shards import Row
from template.errors import WaggleError, first_line
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.attention import attend_by_document, flash_works, keeps_documents_apart, model_inputs
from template.training.batches import collate
from template.training.blocks import Blocks
from template.training.devices import computing_in, fast_precisions, is_out_of_memory, pick_device
from template.training.loss import RouterLoss, TokenLosses
from template.training.model import CausalLM, blocks, build_model, embedding_ids, load_whole
from template.training.optimizers import learning_rate, make_optimizers
from template.training.parallel.collectives import whole
from template.training.products import fuse_layers

NOTE_SECONDS = 30
UNTUNED_MICRO_BATCH = 16
log = logging.getLogger(__name__)
T = TypeVar("T")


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


class Meter:
    """Counts the tokens and the seconds of training."""

    def __init__(self) -> None:
        self._tokens = 0
        self._seconds = 0.0
        self._since = self._noted = time.monotonic()

    def start(self) -> None:
        self._since = self._noted = time.monotonic()

    def count(self, tokens: int, done: int, steps: int) -> None:
        """Add the time since the last call."""
        now = time.monotonic()
        self._tokens = self._tokens + tokens
        self._seconds = self._seconds + now - self._since
        self._since = now
        if now > self._noted + NOTE_SECONDS:
            self._noted = now
            log.info("Training: step %d of %d", done, steps)

    def take(self) -> dict[str, float]:
        """The figures since the last call."""
        tokens = self._tokens
        seconds = self._seconds
        self._tokens = 0
        self._seconds = 0.0
        return {"tokens": tokens, "training_seconds": seconds, "tokens_per_second": tokens / (seconds or 1)}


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


class Learner:
    """Trains and measures one model. A fast path that fails gives way to the plain one, with a warning.

    It starts with whatever `compute` sets. `tuning.tune` finds out the rest. Once `halt` is set, its work
    ends with Halted.
    """

    ranks = 1
    sharded = False
    _packs = True  # whether a row may hold several documents
    _router: RouterLoss | None = None
    _host = torch.device("cpu")  # where weights and the optimisers' memory are gathered

    def __init__(self, spec: Spec, data: DataIndex, compute: Compute, halt: threading.Event | None = None) -> None:
        if compute.threads:
            torch.set_num_threads(compute.threads)
        self.spec = spec
        self.halt = halt or threading.Event()
        self.meter = Meter()
        self.device = self._pick_device(compute)
        self.micro_batch = compute.micro_batch or UNTUNED_MICRO_BATCH
        self._build(data)
        self._blocks = Blocks(blocks(self.model))
        self._blocks.compiled = bool(compute.compile)
        self._blocks.checkpointed = bool(compute.gradient_checkpointing)
        self._may_checkpoint = compute.gradient_checkpointing is None
        self.parameters = {name: p for name, p in sorted(self.model.named_parameters()) if p.requires_grad}
        self._map = WeightMap(self.parameters)
        self.size = self._map.size
        embeddings = embedding_ids(self.model)
        self.embedding_ranges = [self._map.spans[name] for name, p in self.parameters.items() if id(p) in embeddings]
        self.optimizers = make_optimizers(self.model, spec.inner, self.ranks)

        fast = self._fast_precisions()
        # The flash kernel needs the same generation of cards as bf16 does.
        self._flash = self._by_document and "bf16" in fast and flash_works(self.device)
        self.precision = next(iter(fast), "fp32") if compute.precision == "auto" else compute.precision
        self._scaler = torch.amp.GradScaler(self.device.type, init_scale=1024, enabled=self.precision == "fp16")
        # Worth trying for a measurement, in order. fp16 is as fast as bf16, and eight times as fine.
        tried = reversed(fast) if compute.score_precision == "auto" else [compute.score_precision]
        self.score_precisions = tuple(name for name in tried if name != "fp32")

    def _pick_device(self, compute: Compute) -> torch.device:
        return pick_device(compute.device)

    def _build(self, data: DataIndex) -> None:
        """Make the model, on its device. A pretrained one is read straight there."""
        self._prepare(build_model(self.spec, data, partial(load_whole, device=self.device)), data)
        self.model.to(self.device)

    def _prepare(self, model: CausalLM, data: DataIndex) -> None:
        """Take up a model, and give it its faster forms."""
        self.model = model
        self._packs = keeps_documents_apart(model)
        if not self._packs:
            log.info("This model carries state along a row, so it takes each document as a row of its own")
        self._by_document = self._packs and attend_by_document(model, data.max_length)
        self._losses_of = TokenLosses(model)
        self._router = RouterLoss.of(model)
        fuse_layers(model)

    def _fast_precisions(self) -> tuple[str, ...]:
        return fast_precisions(self.device)

    @property
    def compiled(self) -> bool:
        return self._blocks.compiled

    @property
    def checkpointing(self) -> bool:
        return self._blocks.checkpointed

    @property
    def blocks(self) -> int:
        return self._blocks.count

    def configure(self, micro_batch: int, compiled: bool, checkpointing: bool) -> None:
        self.micro_batch = micro_batch
        self._blocks.compiled = compiled
        self._blocks.checkpointed = checkpointing

    def alone(self) -> "Learner":
        """This rank's model, to measure with while the other ranks do the same with theirs."""
        return self

    def other_ranks(self) -> list[Callable[..., Any]]:
        """A way to ask each of those that can work alone."""
        return []

    def make_on_other_ranks(self, make: Callable[["Learner", None], object]) -> None:
        """Each of those puts `kind(its learner, *arguments)` in its lane, all at once. This does not wait for them."""

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector, by parameter name."""
        return self._map.named(weights)

    def flat(self, named: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `named`. Raises WaggleError for a checkpoint of another model."""
        return self._map.flat(named)

    @torch.no_grad()
    def weights(self) -> Tensor:
        """The trainable weights as a flat fp32 copy on the CPU, in order of name. Tied weights count once."""
        flat = torch.empty(self.size, device=self._host)
        for name, values in self.named(flat).items():
            values.copy_(whole(self.parameters[name]))
        return flat

    @torch.no_grad()
    def load(self, weights: Tensor) -> None:
        for name, values in self.named(weights).items():
            self.parameters[name].copy_(self._placed(self.parameters[name], values))

    @torch.no_grad()
    def load_moved(self, weights: Tensor, delta: Tensor, step: float, embeddings: bool = True) -> None:
        """Load `weights` − `step` × `delta`, worked out where they lie. Without `embeddings`, those do not move."""
        alone = self.ranks == 1 and not self.sharded
        for name, parameter in self.parameters.items():
            span = self._map.spans[name]
            base = weights[span].view(parameter.shape)
            move = delta[span].view(parameter.shape)
            if not embeddings and span in self.embedding_ranges:
                parameter.copy_(self._placed(parameter, base))
            elif alone and base.device == parameter.device:  # in one pass, with no memory taken
                torch.sub(base, move, alpha=step, out=parameter)
            else:
                parameter.copy_(self._placed(parameter, torch.sub(base, move, alpha=step)))

    def _placed(self, parameter: Tensor, values: Tensor) -> Tensor:
        """`values` as this rank holds the parameter."""
        return values.to(parameter.device)

    def optimizer_state(self) -> dict[str, Tensor]:
        """All that the optimisers carry from step to step, on the CPU."""
        kept = {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        for name, parameter in self.parameters.items():
            for optimizer in self.optimizers:
                for key, value in optimizer.state.get(parameter, {}).items():
                    kept[f"{name}/{key}"] = whole(value).to(self._host)
        return kept

    def load_optimizer_state(self, memory: Mapping[str, Tensor]) -> None:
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
                placed = value.to(self.device) if value.ndim == 0 else self._placed(parameter, value)
                owners[id(parameter)].state[parameter][key] = placed.clone()
        if scaler:
            self._scaler.load_state_dict(scaler)

    def free_memory(self) -> None:
        """Give back the memory that only training needs. The optimisers start afresh."""
        self.model.zero_grad()
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def release(self) -> None:
        """Give back all its memory, for good. Only `named` and `flat` work afterwards."""
        if self.compiled:
            torch.compiler.reset()  # or its graphs would count against the next learner's
        del self.model, self._losses_of
        self.parameters = {}
        self.optimizers = []
        gc.collect()  # a model's modules and hooks refer to each other

    def seed(self, number: int) -> None:
        """Seed dropout."""
        torch.manual_seed(number)

    def _check_halt(self) -> None:
        if self.halt.is_set():
            raise Halted

    def _token_losses(self, rows: Sequence[Row]) -> Tensor:
        self._check_halt()
        batch = collate(rows, self.device)
        return self._losses_of(batch, model_inputs(batch, by_document=self._by_document, flash=self._flash))

    def _as_taken(self, rows: Sequence[Row]) -> Sequence[Row]:
        """The same trained tokens, in the same order, in rows that the model can take."""
        return rows if self._packs else [document for row in rows for document in row.documents()]

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        return (rows[at : at + self.micro_batch] for at in range(0, len(rows), self.micro_batch))

    def _persisting(self, work: Callable[[], T], rows: int) -> T:
        """Do `work`. After a failure it starts again, with half the micro-batch or with one fast path less."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    self._shrink(min(self.micro_batch, rows))
                elif not self._give_way(error):
                    raise

    def _shrink(self, failed: int) -> None:
        if failed > 1:
            self.micro_batch = failed // 2
            log.warning("Out of memory: the micro-batch is halved to %d rows", self.micro_batch)
        elif self.model.training and self._may_checkpoint and not self.checkpointing:
            self._blocks.checkpointed = True
            log.warning("Out of memory with one row at a time: going on with gradient checkpointing")
        else:
            cure = "a larger GPU" if self.checkpointing else "--neuron.gradient_checkpointing"
            raise WaggleError(
                f"Out of memory with one row at a time. Try {cure}, or several GPUs with --neuron.parallel fsdp."
            )

    def _give_way(self, error: Exception) -> bool:
        """Drop the likeliest fast path. False if none is left."""
        if self.compiled:
            self._blocks.give_way(error)
        elif self._flash:
            self._flash = False
            log.warning("Going on without flash attention, after this failure: %s", first_line(error))
        elif self.model.training and self.precision != "fp32":
            log.warning("Going on in fp32, as training in %s failed: %s", self.precision, first_line(error))
            self.precision = "fp32"  # the scaler stays, as other ranks may still need it
        elif not self.model.training and self.score_precisions:
            self.score_precisions = ()
            log.warning("Measuring in fp32 from now on, after this failure: %s", first_line(error))
        else:
            return False
        return True

    def _row_losses(self, rows: Sequence[Row], precision: str) -> list[Tensor]:
        """On the device. A precision that has failed gives NaN, which sends whoever asked on to fp32."""
        if precision != "fp32" and not self.score_precisions:
            return [torch.full((row.targets,), torch.nan, device=self.device) for row in rows]
        with computing_in(precision, self.device):
            batches = self._micro_batches(rows)
            return [each for b in batches for each in self._token_losses(b).split([row.targets for row in b])]

    def _all_row_losses(self, rows: Sequence[Row], precision: str) -> list[Tensor]:
        return self._persisting(lambda: self._row_losses(rows, precision), len(rows))

    @torch.no_grad()
    def losses(self, rows: Sequence[Row], precision: str = "fp32") -> Losses:
        """`precision` is fp32 or one of `score_precisions`. The host waits for the device once, at the end."""
        self.model.eval()
        taken = self._as_taken(rows)
        order = np.argsort([len(row) for row in taken], kind="stable")  # rows of a length need no padding
        found = self._all_row_losses([taken[at] for at in order], precision)
        each = torch.cat([found[at] for at in np.argsort(order)]).cpu().double().numpy()
        return Losses(each, np.array([row.targets for row in rows]))

    def _training_losses(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor | None]:
        """The tokens' summed loss, and the router loss of a mixture of experts, counted once for each token."""
        if self._router is None:
            return self._token_losses(rows).sum(), None
        self._check_halt()
        batch = collate(rows, self.device, whole=True)
        assert batch.real is not None
        inputs = model_inputs(batch, by_document=self._by_document, flash=self._flash)
        losses, output = self._losses_of.with_output(batch, self._router.inputs(inputs, batch.real))
        balance = getattr(output, "aux_loss", None)
        return losses.sum(), None if balance is None else balance * self._router.coefficient * len(batch.labels)

    def _backward(self, rows: Sequence[Row], weight: float) -> Tensor:
        """Add the gradient of the rows' summed loss times `weight`, and return that loss, less any router loss."""
        with computing_in(self.precision, self.device):
            summed, balance = self._training_losses(rows)
            loss = summed * weight
        self._scaler.scale(loss if balance is None else loss + balance * weight).backward()
        return loss.detach()

    def _gradient(self, rows: Sequence[Row], weight: float) -> Tensor:
        def attempt() -> Tensor:
            self.model.zero_grad()
            losses = (self._backward(some, weight) for some in self._micro_batches(rows))
            return sum(losses, torch.zeros((), device=self.device))

        return self._persisting(attempt, len(rows))

    def step(self, rows: Sequence[Row], number: int, share: float = 1.0) -> Tensor:
        """Take inner step `number` of the run, at `share` of its rate.

        Returns the loss of `rows` before it, still on the device, since reading it would make the host wait. Only
        fp16 waits at all, once, to see whether its gradients have overflowed.
        """
        self.model.train()
        rows = rows if self._packs else sorted(self._as_taken(rows), key=len)
        # Each token counts alike, however the step is split into micro-batches and ranks.
        loss = self._gradient(rows, 1 / max(1, sum(row.targets for row in rows)))
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        if self.spec.inner.clip or self._scaler.is_enabled():
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.spec.inner.clip or torch.inf)
            if self._scaler.is_enabled() and not whole(norm).isfinite():
                self._scaler.update(self._scaler.scale(torch.full((), 0.5, device=self.device)))  # half, with no wait
                return loss
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self.spec, number) * share
            optimizer.step()
        self._scaler.update()
        return loss
