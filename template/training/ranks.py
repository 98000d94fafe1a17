"""Several `torchrun` ranks as one learner. Rank 0 runs the program, and the others mirror its learner's calls."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from template.errors import WaggleError
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.learner import Halted, Learner, Losses, pick_device
from template.training.model import blocks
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


class RankLearner(Learner):
    """One rank's share. Every rank makes the same calls with the same rows, and takes every n-th."""

    def _place(self, data: DataIndex, compute: Compute) -> Callable[..., Any]:
        self._rank, self._ranks, self._sharded = dist.get_rank(), rank_count(), compute.parallel == "fsdp"
        if self.device.type == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        if not self._sharded:
            return DistributedDataParallel(self.model.to(self.device), broadcast_buffers=False)
        mesh = init_device_mesh(self.device.type, (self._ranks,))
        for module in (*blocks(self.model), self.model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        placed: Callable[..., Any] = self.model
        return placed

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        mine = rows[self._rank :: self._ranks]
        most = -(-len(rows) // self._ranks) if self._sharded else len(mine)
        return (mine[at : at + self.micro_batch] or [FILLER] for at in range(0, most, self.micro_batch))

    def _shrink(self, failed: int) -> None:
        if self._sharded:  # the other ranks are inside a collective that this one has left
            raise WaggleError(f"Out of memory under FSDP. Restart with --neuron.micro_batch {max(1, failed // 2)}.")
        super()._shrink(failed)

    def _row_losses(self, rows: Sequence[Row]) -> list[Tensor]:
        each = torch.zeros(sum(row.targets for row in rows))
        by_row = list(each.split([row.targets for row in rows]))
        forward, self._forward = self._forward, self.model  # DDP has no part in a pass without gradients
        try:
            for mine, found in zip(by_row[self._rank :: self._ranks], super()._row_losses(rows), strict=False):
                mine.copy_(found)
        finally:
            self._forward = forward
        dist.all_reduce(each)
        return by_row

    def _gradient(self, rows: Sequence[Row], weight: float) -> Tensor:
        weight *= self._ranks  # both kinds of parallelism take the mean over ranks
        if isinstance(self._forward, DistributedDataParallel):
            # No collective runs until the rows are done, so one rank can run out of memory and start again alone.
            with self._forward.no_sync():
                loss = super()._gradient(rows, weight)
            self._backward([FILLER], 0)
        else:
            loss = super()._gradient(rows, weight)
        dist.all_reduce(loss)
        return loss / self._ranks

    def load(self, weights: Tensor | None = None) -> None:
        weights = torch.empty(self.size) if weights is None else weights
        dist.broadcast(weights, 0)
        super().load(weights)

    def seed(self, number: int) -> None:
        super().seed(number * self._ranks + self._rank)


class Leader(RankLearner):
    """Rank 0's learner, which announces each call before it makes it."""

    def _place(self, data: DataIndex, compute: Compute) -> Callable[..., Any]:
        _relay(("build", self.spec, data, compute))
        return super()._place(data, compute)

    def _announce(self, *call: Any) -> None:
        if self.halt.is_set():
            raise Halted
        if self.device.type == "cuda":  # the current device belongs to the thread
            torch.cuda.set_device(self.device)
        _relay(call)

    def _check_halt(self) -> None:
        """A call that has been announced must run to its end."""

    def weights(self) -> Tensor:
        self._announce("weights")
        return super().weights()

    def load(self, weights: Tensor | None = None) -> None:
        self._announce("load")
        super().load(weights)

    def memory(self) -> dict[str, Tensor]:
        self._announce("memory")
        return super().memory()

    def recall(self, memory: Mapping[str, Tensor]) -> None:
        self._announce("recall", memory)
        super().recall(memory)

    def seed(self, number: int) -> None:
        self._announce("seed", number)
        super().seed(number)

    def losses(self, rows: Sequence[Row]) -> Losses:
        self._announce("losses", rows)
        return super().losses(rows)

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
