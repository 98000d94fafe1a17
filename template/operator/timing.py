"""A planned node's speeds: timed if it is this machine, and worked out from stated rates if it is another."""

from dataclasses import dataclass, replace
from typing import Self

import psutil
import torch

from template.averaging.state import State
from template.data.shards import Row
from template.node.run import settle_in
from template.operator.footprint import row_bytes
from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Model, Spec
from template.training.devices import device_name, free_memory, pick_device
from template.training.learner import Learner
from template.training.outline import Outline
from template.training.tuning import StepTime, made_up_rows, time_step
from template.validator.timings import Costs, Speeds

QUICK_STEP_FLOPS = {"cpu": 2e11, "cuda": 2e14}
BYTES_TO_TIME_A_WEIGHT = 64  # the model, its gradient and optimiser, two states and an update, with room to spare
# The stand-in's width, layers, rows and their length.
STAND_IN = {"cpu": (512, 2, 4, 256), "cuda": (1024, 4, 16, 1024)}
STAND_IN_VOCABULARY = 4096
FP32_SLOWDOWN = 8  # against 16 bits, as is assumed of a device that is given by its rate
LARGER_BATCH = 3  # times the spec's, at which a step is timed again
MADE_UP = "made up"  # the tokenizer of data that is only assumed
# Assumed seconds for each trained weight, to add an update to the average and to take the outer step with its hash.
# On a GPU, they make up the bar for `sync_seconds` in docs/benchmarks.md, which no one has measured.
# On its host, a step is the 40 ns that a miner's whole exchange takes there, shared by four cores.
AVERAGING_ON_A_GPU = (0.25e-9, 5e-9)
AVERAGING_ON_ITS_HOST = (0.5e-9, 10e-9)


