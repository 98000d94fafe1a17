"""`waggle plan`: what a run will ask of its nodes, by this machine's speed and the validator's own rules."""

from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.filesize import decimal

from template.averaging.parts import Layout
from template.averaging.state import BYTES_PER_VALUE
from template.consensus import Calendar
from template.operator.footprint import Footprint, Traffic
from template.operator.requirements import STATES_HELD, typical_rows
from template.operator.timing import Timed
from template.protocol import DataIndex
from template.report.durations import duration
from template.settings import Compute
from template.spec import Spec
from template.training.outline import Outline
from template.validator.budget import Budget, overrun_blocks
from template.validator.capacity import Capacity, Disk

DAY = 86_400  # seconds
LINK_OVERHEAD = 1.1  # a transfer's time over its bytes' at the link's rate
PROGRAM_BYTES = 650 << 20  # a neuron with its libraries and its daemon, before any model
LARGE_HOST_BYTES = 10**12
ACTIVATION_BYTES = {"cpu": 68, "cuda": 34}  # for each token, layer and unit of width
TRAINING_BYTES = {"muon": 8, "adamw": 12}  # a trained weight's gradient and its optimiser's memory


@dataclass(frozen=True)
class Assumptions:
    """Of the subnet that is planned for. Every node has this link, in Mbit/s, and the spec's batch."""

    miners: int
    validators: int = 1
    up: float = 110.0
    down: float = 500.0
    block_time: float = 12.0
    tflops: float | None = None


@dataclass(frozen=True)
class Needs:
    """One node's, in bytes. Traffic is for a round."""

    memory: int  # the host's
    device_memory: int  # with one row at a time; none on a CPU, where it is within `memory`
    disk: int
    sent: int
    received: int


@dataclass(frozen=True)
class Phase:
    """Something that must be done by a deadline, in seconds."""

    seconds: float
    deadline: float


@dataclass(frozen=True)
class Forecast:
    """As `waggle plan --json` prints it."""

    name: str
    assumed: Assumptions
    timing: str
    weights: int
    trained_weights: int
    row_tokens: int
    update_bytes: int
    average_bytes: int
    miner: Needs
    validator: Needs
    phases: dict[str, Phase]
    capacity: int
    capacity_by_limit: dict[str, int]
    merged: int  # updates in a round
    round_seconds: float
    days: float
    tokens: int
    loads: dict[str, float]  # what each thing must bear over what it can; the highest first
    gives_way_first: str
    warnings: list[str]
    version: int = 1


