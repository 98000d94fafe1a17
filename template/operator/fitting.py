"""`waggle plan --write`: choosing a spec's timing, batches and length for a subnet. It is all arithmetic."""

import math
from dataclasses import dataclass

from template.chain.limits import ROUNDS_IN_AN_EPOCH
from template.errors import WaggleError
from template.miner.pacing import THINNEST
from template.operator.critical_batch import SOURCE, critical_batch
from template.operator.footprint import most_rows, training_rows
from template.operator.hardware import Hardware
from template.operator.immunity import Immunity
from template.operator.sync_phases import SyncPhases
from template.operator.timing import MADE_UP
from template.report.wording import duration
from template.spec import LONGEST_ROUND, Inner, Spec, Timing

SYNC_SHARE = 3 / 16  # of a round, below which a longer round gains little
LEAST_ROUNDS = 30  # in a run, for its outer steps to count and its miners to be proven
MOST_ROUNDS = 10**7  # these two are a spec's limits
LARGEST_BATCH = 65_536
MOST_STEPS = 1000  # in a round. DiLoCo (arXiv 2311.08105) loses little up to there.
CRITICAL_SHARE = 0.25  # of the critical batch, which costs about a fifth more tokens than small batches
OVERHEAD_SHARE = 0.25  # of a step, the most that its optimiser should take
HEADROOM = 16  # max_batch over batch: a host with eight cards, and as much to spare
PARTS_A_MINER = 3
LEAST_PARTS = 9  # a peer asks for eight at once, and validators have priority only beyond that
PART_SIZES = [1 << power for power in range(12, 23)]
SCORING_ROWS = range(32, 257, 8)
SCORED_TOKENS = 6144  # which tell the demo's honest miners from its cheats
ENOUGH_ROWS = 96  # however short they are


@dataclass(frozen=True)
class Choice:
    """Some fields by their dotted names, and why they have those values."""

    values: dict[str, int]
    why: str

    def __str__(self) -> str:
        return f"{', '.join(f'{name} = {value}' for name, value in self.values.items())}. {self.why}"


@dataclass(frozen=True)
class Fitted:
    """A spec, and the choices that made it."""

    spec: Spec
    choices: tuple[Choice, ...] = ()

    def choosing(self, why: str, section: str | None = None, **values: int) -> "Fitted":
        spec = self.spec.changed(**({section: values} if section else values))
        named = {f"{section}.{name}" if section else name: value for name, value in values.items()}
        return Fitted(spec, (*self.choices, Choice(named, why)))


def _part_size(weights: int, miners: int) -> int:
    parts = max(LEAST_PARTS, PARTS_A_MINER * miners)
    return max((size for size in PART_SIZES if size * parts <= weights), default=PART_SIZES[0])


def _least_scoring_rows(row_tokens: int) -> int:
    return next(rows for rows in SCORING_ROWS if rows * row_tokens >= SCORED_TOKENS or rows >= ENOUGH_ROWS)


def _scoring(spec: Spec, rows: int) -> Spec:
    return spec.changed(scoring={"fresh_rows": rows, "own_rows": rows})


def _members(phases: SyncPhases, miners: int) -> tuple[int, str]:
    """The updates that a round is to merge, in a number and in words. Raises WaggleError if none can be."""
    most = phases.most()
    if most is None:
        raise WaggleError(
            "No spec fits: a miner could not send its update and take part in the all-reduce within a round of "
            f"{LONGEST_ROUND} blocks. Plan for a faster --up and --down, or for a smaller model."
        )
    limit = most.limit if most.device else "device"
    if not most.updates:
        cure = {"device": "--tflops", "link": "--down", "disk": "--disk or --disk-rate"}[limit]
        raise WaggleError(
            f"No spec fits: a validator's {limit} allows no update, even in a round of {LONGEST_ROUND} blocks. "
            f"Plan for a higher {cure}, or for a smaller model."
        )
    if most.updates < miners:
        return most.updates, f"{most.updates} of the {miners} updates, as its {limit} allows no more in any round"
    return miners, "every update"


