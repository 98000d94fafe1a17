"""`waggle plan`: what a run will ask of its nodes, by their speeds and the validator's own rules."""

import math
from dataclasses import dataclass

from rich.filesize import decimal

from template.averaging.state import BYTES_PER_VALUE
from template.miner.pacing import batch_for
from template.operator.cards import Cards, CardUse, cpu_bytes
from template.operator.critical_batch import SOURCE, critical_batch
from template.operator.footprint import STATES_HELD, Footprint, Traffic, most_rows
from template.operator.hardware import Assumptions, Hardware
from template.operator.timing import MADE_UP
from template.report.wording import duration
from template.spec import Spec
from template.validator.reference import batch_that_fits

DAY = 86_400  # seconds
PROGRAM_BYTES = 650 << 20  # a neuron with its libraries and its daemon, before any model
LEAST_REFERENCE = 0.5  # of the spec's batch, for which a validator should have time
LEAST_BUSY = 0.9  # of a round, below which miners are said to idle


@dataclass(frozen=True)
class Needs:
    """What one node needs, in bytes. Traffic is for a round."""

    memory: int  # the host's
    device_memory: int  # on each GPU; none on a CPU, where it is within `memory`
    disk: int
    sent: int
    received: int


@dataclass(frozen=True)
class Phase:
    """Something that must be done by a deadline, in seconds."""

    seconds: float
    deadline: float

    @property
    def load(self) -> float:
        return self.seconds / self.deadline

    def __str__(self) -> str:
        return f"takes {duration(self.seconds)}, and has {duration(self.deadline)}"


@dataclass(frozen=True)
class Load:
    """What one thing must bear over what it can, and the warning for when that is over 1."""

    thing: str
    share: float
    warning: str


@dataclass(frozen=True)
class Forecast:
    """A plan, as `waggle plan --json` prints it."""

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
    cards: Cards | None
    card_use: CardUse | None
    free_disk: int  # a validator's bytes
    disk_rate: int  # bytes a second
    phases: dict[str, Phase]
    capacity: int
    capacity_by_limit: dict[str, int]
    merged: int  # updates in a round
    merged_share: float  # of the miners
    miner_batch: int
    busy_share: float  # of a round, for which a miner trains
    reference_batch: int
    swarm_batch: int  # tokens in one inner step of all merged miners
    critical_batch: int  # tokens
    round_seconds: float
    days: float
    tokens: int
    loads: dict[str, float]  # what each thing must bear over what it can; the highest first
    gives_way_first: str
    warnings: list[str]
    version: int = 1


