"""Several `torchrun` ranks as one learner. Rank 0 runs the program, and the others mirror its learner's calls."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from template.errors import WaggleError
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.learner import Halted, Learner, Losses, pick_device
from template.training.model import build_model
from template.training.own_rows import OwnRows
from template.training.sharded import from_leader
from template.training.shards import STARTS, Row

# A rank with no rows of its own still has to join in each collective. This row has no token to train.
FILLER = Row(np.zeros(2, np.int32), np.array([STARTS, 0], np.uint8))


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _relay(call: tuple[Any, ...] | None = None) -> Any:
    """Rank 0's next call, on every rank. Only one operator's own processes share this group."""
    box = [call]
    dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def _shape_of(values: Tensor) -> Tensor:
    """What the other ranks are told of a tensor. Its values follow by the device's collectives."""
    return values.to("meta") if values.ndim else values


class RankLearner(Learner):
    """One rank's share. Every rank makes the same calls with the same rows, and takes every n-th."""

    def __init__(self, spec: Spec, data: DataIndex, compute: Compute) -> None:
        self._rank, self.ranks = dist.get_rank(), rank_count()
        self.sharded = compute.parallel == "fsdp"
        self._host = torch.device("meta" if self._rank else "cpu")
        self._compute = compute
        super().__init__(spec, data, compute)

    def _pick_device(self, compute: Compute) -> torch.device:
        if (device := pick_device(compute.device)).type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        return device

    def _build(self, data: DataIndex) -> None:
        if not self.sharded:
            super()._build(data)
            self._built(data)
            return
        with OwnRows(self._rank, self.ranks) as own:
            self._prepare(build_model(self.spec, data, own.load), data)
        self._built(data)
        own.shard(self.model, init_device_mesh(self.device.type, (self.ranks,)))
        # Each rank tried the attention on its own rows alone, where a fault may not have shown.
        dist.all_reduce(sound := torch.tensor(int(self._by_document)), dist.ReduceOp.MIN)
        self._by_document = bool(sound)

    def _built(self, data: DataIndex) -> None:
        """Called once the spec has made a working model, before any collective."""

    def _fast_precisions(self) -> tuple[str, ...]:
        """Those of the oldest card, so that all ranks scale their gradients alike."""
        everyones: list[tuple[str, ...]] = [()] * self.ranks
        dist.all_gather_object(everyones, super()._fast_precisions())
        return min(everyones, key=len)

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

    def _all_row_losses(self, rows: Sequence[Row], precision: str) -> list[Tensor]:
        each = torch.zeros(sum(row.targets for row in rows), device=self.device)
        by_row = list(each.split([row.targets for row in rows]))
        own = super()._all_row_losses(rows, precision)
        for mine, found in zip(by_row[self._rank :: self.ranks], own, strict=False):
            mine.copy_(found)
        dist.all_reduce(each)
        return by_row

    def _gradient(self, rows: Sequence[Row], weight: float) -> Tensor:
        if self.sharded:  # FSDP takes the mean over the ranks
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

    def seed(self, number: int) -> None:
        super().seed(number * self.ranks + self._rank)


class Leader(RankLearner):
    """Rank 0's learner, which announces each call before it makes it."""

    def _built(self, data: DataIndex) -> None:
        _relay(("build", self.spec, data, self._compute))

    def _announce(self, *call: Any) -> None:
        if self.halt.is_set():
            raise Halted
        if self.device.type == "cuda":  # the current device belongs to the thread
            torch.cuda.set_device(self.device)
        _relay(call)

    def _check_halt(self) -> None:
        """A call that has been announced must run to its end."""

    def configure(self, micro_batch: int, compiled: bool) -> None:
        self._announce("configure", micro_batch, compiled)
        super().configure(micro_batch, compiled)

    def weights(self) -> Tensor:
        self._announce("weights")
        return super().weights()

    def load(self, weights: Tensor | None = None) -> None:
        self._announce("load")
        super().load(weights)

    def load_moved(self, weights: Tensor, delta: Tensor, step: float, embeddings: bool = True) -> None:
        self._announce("load")  # to the others, these are weights like any
        super().load_moved(weights, delta, step, embeddings)

    def memory(self) -> dict[str, Tensor]:
        self._announce("memory")
        return super().memory()

    def recall(self, memory: Mapping[str, Tensor]) -> None:
        self._announce("recall", {label: _shape_of(values) for label, values in memory.items()})
        super().recall(memory)

    def rest(self) -> None:
        self._announce("rest")
        super().rest()

    def seed(self, number: int) -> None:
        self._announce("seed", number)
        super().seed(number)

    def losses(self, rows: Sequence[Row], precision: str = "fp32") -> Losses:
        self._announce("losses", rows, precision)
        return super().losses(rows, precision)

    def step(self, rows: Sequence[Row], number: int, share: float = 1.0) -> Tensor:
        self._announce("step", rows, number, share)
        return super().step(rows, number, share)


def make_learner(spec: Spec, data: DataIndex, compute: Compute) -> Learner:
    return (Leader if rank_count() > 1 else Learner)(spec, data, compute)


def _mirror() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # rank 0 may need this rank in order to save, and then dismisses it
    learner = None
    while (call := _relay()) is not None:
        name, *args = call
        if name == "build":
            learner = RankLearner(*args)
        else:
            getattr(learner, name)(*args)


@contextmanager
def leading(compute: Compute) -> Iterator[None]:
    """Under `torchrun`, only rank 0 enters this block. The others serve it, and exit when it leaves."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if pick_device(compute.device).type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(days=365))  # ranks idle for as long as rank 0 waits for a run
    try:
        if dist.get_rank():
            _mirror()
            sys.exit(0)
        try:
            yield
        except (WaggleError, SystemExit):
            _relay(None)
            raise
        _relay(None)
    finally:
        dist.destroy_process_group()
