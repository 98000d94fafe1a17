"""The subnet that a plan is for: what its owner says of it, and the rates that follow."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil
import torch

from template.averaging.parts import Layout
from template.consensus import Calendar
from template.miner.pacing import batch_for
from template.operator.cards import GB, Cards, CardUse
from template.operator.footprint import Footprint
from template.operator.timing import EstimatedSpeeds, typical_rows
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Inner, Spec, Timing
from template.training.devices import pick_device
from template.training.outline import Outline
from template.validator.budget import Budget, Capacity, Disk, overrun_blocks
from template.validator.timings import Costs

LINK_OVERHEAD = 1.1  # a transfer's time over its bytes' at the link's rate
# What is assumed of another machine, where no flag says.
USUAL_TFLOPS = 400.0
USUAL_GPU_GB = 80.0
USUAL_DISK_GB = 1000.0
USUAL_DISK_RATE = 1000.0  # MB/s
LARGE_HOST_BYTES = 10**12


@dataclass(frozen=True)
class Assumptions:
    """The subnet that is planned for. Every node has these cards, and this link in Mbit/s."""

    miners: int
    validators: int = 1
    up: float = 110.0
    down: float = 500.0
    block_time: float = 12.0
    tflops: float | None = None  # of each GPU
    gpus: int = 1  # in each node
    gpu_memory: float | None = None  # GB, in each
    disk: float | None = None  # GB that a validator has free
    disk_rate: float | None = None  # MB/s

    @property
    def is_this_machine(self) -> bool:
        return self.tflops is None and self.gpus == 1 and self.gpu_memory is None


@dataclass(frozen=True)
class MinerWork:
    """What a planned miner gets done in a round."""

    steps: float  # on average, since a step that ends late takes its time from the next round
    batch: int
    busy_share: float  # of the round


def _cards(assumed: Assumptions, compute: Compute) -> Cards | None:
    """None for a node that trains on its CPU."""
    if not assumed.is_this_machine:
        return Cards(assumed.gpus, round((assumed.gpu_memory or USUAL_GPU_GB) * GB))
    device = pick_device(compute.device)
    return Cards(1, torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else None


def _disk(assumed: Assumptions, folder: Path) -> Disk:
    usual = Disk(lambda: USUAL_DISK_GB * GB, USUAL_DISK_RATE * 1e6)
    found = Disk.timed(folder) if assumed.is_this_machine else usual
    free = assumed.disk * GB if assumed.disk else found.free()
    return Disk(lambda: free, assumed.disk_rate * 1e6 if assumed.disk_rate else found.rate)


@dataclass(frozen=True)
class Hardware:
    """A subnet's nodes at work on one model and its data. Once it is made, its methods are only arithmetic.

    It serves for any spec with that model and optimiser.
    """

    assumed: Assumptions
    compute: Compute
    data: DataIndex
    outline: Outline
    row_tokens: int  # in a row of the mean length
    cards: Cards | None
    card_use: CardUse | None
    memory: int  # the host's bytes
    lanes: int  # whole copies of the model in a node
    speeds: EstimatedSpeeds  # of a whole node
    up: float  # bytes a second, as is the next
    down: float
    disk: Disk

    @classmethod
    def of(cls, spec: Spec, data: DataIndex, assumed: Assumptions, compute: Compute, folder: Path) -> Self:
        """If the plan is for this machine, time it, and the disk that holds `folder`. Raises WaggleError."""
        outline = Outline.of(spec, data.vocab_size)
        length = len(typical_rows(data, 1)[0])
        cards = _cards(assumed, compute)
        use = CardUse.of(outline, data.max_length, cards, compute) if cards else None  # with room for the longest row
        if use is None or assumed.is_this_machine:
            speeds = EstimatedSpeeds.here(spec, data, outline, compute)
        else:
            speeds = EstimatedSpeeds.assumed(outline, length, assumed.tflops or USUAL_TFLOPS, use.holds_state)
        if use and use.checkpointing and not speeds.checkpointing:  # which repeats the forward pass
            step = replace(speeds.step, row=speeds.step.row * (1 + 1 / outline.passes))
            speeds = replace(speeds, step=step, checkpointing=True)
        lanes = assumed.gpus if compute.parallel == "ddp" else 1
        return cls(
            assumed=assumed,
            compute=compute,
            data=data,
            outline=outline,
            row_tokens=length,
            cards=cards,
            card_use=use,
            memory=psutil.virtual_memory().total if assumed.is_this_machine else LARGE_HOST_BYTES,
            lanes=lanes,
            # A node's GPUs share each step, and those of one lane share its rows. Collectives are taken to be free.
            speeds=speeds.scaled(step=1 / assumed.gpus, row=lanes / assumed.gpus),
            up=assumed.up * 1e6 / 8 / LINK_OVERHEAD,
            down=assumed.down * 1e6 / 8 / LINK_OVERHEAD,
            disk=_disk(assumed, folder),
        )

    def slowed(self, *, device: float, transfers: float) -> Self:
        """With so many times as long to measure and average updates, and to move them."""
        return replace(
            self,
            speeds=self.speeds.scaled(row=device, size=device),
            up=self.up / transfers,
            down=self.down / transfers,
            disk=replace(self.disk, rate=self.disk.rate / transfers),
        )

    def layout(self, spec: Spec) -> Layout:
        return Layout(spec.codec, self.outline.trained)

    def round_seconds(self, timing: Timing) -> float:
        return timing.blocks * self.assumed.block_time

    def miner_work(self, inner: Inner, timing: Timing) -> MinerWork:
        """A miner trains through the whole round, at the batch that fills it, within the spec's range."""
        seconds = self.round_seconds(timing)
        batch = batch_for(inner, inner.steps * self.speeds.step.batch_in(seconds / inner.steps))
        step = self.speeds.step.of(batch)
        steps = min(inner.steps, seconds / step)
        return MinerWork(steps, batch, min(1.0, inner.steps * step / seconds))

    def reference_seconds(self, timing: Timing) -> float:
        """The time that a validator has for its reference."""
        round_ = Calendar(timing, 0).round(0)
        return (round_.commit + overrun_blocks(round_)) * self.assumed.block_time

    def budget(self, costs: Costs, timing: Timing) -> Budget:
        return Budget.at_the_deadline(costs, Calendar(timing, 0).round(0), self.assumed.block_time, self.lanes)

    def capacity(self, budget: Budget, layout: Layout, max_screened: int) -> Capacity:
        return Capacity.of(budget, layout, self.down, self.disk, max_screened)

    def upload_seconds(self, layout: Layout) -> float:
        """For a miner to send its update to every validator."""
        return self.assumed.validators * layout.update_size / self.up

    def reduce_seconds(self, footprint: Footprint) -> float:
        """The all-reduce and the outer step. A reducer's share of all updates is about one update."""
        return footprint.most_exchanged / min(self.up, self.down) + self.speeds.member + self.speeds.stepping