def typical_rows(data: DataIndex, count: int) -> list[Row]:
    """Random rows of the data's mean length, since a hotkey with no UID is sent no training shard."""
    per_token = 3 if data.vocab_size <= 1 << 16 else 5  # bytes, with its flags
    mean = int(row_bytes(data) // per_token)
    return made_up_rows(data, count, max(2, min(data.max_length, mean)))


def _timed(spec: Spec, data: DataIndex, compute: Compute) -> tuple[Speeds, Learner]:
    learner = Learner(spec, data, compute)
    layout = settle_in(learner, data, compute)
    speeds = Speeds.measure(learner, State.at_rest(layout, learner.weights()), typical_rows(data, spec.inner.batch))
    return speeds, learner


def _stand_in(spec: Spec, device: torch.device) -> tuple[Spec, DataIndex]:
    width, layers, rows, length = STAND_IN[device.type]
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model = Model(architecture="llama", config=sizes | {"num_attention_heads": width // 64})
    small = spec.changed(model=model.model_dump(), inner={"batch": rows, "max_batch": rows})
    return small, made_up_data(STAND_IN_VOCABULARY, length)


def made_up_data(vocab_size: int, length: int) -> DataIndex:
    """Running text in full rows, and more of it than a node's cache holds."""
    shard = {"digest": "0" * 64, "size": length * (3 if vocab_size <= 1 << 16 else 5), "rows": 1}
    paged = {"share": 100_000, "rows": 1 << 28, "shard_rows": 1 << 16, "page_shards": 1 << 12}
    fields = {"version": 2, "tokenizer": MADE_UP, "vocab_size": vocab_size, "max_length": length, "train": ()}
    page = {"digest": "0" * 64, "size": 0}
    return DataIndex.model_validate(fields | {"validation": [shard], "sets": [paged | {"pages": [page]}]})


@dataclass(frozen=True)
class EstimatedSpeeds:
    """The seconds that a model's work takes, at any batch, and how they were found. See `Speeds` for most of them."""

    step: StepTime
    row: float
    exact_row: float
    member: float
    stepping: float
    how: str
    checkpointing: bool = False  # whether `step` includes it

    def costs(self, spec: Spec) -> Costs:
        step = self.step.of(spec.inner.batch)
        return Speeds(step, self.row, self.exact_row, self.member, self.stepping).costs(spec)

    def scaled(self, *, step: float = 1, row: float = 1, size: float = 1) -> Self:
        """With so many times as long for an inner step, for a row's loss, and for averaging."""
        return replace(
            self,
            step=self.step * step,
            row=self.row * row,
            exact_row=self.exact_row * row,
            member=self.member * size,
            stepping=self.stepping * size,
        )

    @classmethod
    def assumed(cls, outline: Outline, length: int, tflops: float, holds_state: bool) -> Self:
        """For one GPU that sustains `tflops`. It averages and steps if it `holds_state`, or else its host does."""
        rate = tflops * 1e12
        row = outline.row_flops(length) / rate
        member, stepping = AVERAGING_ON_A_GPU if holds_state else AVERAGING_ON_ITS_HOST
        return cls(
            step=StepTime(outline.optimizer_flops / rate, outline.passes * row),
            row=row,
            exact_row=FP32_SLOWDOWN * row,
            member=member * outline.trained,
            stepping=stepping * outline.trained,
            how=f"Nothing was timed. It is assumed that a GPU sustains {tflops:g} TFLOP/s, and that for a billion "
            f"weights {'it' if holds_state else 'its host'} takes {member * 1e9:g} s to average an update and "
            f"{stepping * 1e9:g} s for an outer step.",
        )

    @classmethod
    def here(cls, spec: Spec, data: DataIndex, outline: Outline, compute: Compute) -> Self:
        """Time the spec's own model if that is quick, and otherwise a small one."""
        device = pick_device(compute.device)
        length = len(typical_rows(data, 1)[0])
        room = min(free_memory(device), psutil.virtual_memory().available)
        is_quick = outline.step_flops(spec.inner.batch, length) <= QUICK_STEP_FLOPS[device.type]
        fits = BYTES_TO_TIME_A_WEIGHT * outline.weights <= room
        if is_quick and fits and (spec.model.architecture or data.vocabulary):  # a pretrained one needs its tokenizer
            return cls._of_the_model(spec, data, compute)
        return cls._of_a_stand_in(spec, outline, length, compute, device)

    @classmethod
    def _of_the_model(cls, spec: Spec, data: DataIndex, compute: Compute) -> Self:
        """Steps at two batches tell a row's time from the overhead."""
        speeds, learner = _timed(spec, data, compute)
        batch = spec.inner.batch
        larger = time_step(learner, typical_rows(data, LARGER_BATCH * batch), tries=2)
        return cls(
            step=StepTime.through(batch, speeds.step, LARGER_BATCH * batch, larger),
            row=speeds.row,
            exact_row=speeds.exact_row,
            member=speeds.member,
            stepping=speeds.stepping,
            how=f"The model was timed on {device_name(learner.device)}.",
            checkpointing=learner.checkpointing,
        )

    @classmethod
    def _of_a_stand_in(cls, spec: Spec, outline: Outline, length: int, compute: Compute, device: torch.device) -> Self:
        """Times grow with the arithmetic, and those of averaging with the weights."""
        small, data = _stand_in(spec, device)
        small_outline = Outline.of(small, data.vocab_size)
        speeds, learner = _timed(small, data, compute)
        rate = small_outline.step_flops(small.inner.batch, data.max_length) / speeds.step
        longer = outline.row_flops(length) / small_outline.row_flops(data.max_length)
        larger = outline.trained / small_outline.trained
        millions = small_outline.weights / 1e6
        return cls(
            step=StepTime(outline.optimizer_flops, outline.passes * outline.row_flops(length)) * (1 / rate),
            row=speeds.row * longer,
            exact_row=speeds.exact_row * longer,
            member=speeds.member * larger,
            stepping=speeds.stepping * larger,
            how=f"A model of {millions:.0f}M weights was timed on {device_name(device)}, and scaled.",
            checkpointing=learner.checkpointing,
        )
