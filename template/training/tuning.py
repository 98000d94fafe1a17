"""What a learner finds out before its first round: what fits its device, and whether compiling pays.

`fit` makes the choices. `tune` gives it sizes that it has measured, and `waggle plan` sizes that it has worked out.
"""

import logging
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from template.data.shards import STARTS, TRAINED, Row
from template.protocol import DataIndex
from template.settings import Compute
from template.training.devices import device_name, free_memory
from template.training.learner import Learner
from template.training.model import embedding_ids

CPU_TOKENS = 4096  # in a forward pass, beyond which more are no faster
GPU_TOKENS = 32_768
GPU_HEADROOM = 2 << 30  # bytes, for the logits and Muon's stacks
USABLE_SHARE = 0.9  # of what is then free. The allocator loses some in gaps.
LEAST_ROWS = 2  # in a micro-batch, that the state must leave room for
GATHERED_BYTES = 12  # for each weight that FSDP has gathered: itself, its gradient, and the buffer that it travels in
SHORT_ROW = 128  # tokens, which fit wherever training can
LEAST_TO_COMPILE = 20_000_000  # weights
MOST_OVERHEAD = 0.5  # of a large step's time. A noisy timing that gave more would make a miner's batch swing.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Activations:
    """What one row keeps for the backward pass."""

    kept: int  # bytes, with no checkpointing
    tokens: int
    width: int
    blocks: int
    copies: int  # bytes of the weights in 16 bits, which a pass keeps whatever its rows

    def beside_rows(self, checkpointing: bool) -> int:
        return self.copies // max(1, self.blocks) if checkpointing else self.copies

    def needed(self, checkpointing: bool) -> int:
        """In bytes. The backward pass takes a block's share again. Checkpointing keeps each block's input in fp32."""
        block = self.kept // max(1, self.blocks)
        kept = 4 * self.tokens * self.width * self.blocks + block if checkpointing else self.kept
        return max(1, kept + block)


@dataclass(frozen=True)
class Fit:
    """What is chosen for a device."""

    micro_batch: int
    checkpointing: bool
    holds_state: bool
    fitting: int  # the rows that memory has room for
    useful: int  # the rows beyond which a pass is no faster