class _Fitter:
    """Chooses for a subnet that merges `members` updates in a round. Each method adds its choices to a spec."""

    def __init__(self, hardware: Hardware, members: int, tokens: int | None) -> None:
        self._hardware = hardware
        self._members = members
        self._tokens = tokens
        self._block = hardware.assumed.block_time
        self._stock = hardware.speeds.scaled(step=hardware.lanes)  # one card, or all that share one copy of the model
        self._headroom = max(HEADROOM, 2 * hardware.lanes)
        self._knows_data = hardware.data.tokenizer != MADE_UP
        self._most_rows = most_rows(hardware.data) if self._knows_data else MOST_STEPS * LARGEST_BATCH
        if not self._most_rows:
            raise WaggleError("No spec fits: a miner may get a tenth of the rows, which is not one. Prepare more data.")
        efficient = self._stock.step.overhead * (1 / OVERHEAD_SHARE - 1) / self._stock.step.row
        self._least_batch = max(THINNEST, math.ceil(efficient))  # so that a slow miner can thin it

    def _round_limits(self, immunity: Immunity) -> dict[str, float]:
        """The most blocks that a round should have, by reason."""
        stock_rows = self._block / self._stock.step.row  # in a block
        limits = {
            "the subnet's immunity period allows no longer one": immunity.longest_round,
            "a spec allows no longer one": LONGEST_ROUND,
            "in a longer one, fast miners would run out of rows": self._most_rows / self._headroom / stock_rows,
        }
        if self._tokens:
            swarm_tokens = self._members * self._hardware.lanes * stock_rows * self._hardware.row_tokens
            limits[f"longer ones would leave the run under {LEAST_ROUNDS}"] = self._tokens / LEAST_ROUNDS / swarm_tokens
        return limits

    def timing(self, fitted: Fitted, phases: SyncPhases, immunity: Immunity, merging: str) -> Fitted:
        def longest(most: int) -> Timing:
            return next(filter(None, (phases.shortest(blocks, self._members) for blocks in range(most, 0, -1))))

        for_the_tempo = math.ceil(immunity.weights.tempo / ROUNDS_IN_AN_EPOCH)  # a hotkey has only so many commitments
        least = max(phases.fewest_blocks(self._members), min(LONGEST_ROUND, for_the_tempo))
        shortest = longest(least)
        steps = min(fitted.spec.inner.steps, MOST_STEPS)
        wanted = max(
            math.ceil((shortest.blocks - shortest.train) / SYNC_SHARE),
            math.ceil(steps * self._stock.step.of(self._least_batch) / self._block),
        )
        limits = {"a longer one would gain little": wanted, **self._round_limits(immunity)}
        reason = min(limits, key=limits.__getitem__)
        if limits[reason] < least:
            timing = shortest
            reason = "no shorter one leaves a validator time for the sync and half of its reference"
        else:
            timing = longest(int(limits[reason]))
        fitted = fitted.choosing(
            f"The shortest sync in which a validator tests and merges {merging}, with a margin: {phases.margins}. "
            f"Its {phases.capacity(timing).limit} has the least to spare.",
            "timing",
            reveal=timing.reveal,
            screen=timing.screen,
            reduce=timing.reduce,
        )
        why = (
            f"A round has {timing.blocks} blocks ({duration(timing.blocks * self._block)}), since {reason}. "
            f"The sync is {1 - timing.train / timing.blocks:.0%} of it."
        )
        return fitted.choosing(why, "timing", train=timing.train)

    def scoring(self, fitted: Fitted) -> Fitted:
        spec = fitted.spec
        least = spec.scoring.fresh_rows

        def has_time_for(rows: int) -> bool:
            return SyncPhases(_scoring(spec, rows), self._hardware).capacity(spec.timing).updates >= self._members

        more = (rows for rows in SCORING_ROWS if least < rows <= self._most_rows and has_time_for(rows))
        rows = max(more, default=least)
        why = f"As many as a validator has time for in that sync, from {least} to {SCORING_ROWS[-1]}."
        fitted = fitted.choosing(why, "scoring", fresh_rows=rows, own_rows=rows)
        miners = self._hardware.assumed.miners
        if spec.scoring.max_screened >= miners:
            return fitted
        return fitted.choosing("So that it leaves no miner out.", "scoring", max_screened=miners)

    def _filling(self, spec: Spec, steps: int) -> Inner:
        """The batch at which a stock miner has time and rows for `steps`. More steps take up what rounding leaves."""
        seconds = self._hardware.round_seconds(spec.timing)
        batch = max(1, min(int(self._stock.step.batch_in(seconds / steps)), self._most_rows // steps, LARGEST_BATCH))
        steps = max(1, min(int(seconds / self._stock.step.of(batch)), self._most_rows // batch, 2 * steps))
        max_batch = min(self._headroom * batch, self._most_rows // steps, LARGEST_BATCH)
        return spec.inner.model_copy(update={"steps": steps, "batch": batch, "max_batch": max_batch})

    def _swarm_tokens(self, inner: Inner, timing: Timing) -> tuple[int, int]:
        """Those of all merged miners: in a step, and in a round."""
        work = self._hardware.miner_work(inner, timing)
        in_a_step = self._members * work.batch * self._hardware.row_tokens
        return in_a_step, math.ceil(work.steps * in_a_step)

    def _critical_share(self, spec: Spec, inner: Inner) -> float:
        in_a_step, in_a_round = self._swarm_tokens(inner, spec.timing)
        return in_a_step / critical_batch(self._tokens or spec.rounds * in_a_round)

    def _steps(self, spec: Spec) -> tuple[Inner, str]:
        """The spec's own steps, or as many more as the swarm's batch needs, while a batch stays worth its step."""
        options = [self._filling(spec, steps) for steps in range(1, MOST_STEPS + 1)]
        options = [inner for inner in options if inner.batch >= self._least_batch] or options[:1]
        for inner in options[min(spec.inner.steps, len(options)) - 1 :]:
            if self._critical_share(spec, inner) <= CRITICAL_SHARE:
                return inner, f"and the aim is at most {CRITICAL_SHARE:.0%}"
        if len(options) == MOST_STEPS:
            return options[-1], f"but a round should not have much over {MOST_STEPS:,} steps"
        return options[-1], f"but a batch should have at least {self._least_batch} rows"

    def batches(self, fitted: Fitted) -> Fitted:
        spec = fitted.spec
        inner, verdict = self._steps(spec)
        busy = inner.steps * self._stock.step.of(inner.batch) / self._hardware.round_seconds(spec.timing)
        why = (
            f"A stock miner trains these for {busy:.0%} of a round. The swarm's batch is "
            f"{self._critical_share(spec, inner):.0%} of the critical one ({SOURCE}), {verdict}. "
            f"A miner that is over {inner.max_batch / inner.batch:.3g} times as fast idles."
        )
        if inner.max_batch < min(self._headroom * inner.batch, LARGEST_BATCH):
            why += " It may get only a tenth of the data's rows, so prepare more data to raise that."
        return fitted.choosing(why, "inner", steps=inner.steps, batch=inner.batch, max_batch=inner.max_batch)

    def rounds(self, fitted: Fitted) -> Fitted:
        spec = fitted.spec
        _, each = self._swarm_tokens(spec.inner, spec.timing)
        rounds = math.ceil(self._tokens / each) if self._tokens else spec.rounds
        if rounds > MOST_ROUNDS:
            raise WaggleError(f"That takes {rounds:,} rounds, and a run may have {MOST_ROUNDS:,}. Lower --tokens.")
        why = f"Enough for {self._tokens:,} tokens" if self._tokens else "The spec's own, as no --tokens was given"
        why += f", at {each:,} a round. That is {rounds * each / self._hardware.outline.trained:,.0f} a trained weight"
        if self._knows_data:
            passes = rounds * each / self._hardware.row_tokens / training_rows(self._hardware.data)
            why += f", and {passes:,.1f} passes over the data"
        if rounds < LEAST_ROUNDS:
            why += f". A run should have at least {LEAST_ROUNDS} rounds, so plan for more --tokens"
        return fitted.choosing(f"{why}.", rounds=rounds)


def _with_shorter_warm_ups(fitted: Fitted, before: Spec) -> Fitted:
    """The ramp and the warm-up keep their steps, unless that would be a larger share of a round or of the run."""
    spec = fitted.spec
    fewer = spec.inner.steps / before.inner.steps
    ramp = round(before.inner.ramp_steps * fewer)
    warmup = round(before.schedule.warmup_steps * fewer * spec.rounds / before.rounds)
    if ramp < before.inner.ramp_steps:
        fitted = fitted.choosing("The same share of a round as before.", "inner", ramp_steps=ramp)
    if warmup < before.schedule.warmup_steps:
        fitted = fitted.choosing("The same share of the run as before.", "schedule", warmup_steps=warmup)
    return fitted


def fit_spec(spec: Spec, hardware: Hardware, immunity: Immunity, tokens: int | None) -> Fitted:
    """The spec, changed to suit that subnet. Its model and its rates stay. Raises WaggleError if nothing fits."""
    miners = hardware.assumed.miners
    fitted = Fitted(_scoring(spec, _least_scoring_rows(hardware.row_tokens))).choosing(
        f"A reducer gets whole parts, so there are {PARTS_A_MINER} or more for each miner, if the model is that large.",
        "codec",
        part_size=_part_size(hardware.outline.trained, miners),
    )
    phases = SyncPhases(fitted.spec, hardware)
    members, merging = _members(phases, miners)
    fitter = _Fitter(hardware, members, tokens)
    fitted = fitter.timing(fitted, phases, immunity, merging)
    fitted = fitter.scoring(fitted)
    fitted = fitter.batches(fitted)
    fitted = fitter.rounds(fitted)
    return _with_shorter_warm_ups(fitted, spec)