class _Planner:
    """One spec under one set of assumptions."""

    def __init__(self, spec: Spec, data: DataIndex, assumed: Assumptions, compute: Compute, folder: Path) -> None:
        self._spec = spec
        self._assumed = assumed
        self._outline = Outline.of(spec, data.vocab_size)
        self._timed = Timed.here(spec, data, self._outline, compute, assumed.tflops)
        self._on_a_cpu = self._timed.device.type == "cpu" and assumed.tflops is None
        layout = Layout(spec.codec, self._outline.trained)
        self._update = layout.update_size
        self._length = len(typical_rows(data, 1)[0])
        self._up = assumed.up * 1e6 / 8 / LINK_OVERHEAD  # bytes a second
        self._down = assumed.down * 1e6 / 8 / LINK_OVERHEAD
        self._round = Calendar(spec.timing, 0).round(0)
        self._costs = self._timed.speeds.costs(spec)
        budget = Budget.at_the_deadline(self._costs, self._round, assumed.block_time, lanes=1)
        disk = Disk.timed(folder)
        self._capacity = Capacity.of(budget, layout, self._down, disk, spec.scoring.max_screened)
        self._merged = min(assumed.miners, self._capacity.updates)
        members = self._merged or assumed.miners  # a plan that cannot work still shows what it would need
        self._footprint = Footprint(spec, data, layout, assumed.miners, members)

    def _needs(self, disk: float, traffic: Traffic) -> Needs:
        outline = self._outline
        kind = "cpu" if self._on_a_cpu else "cuda"
        activations = ACTIVATION_BYTES[kind] * outline.layers * outline.width * self._length
        training = 4 * outline.weights + TRAINING_BYTES[self._spec.inner.optimizer] * outline.trained + activations
        host = PROGRAM_BYTES + STATES_HELD * BYTES_PER_VALUE * outline.trained
        memory = (host + training, 0) if self._on_a_cpu else (host, training)
        return Needs(*memory, round(disk), round(traffic.sent), round(traffic.received))

    def _phases(self) -> dict[str, Phase]:
        timing = self._spec.timing
        block = self._assumed.block_time
        costs = self._costs
        round_ = self._round
        tested = max(1, self._merged)
        arrival = max(self._assumed.validators * self._update / self._up, tested * self._update / self._down)
        testing = costs.opening.mean + tested * (costs.test.mean + costs.member.mean)
        stepping = self._timed.speeds.stepping
        return {
            "train": Phase(costs.reference.mean, timing.blocks * block),
            "reference": Phase(costs.reference.mean, (round_.commit + overrun_blocks(round_)) * block),
            "reveal": Phase(self._assumed.validators * self._update / self._up, timing.reveal * block),
            "screen": Phase(max(arrival, testing) + costs.deciding.mean, (round_.last_call - round_.commit) * block),
            "reduce": Phase(self._footprint.exchanged / min(self._up, self._down) + stepping, timing.reduce * block),
        }

    def _strains(self, phases: dict[str, Phase], memory: int) -> list[tuple[str, float, str]]:
        """Each thing with its load, and the warning for when that is over 1."""
        miners = self._assumed.miners
        cures = {
            "train": ("a miner's device", "A miner's training", "Lower inner.batch, or lengthen timing.train."),
            "reference": ("a validator's time to train", "A validator's reference", "Lengthen timing.train."),
            "reveal": ("a miner's uplink", "Sending an update", "Lengthen timing.reveal."),
            "reduce": ("the all-reduce", "The all-reduce", "Lengthen timing.reduce."),
        }
        strains = []
        for name, (thing, work, cure) in cures.items():
            phase = phases[name]
            words = f"{work} takes {duration(phase.seconds)}, and has {duration(phase.deadline)}. {cure}"
            strains.append((thing, phase.seconds / phase.deadline, words))
        capacity = self._capacity
        # A device that leaves no time at all would make the link and the disk look too slow as well.
        for limit, updates in capacity.by_limit.items() if capacity.device else [("device", 0)]:
            thing = "the spec's max_screened" if limit == "spec" else f"a validator's {limit}"
            outcome = "It tests a sample, and merges only those" if updates else "So no round can be sealed"
            cure = {"spec": "Raise it.", "disk": "Give it more room."}.get(limit, "Lengthen timing.screen.")
            words = f"{thing.capitalize()} allows {updates} updates in a round, of {miners}. {outcome}. {cure}"
            strains.append((thing, miners / max(0.5, updates), words))
        serving = miners * self._footprint.shards_fetched / self._up
        round_seconds = self._spec.timing.blocks * self._assumed.block_time
        words = f"Sending the miners their shards would take a validator {duration(serving)} a round. Use --data-url."
        strains.append(("a validator's uplink, with no --data-url", serving / round_seconds, words))
        is_this_one = self._assumed.tflops is None
        total = psutil.virtual_memory().total if is_this_one else LARGE_HOST_BYTES
        host = "this machine" if is_this_one else "even a large host"
        words = f"A node needs {decimal(memory)} of memory, and {host} has {decimal(total)}."
        return sorted([*strains, ("a node's memory", memory / total, words)], key=lambda strain: -strain[1])

    def forecast(self) -> Forecast:
        spec = self._spec
        assumed = self._assumed
        footprint = self._footprint
        miner = self._needs(footprint.miner_disk(), footprint.miner_traffic(assumed.validators))
        validator = self._needs(footprint.validator_disk(), footprint.validator_traffic())
        phases = self._phases()
        strains = self._strains(phases, validator.memory)
        round_seconds = spec.timing.blocks * assumed.block_time
        return Forecast(
            name=spec.name,
            assumed=assumed,
            timing=self._timed.how,
            weights=self._outline.weights,
            trained_weights=self._outline.trained,
            row_tokens=self._length,
            update_bytes=self._update,
            average_bytes=footprint.average,
            miner=miner,
            validator=validator,
            phases=phases,
            capacity=self._capacity.updates,
            capacity_by_limit=self._capacity.by_limit,
            merged=self._merged,
            round_seconds=round_seconds,
            days=spec.rounds * round_seconds / DAY,
            tokens=spec.rounds * self._merged * spec.inner.steps * spec.inner.batch * self._length,
            loads={thing: load for thing, load, _ in strains},
            gives_way_first=strains[0][0],
            warnings=[words for _, load, words in strains if load > 1],
        )


def forecast(spec: Spec, data: DataIndex, assumed: Assumptions, compute: Compute, folder: Path) -> Forecast:
    """`folder` is on the disk that a validator would use. Raises WaggleError."""
    return _Planner(spec, data, assumed, compute, folder).forecast()