def gathered_bytes(weights: int, in_the_ends: int, blocks: int) -> int:
    """What FSDP holds whole during a pass: the embedding and the head, and one block."""
    return GATHERED_BYTES * (in_the_ends + (weights - in_the_ends) // max(1, blocks))


def fit(row: Activations, free: int, state: int, compute: Compute, *, on_cpu: bool) -> Fit:
    """Settle what `compute` leaves open.

    `free` is the bytes left beside the weights, the gradients and the optimisers. The device also holds the `state`,
    of that many bytes, if that does not cost checkpointing or the least micro-batch.
    """
    free = free if on_cpu else int(USABLE_SHARE * (free - GPU_HEADROOM))
    checkpointing = compute.gradient_checkpointing
    if checkpointing is None:
        checkpointing = row.beside_rows(False) + row.needed(False) > free
    free -= row.beside_rows(checkpointing)
    needed = row.needed(checkpointing)
    holds_state = not on_cpu and free >= state + needed * (compute.micro_batch or LEAST_ROWS)
    fitting = max(0, (free - state * holds_state) // needed)
    useful = max(1, (CPU_TOKENS if on_cpu else GPU_TOKENS) // row.tokens)
    power_of_two = 1 << max(1, min(fitting, useful)).bit_length() - 1
    return Fit(compute.micro_batch or power_of_two, checkpointing, holds_state, fitting, useful)


def made_up_rows(data: DataIndex, count: int, length: int) -> list[Row]:
    """Random tokens, for timing before any shard has been fetched. Running text gets two documents in a row."""
    flags = np.full(length, TRAINED, np.uint8)
    flags[[0, 0 if data.answers else length // 3]] = STARTS
    tokens = np.random.default_rng(0).integers(data.vocab_size, size=(count, length), dtype=np.int32)
    return [Row(row, flags) for row in tokens]


def time_step(learner: Learner, rows: Sequence[Row], tries: int = 1) -> float:
    """The seconds that a step takes, at the best of its `tries`. Its rate is zero, so the weights stay as they are."""
    return min(timeit.repeat(lambda: float(learner.step(rows, 0, 0.0)), timer=time.monotonic, number=1, repeat=tries))


@dataclass(frozen=True)
class StepTime:
    """The seconds that an inner step takes."""

    overhead: float  # whatever its batch, which is mostly the optimiser's
    row: float  # for each row

    @classmethod
    def through(cls, few: int, short: float, many: int, long: float) -> Self:
        """From a step of `few` rows that took `short` seconds, and one of `many` that took `long`."""
        overhead = (short * many - long * few) / (many - few) if many > few else 0.0
        overhead = min(max(0.0, overhead), MOST_OVERHEAD * long)
        return cls(overhead, (long - overhead) / many)

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.overhead * factor, self.row * factor)

    def of(self, batch: int) -> float:
        return self.overhead + batch * self.row

    def batch_in(self, seconds: float) -> float:
        """The batch at which a step takes that long."""
        return (seconds - self.overhead) / self.row


def _kept_for_backward(learner: Learner, data: DataIndex, rows: int, length: int) -> int:
    """Bytes, in a step of so many rows for each rank."""
    storages = {}

    def count(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    learner.configure(rows, learner.compiled, checkpointing=False)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        time_step(learner, made_up_rows(data, rows * learner.ranks, length))
    kept = sum(storages.values())
    storages.clear()
    return kept


def _activations(learner: Learner, data: DataIndex) -> Activations:
    """A whole row may not fit, and weights are kept whatever the length. So two short rows are compared."""
    longer = min(SHORT_ROW, data.max_length)
    shorter = max(2, longer // 2)
    more = _kept_for_backward(learner, data, 1, longer) - _kept_for_backward(learner, data, 1, shorter)
    width = learner.model.config.get_text_config().hidden_size
    kept = more * data.max_length // max(1, longer - shorter)
    in_fp32 = sum(each.numel() for each in learner.model.parameters() if each.dtype == torch.float32)
    return Activations(kept, data.max_length, width, learner.blocks, 0 if learner.precision == "fp32" else 2 * in_fp32)


def _free_for_rows(learner: Learner) -> int:
    """Bytes, with gradients and optimisers in place."""
    free = free_memory(learner.device)
    if not learner.sharded:
        return free
    parameters = list(learner.model.parameters())
    ends = embedding_ids(learner.model)
    in_the_ends = sum(each.numel() for each in parameters if id(each) in ends)
    return free - gathered_bytes(sum(map(Tensor.numel, parameters)), in_the_ends, learner.blocks)


def _compiling_pays(learner: Learner, data: DataIndex, found: Fit) -> tuple[bool, str]:
    """With the reason."""
    if learner.device.type == "cpu":
        return False, "it does not pay on a CPU"
    if data.answers or learner.model.num_parameters() < LEAST_TO_COMPILE:
        return False, "it does not pay for a small model, or for rows of many lengths"
    log.info("Trying torch.compile, which can take a minute or two")
    seconds = []
    for compiled in (False, True):
        learner.configure(found.micro_batch, compiled, found.checkpointing)
        rows = made_up_rows(data, found.micro_batch * learner.ranks, data.max_length)
        seconds.append(time_step(learner, rows, tries=3))
    if not learner.compiled:
        return False, "it failed"
    return seconds[1] < seconds[0], f"a step takes {seconds[1]:.2f} s with it, and {seconds[0]:.2f} s without"


def tune(learner: Learner, data: DataIndex, compute: Compute, *, reserve: int = 0) -> bool:
    """Settle and log whatever `compute` leaves open. The weights stay as they are.

    Returns whether the device has room for `reserve` bytes beside training. If it has, they are left free.
    """
    on_cpu = learner.device.type == "cpu"
    learner.configure(1, compiled=False, checkpointing=False)
    row = _activations(learner, data)
    free = _free_for_rows(learner)
    found = fit(row, free, reserve, compute, on_cpu=on_cpu)

    compiled, why = _compiling_pays(learner, data, found) if compute.compile is None else (compute.compile, "as set")
    learner.configure(found.micro_batch, compiled, found.checkpointing)
    if compiled and found.fitting > 1 and not found.checkpointing:  # compiled blocks keep less, so more rows fit
        two, three = (_kept_for_backward(learner, data, rows, data.max_length) for rows in (2, 3))
        found = fit(replace(row, kept=three - two), free, reserve, compute, on_cpu=on_cpu)
        learner.configure(found.micro_batch, learner.compiled, found.checkpointing)
    if learner.compiled:  # so that no round waits for a graph
        time_step(learner, made_up_rows(data, learner.micro_batch * learner.ranks, data.max_length))
    learner.free_memory()
    _log_choices(learner, compute, found, why if learner.compiled == compiled else "it failed")
    return found.holds_state


def _log_choices(learner: Learner, compute: Compute, found: Fit, why_compiled: str) -> None:
    best = f"the fastest that {device_name(learner.device)} trains well in"
    log.info("Precision: %s (%s)", learner.precision, best if compute.precision == "auto" else "as set")
    room = f"memory has room for {max(1, found.fitting):,}, and over {found.useful:,} would be no faster"
    log.info("Micro-batch: %d rows (%s)", learner.micro_batch, "as set" if compute.micro_batch else room)
    if learner.checkpointing:
        why = "as set" if compute.gradient_checkpointing else "a row does not fit without it"
        log.info("Gradient checkpointing: on (%s)", why)
    log.info("torch.compile: %s (%s)", "on" if learner.compiled else "off", why_compiled)
