"""A status in words, for the terminal and the dashboard alike."""

from template.public.status import MinerStatus, Status, ValidatorStatus
from template.report.durations import duration

UNKNOWN = "-"
MINER_COLUMNS = ("UID", "verdict", "weight", "incentive", "a day", "immune for", "evicted")
VALIDATOR_COLUMNS = ("UID", "stake", "sealed round", "at round", "agrees")


def _figure(value: float | None, form: str) -> str:
    return UNKNOWN if value is None else format(value, form)


def facts(status: Status) -> dict[str, str]:
    seats = f"{status.free_seats} free" if status.free_seats else "all taken, so each registration evicts a neuron"
    subnet = {"Subnet": f"{status.netuid}, at block {status.block:,}", "Seats": seats}
    if (spec := status.spec) is None:
        return subnet
    model = spec.model.architecture or spec.model.hub or "a local model"
    since = f" since round {status.tokens_since_round}" if (status.tokens_since_round or 0) > 1 else ""
    minutes = duration(spec.timing.blocks * status.block_time)
    found = {
        "Run": f"{spec.name} ({str(status.run)[:12]})",
        "Spec": f"{model}{' with LoRA' * bool(spec.model.lora)}; {spec.rounds:,} rounds of {minutes}, "
        f"each {spec.inner.steps} steps of {spec.inner.batch} rows",
        "Round": f"{status.round}",
        "State": str(status.state_hash),
        "Held-out loss": _figure(status.loss, ".4f"),
        "Tokens trained": _figure(status.tokens, ",") + since,
        "Tokens a second": _figure(status.tokens_per_second, ",.0f"),
        "Time left": duration(status.seconds_left) if status.seconds_left else "none, by the spec's rounds",
        "Validators": {True: "agree", False: "do not agree", None: "do not answer"}[status.agree],
    }
    if waiting := status.waiting_charter:
        when = f"from round {waiting['from_round']}" if waiting["from_round"] else "as soon as it can"
        found["Waiting charter"] = f"{waiting['name']} ({waiting['digest'][:12]}) {waiting['does']} {when}"
    return subnet | found


def miner_cells(miner: MinerStatus, block_time: float) -> list[tuple[str, float | str]]:
    """Under MINER_COLUMNS: each one's text, and what it sorts by."""
    place = miner.eviction_place
    return [
        (str(miner.uid), miner.uid),
        (miner.verdict or UNKNOWN, miner.verdict or ""),
        (_figure(miner.weight, ".4f"), miner.weight or 0),
        (f"{miner.incentive:.4f}", miner.incentive),
        (f"{miner.emission_per_day:,.2f}", miner.emission_per_day),
        (duration(miner.immunity_blocks * block_time) if miner.immunity_blocks else UNKNOWN, miner.immunity_blocks),
        (UNKNOWN if place is None else f"no. {place}", place or 1 << 16),
    ]


def validator_cells(validator: ValidatorStatus) -> list[str]:
    silent = "no answer" if validator.round is None else UNKNOWN
    agrees = {True: "yes", False: "no", None: silent}[validator.agrees]
    rounds = [_figure(number, "d") for number in (validator.sealed_round, validator.round)]
    return [str(validator.uid), f"{validator.stake:,.0f}", *rounds, agrees]
