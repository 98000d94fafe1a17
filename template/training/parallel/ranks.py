"""One `torchrun` rank's share of a learner."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from template.data.shards import STARTS, Row
from template.errors import WaggleError
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.devices import free_memory, pick_device
from template.training.learner import Learner
from template.training.model import build_model, model_folder, tokens_to_learn
from template.training.parallel.changes import unpack_setup
from template.training.parallel.collectives import from_leader
from template.training.parallel.fsdp import OwnRows, Wire

ROUNDING = 1e-4  # of a parameter's norm, by which its sum may differ between two cards
# A rank with no rows of its own still has to join in each collective. This row has no token to train.
FILLER = Row(np.zeros(2, np.int32), np.array([STARTS, 0], np.uint8))


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _on_every_rank(holds: bool) -> bool:
    dist.all_reduce(everywhere := torch.tensor(int(holds)), dist.ReduceOp.MIN)
    return bool(everywhere)


class RankLearner(Learner):
    """One rank's share. Every rank makes the same calls with the same rows, and takes every n-th."""

    _wire: Wire | None = None  # under FSDP

    def __init__(self, spec: Spec, data: DataIndex, compute: Compute, halt: threading.Event | None = None) -> None:
        self._rank = dist.get_rank()
        self.ranks = rank_count()
        self.sharded = compute.parallel == "fsdp"
        self._host = torch.device("meta" if self._rank else "cpu")
        self._compute = compute
        super().__init__(spec, data, compute, halt)
        narrow = self.precision != "fp32"
        if self._wire is not None and narrow and _on_every_rank(self._wire.has_room_to_keep(free_memory(self.device))):
            self._wire.keep_weights(self.device)

    def _pick_device(self, compute: Compute) -> torch.device:
        if (device := pick_device(compute.device)).type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        return device

    def _build(self, data: DataIndex) -> None:
        if not self.sharded:
            super()._build(data)
            self._built(data)
            return
        own = OwnRows(self._rank, self.ranks)
        model = self.spec.model
        if not model.architecture and any(tokens_to_learn(model_folder(model), model, data)):
            self._prepare(build_model(self.spec, data), data)  # whole, as those tokens start from every rank's rows
        else:
            with own:
                self._prepare(build_model(self.spec, data, own.load), data)
        self._built(data)
        own.shard(self.model, init_device_mesh(self.device.type, (self.ranks,)))
        # Each rank tried the attention on its own rows alone, where a fault may not have shown.
        self._packs = _on_every_rank(self._packs)
        self._by_document = _on_every_rank(self._by_document)
        self._wire = Wire(self.model, self.ranks)

    def _built(self, data: DataIndex) -> None:
        """Called once the spec has made a working model, before any collective."""

    def _fast_precisions(self) -> tuple[str, ...]:
        """Those of the oldest card, so that all ranks scale their gradients alike."""
        everyones: list[tuple[str, ...]] = [()] * self.ranks
        dist.all_gather_object(everyones, super()._fast_precisions())
        return min(everyones, key=len)

    def alone(self) -> Learner:
        """A plain learner around the same model. Under FSDP no rank can work without the others."""
        if self.sharded:
            return self
        plain = Learner.__new__(Learner)
        vars(plain).update(vars(self), ranks=1, _host=torch.device("cpu"))
        return plain

    def _placed(self, parameter: Tensor, values: Tensor) -> Tensor:
        return from_leader(parameter, values)

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        mine = rows[self._rank :: self.ranks]
        most = -(-len(rows) // self.ranks) if self.sharded else len(mine)
        return (mine[at : at + self.micro_batch] or [FILLER] for at in range(0, most, self.micro_batch))

    def _shrink(self, failed: int) -> None:
        if self.sharded:  # the other ranks are inside a collective that this one has left
            raise WaggleError(f"Out of memory under FSDP. Restart with --neuron.micro_batch {max(1, failed // 2)}.")
        super()._shrink(failed)

    def _give_way(self, error: Exception) -> bool:
        """Under FSDP no rank can start a pass again alone. Compiling and the flash kernel give way without that."""
        return not self.sharded and super()._give_way(error)

    def _carrying(self, precision: str) -> AbstractContextManager[None]:
        return nullcontext() if self._wire is None else self._wire.carrying(precision)

    def _all_row_losses(self, rows: Sequence[Row], precision: str) -> list[Tensor]:
        each = torch.zeros(sum(row.targets for row in rows), device=self.device)
        by_row = list(each.split([row.targets for row in rows]))
        with self._carrying(precision):
            own = super()._all_row_losses(rows, precision)
        for mine, found in zip(by_row[self._rank :: self.ranks], own, strict=False):
            mine.copy_(found)
        dist.all_reduce(each)
        return by_row

    def _gradient(self, rows: Sequence[Row], weight: float) -> Tensor:
        if self.sharded:  # FSDP takes the mean over the ranks
            with self._carrying(self.precision):
                loss = super()._gradient(rows, weight * self.ranks) / self.ranks
        else:
            # No collective runs until the rows are done, so one rank can run out of memory and start again alone.
            loss = super()._gradient(rows, weight)
            self._add_up_gradients()
        dist.all_reduce(loss)
        return loss

    def _add_up_gradients(self) -> None:
        self._scaler.scale(torch.zeros((), device=self.device))  # which starts the scaler of a rank that had no rows
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for adding in [dist.all_reduce(parameter.grad, async_op=True) for parameter in self.parameters.values()]:
            adding.wait()

    def load(self, weights: Tensor | None = None) -> None:
        """Rank 0's weights. The others need pass none."""
        super().load(torch.empty(self.size, device="meta") if weights is None else weights)

    def release(self) -> None:
        self._wire = None
        super().release()

    def seed(self, number: int) -> None:
        super().seed(number * self.ranks + self._rank)

    def take_setup(self, packed: bytes) -> None:
        """Step as rank 0 does from now on."""
        setup = unpack_setup(packed, self)
        self.spec = setup.spec
        self.micro_batch = setup.micro_batch or self.micro_batch
        self.optimizers = setup.optimizers
        for optimizer, groups in zip(setup.optimizers, setup.groups, strict=True):
            optimizer.param_groups[:] = groups

    @torch.no_grad()
    def ranks_agree(self) -> bool:
        """Whether all hold the same weights. Under FSDP no two hold any weight in common."""
        if self.sharded:
            return True
        sums = torch.stack([parameter.sum() for parameter in self.parameters.values()])
        norms = torch.stack([parameter.norm() for parameter in self.parameters.values()])
        extremes = torch.stack([sums, -sums])
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return not bool((extremes.sum(0) > ROUNDING * norms).any())