class _Planner:
    """One spec on one subnet."""

    def __init__(self, spec: Spec, hardware: Hardware) -> None:
        self._spec = spec
        self._hardware = hardware
        self._assumed = assumed = hardware.assumed
        self._layout = hardware.layout(spec)
        self._costs = hardware.speeds.costs(spec)
        self._budget = hardware.budget(self._costs, spec.timing)
        self._capacity = hardware.capacity(self._budget, self._layout, spec.scoring.max_screened)
        self._merged = min(assumed.miners, self._capacity.updates)
        members = self._merged or assumed.miners  # a plan that cannot work still shows what it would need
        self._footprint = Footprint(spec, hardware.data, self._layout, assumed.miners, members)
        self._round_seconds = hardware.round_seconds(spec.timing)
        self._reference_seconds = hardware.reference_seconds(spec.timing)
        self._reference_batch = batch_that_fits(spec.inner, self._reference_seconds, self._costs.reference.mean)
        self._work = hardware.miner_work(spec.inner, spec.timing)
        self._swarm_batch = self._merged * self._work.batch * hardware.row_tokens
        self._tokens = spec.rounds * math.ceil(self._work.steps * self._swarm_batch)

    def _needs(self, on_each_gpu: int, disk: float, traffic: Traffic, *, batch: int, measured: int = 0) -> Needs:
        hardware = self._hardware
        outline = hardware.outline
        memory = self._assumed.gpus * PROGRAM_BYTES + STATES_HELD * BYTES_PER_VALUE * outline.trained
        if hardware.cards is None:
            memory += cpu_bytes(outline, hardware.data, hardware.compute, batch=batch, measured=measured)
        return Needs(memory, on_each_gpu, round(disk), round(traffic.sent), round(traffic.received))

    def _miner(self) -> Needs:
        use = self._hardware.card_use
        footprint = self._footprint
        traffic = footprint.miner_traffic(self._assumed.validators)
        return self._needs(use.miner if use else 0, footprint.miner_disk(), traffic, batch=self._spec.inner.max_batch)

    def _validator(self) -> Needs:
        use = self._hardware.card_use
        scoring = self._spec.scoring
        return self._needs(
            use.validator if use else 0,
            self._footprint.validator_disk(has_shards=True),
            self._footprint.validator_traffic(),
            batch=self._spec.inner.batch,
            measured=max(scoring.fresh_rows, scoring.own_rows, scoring.validation_rows),
        )

    def _training(self, steps: float, batch: int) -> Phase:
        return Phase(steps * self._hardware.speeds.step.of(batch), self._round_seconds)

    def _reference(self, share: float) -> Phase:
        """At that share of the spec's batch. As the validator does, it takes the time to follow the rows."""
        return Phase(share * self._costs.reference.mean, self._reference_seconds)

    def _phases(self) -> dict[str, Phase]:
        hardware = self._hardware
        timing = self._spec.timing
        block = self._assumed.block_time
        costs = self._costs
        tested = max(1, self._merged)
        upload = hardware.upload_seconds(self._layout)
        arrival = max(upload, tested * self._layout.update_size / hardware.down)
        testing = costs.opening.mean + tested * costs.test.mean / hardware.lanes
        screening = max(arrival, testing) + tested * costs.member.mean + costs.deciding.mean
        return {
            "train": self._training(self._work.steps, self._work.batch),
            "reference": self._reference(self._reference_batch / self._spec.inner.batch),
            "reveal": Phase(upload, timing.reveal * block),
            "screen": Phase(screening, self._budget.clock.seconds_until(self._budget.round_.last_call)),
            "reduce": Phase(hardware.reduce_seconds(self._footprint), timing.reduce * block),
        }

    def _deadline_loads(self, phases: dict[str, Phase]) -> list[Load]:
        """Miners and validators thin their batches to fit, so their loads are the least that they should do with."""
        least = batch_for(self._spec.inner, rows=0)
        training = self._training(self._spec.inner.steps, least)
        reference = self._reference(LEAST_REFERENCE)
        return [
            Load(
                "a miner's device",
                training.load,
                f"A miner's training {training}, even at a batch of {least}. Lower inner.batch, or lengthen the round.",
            ),
            Load(
                "a validator's time to train",
                reference.load,
                f"A validator's reference {reference}, even at half of the spec's batch. Lengthen timing.train.",
            ),
            Load(
                "a miner's uplink",
                phases["reveal"].load,
                f"Sending an update {phases['reveal']}. Lengthen timing.reveal.",
            ),
            Load(
                "the all-reduce", phases["reduce"].load, f"The all-reduce {phases['reduce']}. Lengthen timing.reduce."
            ),
        ]

    def _capacity_loads(self) -> list[Load]:
        miners = self._assumed.miners
        capacity = self._capacity
        cures = {"spec": "Raise it.", "disk": "Give it a larger or a faster one."}
        loads = []
        # A device that leaves no time at all would make the link and the disk look too slow as well.
        for limit, updates in capacity.by_limit.items() if capacity.device else [("device", 0)]:
            thing = "the spec's max_screened" if limit == "spec" else f"a validator's {limit}"
            outcome = "It tests a sample, and merges only those" if updates else "So no round can be sealed"
            cure = cures.get(limit, "Lengthen timing.screen.")
            words = f"{thing.capitalize()} allows {updates} updates in a round, of {miners}. {outcome}. {cure}"
            loads.append(Load(thing, miners / max(0.5, updates), words))
        return loads

    def _data_loads(self) -> list[Load]:
        data = self._hardware.data
        footprint = self._footprint
        serving = self._assumed.miners * footprint.shards_fetched / self._hardware.up
        critical = critical_batch(self._tokens)
        loads = [
            Load(
                "a validator's uplink, with no --data-url",
                serving / self._round_seconds,
                f"Sending the miners their shards would take a validator {duration(serving)} a round. Use --data-url.",
            ),
            Load(
                "the swarm's batch",
                self._swarm_batch / critical,
                f"The swarm takes {self._swarm_batch:,} tokens in a step, and a run of {self._tokens:,} tokens can use "
                f"about {critical:,} ({SOURCE}). Past that, over half of the tokens are wasted. "
                "Take more inner.steps of a smaller batch, or train for longer.",
            ),
        ]
        if footprint.drawn > footprint.cache:  # a cache that holds all the data is full, and no load
            words = (
                f"A miner's rows of one round lie in {decimal(round(footprint.drawn))} of shards, and it keeps "
                f"{decimal(footprint.cache)}. Miners need --neuron.cache_mb {math.ceil(footprint.drawn / 2**30) << 10}."
            )
            loads.append(Load("a miner's cache of shards", footprint.drawn / footprint.cache, words))
        if data.tokenizer != MADE_UP:
            claimed = self._spec.inner.max_rows
            words = (
                f"A miner may train {claimed:,} rows in a round, and the data allows {most_rows(data):,}. "
                "Prepare more data, or lower inner.steps or inner.max_batch."
            )
            loads.append(Load("the data's size", claimed / max(0.5, most_rows(data)), words))
        return loads

    def _room_loads(self, miner: Needs, validator: Needs) -> list[Load]:
        hardware = self._hardware
        memory = max(miner.memory, validator.memory)
        host = "this machine" if self._assumed.is_this_machine else "even a large host"
        free = round(hardware.disk.free())
        loads = [
            Load(
                "a node's memory",
                memory / hardware.memory,
                f"A node needs {decimal(memory)} of memory, and {host} has {decimal(hardware.memory)}.",
            ),
            Load(
                "a validator's free room",
                validator.disk / max(1, free),
                f"A validator keeps up to {decimal(validator.disk)}, and has {decimal(free)}. Plan for more --disk.",
            ),
        ]
        if (cards := hardware.cards) and (use := hardware.card_use):
            words = (
                f"A node needs {decimal(use.least)} on each GPU, and has {decimal(cards.memory)}. "
                "Plan for a larger --gpu-memory, or for more --gpus with --neuron.parallel fsdp."
            )
            loads.append(Load("a GPU's memory", use.least / cards.memory, words))  # a node fills what room there is
        return loads

    def _idling(self) -> list[str]:
        """Idle time breaks nothing, so it is a warning and no load."""
        work = self._work
        if work.busy_share >= LEAST_BUSY or work.batch < self._spec.inner.max_batch:
            return []
        cure = "Raise it or inner.steps, or let `waggle plan --write` choose them."
        if self._spec.inner.max_rows / work.busy_share > most_rows(self._hardware.data):
            cure = "It may get only a tenth of the rows, so prepare more data. Then use `waggle plan --write`."
        return [f"A miner is held to inner.max_batch, and idles for {1 - work.busy_share:.0%} of a round. {cure}"]

    def forecast(self) -> Forecast:
        spec = self._spec
        hardware = self._hardware
        miner = self._miner()
        validator = self._validator()
        phases = self._phases()
        loads = self._deadline_loads(phases) + self._capacity_loads() + self._data_loads()
        loads = sorted(loads + self._room_loads(miner, validator), key=lambda load: -load.share)
        return Forecast(
            name=spec.name,
            assumed=self._assumed,
            timing=hardware.speeds.how,
            weights=hardware.outline.weights,
            trained_weights=hardware.outline.trained,
            row_tokens=hardware.row_tokens,
            update_bytes=self._footprint.update,
            average_bytes=self._footprint.average,
            miner=miner,
            validator=validator,
            cards=hardware.cards,
            card_use=hardware.card_use,
            free_disk=round(hardware.disk.free()),
            disk_rate=round(hardware.disk.rate),
            phases=phases,
            capacity=self._capacity.updates,
            capacity_by_limit=self._capacity.by_limit,
            merged=self._merged,
            merged_share=self._merged / self._assumed.miners,
            miner_batch=self._work.batch,
            busy_share=self._work.busy_share,
            reference_batch=self._reference_batch,
            swarm_batch=self._swarm_batch,
            critical_batch=critical_batch(self._tokens),
            round_seconds=self._round_seconds,
            days=spec.rounds * self._round_seconds / DAY,
            tokens=self._tokens,
            loads={load.thing: load.share for load in loads},
            gives_way_first=loads[0].thing,
            warnings=[load.warning for load in loads if load.share > 1] + self._idling(),
        )


def forecast(spec: Spec, hardware: Hardware) -> Forecast:
    return _Planner(spec, hardware).forecast()
