"""A subnet's status in words, for the terminal and the dashboard."""

from dataclasses import dataclass
from typing import Literal

from template.public.status import MinerStatus, SubnetStatus, ValidatorStatus
from template.report.wording import amount, counted, duration
from template.spec import Spec

UNKNOWN = "-"
LARGE = {"T": 1e12, "B": 1e9, "M": 1e6}
MINER_COLUMNS = ("UID", "verdict", "weight", "incentive", "a day", "immune for", "evicted")
VALIDATOR_COLUMNS = ("UID", "stake", "vtrust", "sealed round", "at round", "agrees")


@dataclass(frozen=True)
class Condition:
    """Whether all is well, in a few words."""

    level: Literal["good", "warn", "bad", "idle"]
    words: str


def condition(status: SubnetStatus) -> Condition:
    """The worst that holds."""
    silent = all(validator.round is None for validator in status.validators)
    conditions = [
        (status.stale, Condition("warn", "Stale")),
        (status.run is None, Condition("idle", "No run to show")),
        (status.ended, Condition("idle", "Ended")),
        (status.missed_rounds, Condition("bad", f"No seal for {counted(status.missed_rounds, 'round')}")),
        (silent, Condition("bad", "No validator answers")),
        (status.agree is False, Condition("warn", "Validators disagree")),
        (status.merged == 0 and status.round, Condition("warn", "No update was merged")),
    ]
    return next((found for holds, found in conditions if holds), Condition("good", "All is well"))


def model_in_words(spec: Spec) -> str:
    model = spec.model
    if model.architecture:
        return f"a {model.architecture} model from scratch"
    return f"{model.hub or 'a pretrained model'}{' with LoRA' * bool(model.lora)}"


def eviction_in_words(miner: MinerStatus, status: SubnetStatus) -> str:
    if miner.eviction_place is None:
        return f"It is immune for another {duration(miner.immunity_blocks * status.block_time)}."
    line = f"It is no. {miner.eviction_place} in line"
    registrations = counted(status.free_seats + miner.eviction_place, "more registration")
    return f"{line}, with {counted(status.free_seats, 'seat')} free. As things stand, {registrations} would evict it."


def figure(value: float | None, form: str) -> str:
    return UNKNOWN if value is None else format(value, form)


def large(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    name, size = next(((name, size) for name, size in LARGE.items() if value >= size), ("", 1))
    return f"{value / size:.3g}{name}" if name and value < 999.5 * size else f"{value / size:,.0f}{name}"


def facts(status: SubnetStatus) -> dict[str, str]:
    seats = f"{status.free_seats} free" if status.free_seats else "all taken, so each registration evicts a neuron"
    subnet = {"Subnet": f"{status.netuid}, at block {status.block:,}", "Seats": seats}
    if (spec := status.spec) is None:
        return subnet
    since = f" since round {status.tokens_since_round}" if (status.tokens_since_round or 0) > 1 else ""
    minutes = duration(spec.timing.blocks * status.block_time)
    found = {
        "Run": f"{spec.name} ({str(status.run)[:12]})",
        "Spec": f"{model_in_words(spec)}; {spec.rounds:,} rounds of {minutes}, "
        f"each {spec.inner.steps} steps of {spec.inner.batch} rows",
        "Round": f"{status.round}",
        "State": str(status.state_hash),
        "Held-out loss": figure(status.loss, ".4f"),
        "Tokens trained": figure(status.tokens, ",") + since,
        "Tokens a second": figure(status.tokens_per_second, ",.0f"),
        "Time left": duration(status.seconds_left) if status.seconds_left else "none, by the spec's rounds",
        "Validators": {True: "agree", False: "do not agree", None: "do not answer"}[status.agree],
    }
    if waiting := status.waiting_charter:
        when = f"from round {waiting['from_round']}" if waiting["from_round"] else "as soon as it can"
        found["Waiting charter"] = f"{waiting['name']} ({waiting['digest'][:12]}) {waiting['does']} {when}"
    return subnet | found


def miner_cells(miner: MinerStatus, block_time: float) -> list[tuple[str, float | str]]:
    """A miner's row under MINER_COLUMNS: each cell's text, and what it sorts by."""
    place = miner.eviction_place
    return [
        (str(miner.uid), miner.uid),
        (miner.verdict or UNKNOWN, miner.verdict or ""),
        (figure(miner.weight, ".4f"), miner.weight or 0),
        (f"{miner.incentive:.4f}", miner.incentive),
        (amount(miner.emission_per_day) if miner.emission_per_day else "none", miner.emission_per_day),
        (duration(miner.immunity_blocks * block_time) if miner.immunity_blocks else UNKNOWN, miner.immunity_blocks),
        (UNKNOWN if place is None else f"no. {place}", place or 1 << 16),
    ]


def validator_cells(validator: ValidatorStatus) -> list[str]:
    silent = "no answer" if validator.round is None else UNKNOWN
    agrees = {True: "yes", False: "no", None: silent}[validator.agrees]
    rounds = [figure(number, "d") for number in (validator.sealed_round, validator.round)]
    return [str(validator.uid), f"{validator.stake:,.0f}", f"{validator.vtrust:.3f}", *rounds, agrees]
