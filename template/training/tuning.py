"""What a learner finds out before its first round: its micro-batch, whether compiling pays, and what room is left."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from template.data.shards import STARTS, TRAINED, Row
from template.protocol import DataIndex
from template.settings import Compute
from template.training.devices import device_name, free_memory
from template.training.learner import Learner

CPU_TOKENS = 4096  # in a forward pass, beyond which more are no faster
GPU_TOKENS = 32_768
GPU_HEADROOM = 2 << 30  # bytes, for the logits and Muon's stacks
LEAST_ROWS = 2  # in a micro-batch, that a reserve must leave room for
LEAST_TO_COMPILE = 20_000_000  # weights
log = logging.getLogger(__name__)


def made_up_rows(data: DataIndex, count: int, length: int) -> list[Row]:
    """Random tokens, for timing before any shard has been fetched. Running text gets two documents in a row."""
    flags = np.full(length, TRAINED, np.uint8)
    flags[[0, 0 if data.answers else length // 3]] = STARTS
    tokens = np.random.default_rng(0).integers(data.vocab_size, size=(count, length), dtype=np.int32)
    return [Row(row, flags) for row in tokens]


def rehearse(learner: Learner, rows: Sequence[Row]) -> float:
    """The seconds that a step takes. Its rate is zero, so the weights stay as they are."""
    began = time.monotonic()
    float(learner.step(rows, 0, 0.0))
    return time.monotonic() - began


def _kept_for_backward(learner: Learner, data: DataIndex, length: int) -> int:
    """Bytes, in a step of one row for each rank."""
    sizes = []

    def count(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        rehearse(learner, made_up_rows(data, learner.ranks, length))
    return sum(sizes)


def _row_bytes(learner: Learner, data: DataIndex, compute: Compute) -> int:
    """What each row of a micro-batch takes. Weights are kept whatever the length, so two lengths are compared."""
    short = max(2, data.max_length // 2)
    more = _kept_for_backward(learner, data, data.max_length) - _kept_for_backward(learner, data, short)
    # Checkpointing hides what one block takes again, and FSDP cannot start a step again if memory runs out.
    caution = 2 if compute.gradient_checkpointing or learner.sharded else 1
    return max(1, caution * more * data.max_length // max(1, data.max_length - short))


def _compiling_pays(learner: Learner, data: DataIndex) -> tuple[bool, str]:
    """With the reason. It leaves the blocks compiled, if it has tried them."""
    if learner.device.type == "cpu":
        return False, "it does not pay on a CPU"
    if data.answers or learner.model.num_parameters() < LEAST_TO_COMPILE:
        return False, "it does not pay for a small model, or for rows of many lengths"
    log.info("Trying torch.compile, which can take a minute or two")
    seconds = []
    for compiled in (False, True):
        learner.configure(learner.micro_batch, compiled)
        rows = made_up_rows(data, learner.micro_batch * learner.ranks, data.max_length)
        seconds.append(min(rehearse(learner, rows) for _ in range(3)))
    if not learner.compiled:
        return False, "it failed"
    return seconds[1] < seconds[0], f"a step takes {seconds[1]:.2f} s with it, and {seconds[0]:.2f} s without"


def tune(learner: Learner, data: DataIndex, compute: Compute, *, reserve: int = 0) -> bool:
    """Settle and log whatever `compute` leaves open. The weights stay as they are.

    Returns whether the device has room for `reserve` bytes beside training. If it has, they are left free.
    """
    on_cpu = learner.device.type == "cpu"
    learner.configure(1, False)
    row_bytes = _row_bytes(learner, data, compute)
    free = free_memory(learner.device) - (0 if on_cpu else GPU_HEADROOM)  # with gradients and optimisers in place
    has_room = not on_cpu and free >= reserve + row_bytes * (compute.micro_batch or LEAST_ROWS)
    fitting = (free - reserve * has_room) // row_bytes
    useful = (CPU_TOKENS if on_cpu else GPU_TOKENS) // data.max_length
    power_of_two = 1 << max(1, min(fitting, useful)).bit_length() - 1
    learner.configure(compute.micro_batch or power_of_two, False)

    compiled, why = _compiling_pays(learner, data) if compute.compile is None else (compute.compile, "as set")
    learner.configure(learner.micro_batch, compiled)
    if learner.compiled:  # so that no round waits for a graph
        rehearse(learner, rows := made_up_rows(data, learner.micro_batch * learner.ranks, data.max_length))
        for precision in learner.score_precisions[:1]:
            learner.losses(rows, precision)
    learner.rest()
    best = f"the fastest that {device_name(learner.device)} trains well in"
    log.info("Precision: %s (%s)", learner.precision, best if compute.precision == "auto" else "as set")
    found = f"memory has room for {max(1, fitting):,}, and over {max(1, useful):,} would be no faster"
    log.info("Micro-batch: %d rows (%s)", learner.micro_batch, "as set" if compute.micro_batch else found)
    why = why if learner.compiled == compiled else "it failed"
    log.info("torch.compile: %s (%s)", "on" if learner.compiled else "off", why)
    return has_room
