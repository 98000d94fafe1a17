"""A subnet's status: worked out from one snapshot of the chain and its validators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from template import consensus
from template.consensus import Calendar, Claim
from template.metagraph import Metagraph, Neuron
from template.operator.subnet_reader import Hyperparameters, NoRun, RunHistory, SealedRun, SubnetReader
from template.protocol import Charter, Receipt, Report, RoundFigures, Seal, Verdict
from template.report.wording import counted, delay_notice, ended
from template.spec import Spec

RATE_ROUNDS = 10  # over which the speed is taken


@dataclass(frozen=True)
class MinerStatus:
    """One miner. What a receipt says is None while it has none."""

    uid: int
    hotkey: str
    registered_at: int
    verdict: str | None
    reason: str | None
    weight: float | None
    incentive: float
    emission_per_day: float  # in the subnet's token, at the last epoch's rate
    immunity_blocks: int  # that are left
    eviction_place: int | None  # 1 goes first; None while it is immune


@dataclass(frozen=True)
class ValidatorStatus:
    """One validator that runs Waggle."""

    uid: int
    hotkey: str
    stake: float
    vtrust: float  # in the last epoch
    sealed_round: int | None  # of its own last seal
    round: int | None  # that it has followed; None if it does not answer
    agrees: bool | None  # whether it follows the seals that count; None if that cannot be told


@dataclass(frozen=True)
class SubnetStatus:
    """As `waggle status --json` prints it. With no run, `notes` says why."""

    netuid: int
    block: int
    block_time: float
    free_seats: int
    notes: list[str]
    validators: list[ValidatorStatus]
    miners: list[MinerStatus]
    version: int = 1
    run: str | None = None
    spec: Spec | None = None
    ended: bool = False
    round: int | None = None
    state_hash: str | None = None
    loss: float | None = None  # of that state
    tokens: int | None = None  # in merged updates, from `tokens_since_round` on
    tokens_since_round: int | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None  # until the spec's rounds are done
    receipts_round: int | None = None
    agree: bool | None = None
    waiting_charter: dict[str, Any] | None = None
    price: float | None = None  # of the subnet's token, in TAO
    steps: int | None = None  # the rounds that have moved the model
    missed_rounds: int = 0  # since the last seal
    merged: int | None = None  # updates, in `round`
    merged_share: float | None = None  # of the pay in `receipts_round`, that went to updates which were merged
    as_of: float | None = None  # when a dashboard last saw the chain move, in seconds since 1970
    stale: bool = False  # whether that is too long ago


@dataclass(frozen=True)
class Snapshot:
    """What the validators showed at one moment. With `why_not`, none showed a run, and any here is remembered."""

    sealed: SealedRun | None = None
    why_not: str | None = None
    history: RunHistory = field(default_factory=lambda: RunHistory([]))
    reports: Mapping[int, Report] = field(default_factory=dict)
    receipts: Sequence[Receipt] = ()


async def read_snapshot(reader: SubnetReader, first: Callable[[SealedRun], int] = lambda _: 0) -> Snapshot:
    """Ask the validators. `first` gives the round from which a run's history is wanted."""
    reports = await reader.reports()
    try:
        sealed = await reader.sealed_run()
    except NoRun as error:
        return Snapshot(why_not=str(error), reports=reports)
    history = await reader.history(sealed, first(sealed))
    receipts = await reader.public_receipts(sealed, reports.get(sealed.claim.neuron.uid))
    return Snapshot(sealed, None, history, reports, receipts)


def eviction_line(metagraph: Metagraph, immunity: int) -> dict[int, int]:
    """Each UID's place in line. The chain evicts the lowest emission, then the oldest seat, then the lowest UID."""
    exposed = [
        n for n in metagraph.neurons if n.hotkey != metagraph.owner and metagraph.block - n.registered_at >= immunity
    ]
    in_order = sorted(exposed, key=lambda neuron: (neuron.emission, neuron.registered_at, neuron.uid))
    return {neuron.uid: place for place, neuron in enumerate(in_order, 1)}


def _mined(neuron: Neuron, metagraph: Metagraph) -> float:
    """Its emission in the last epoch, less any dividends."""
    return neuron.incentive * metagraph.miners_emission if neuron.permit or not neuron.incentive else neuron.emission


def _miners(metagraph: Metagraph, hyperparameters: Hyperparameters, receipts: Sequence[Receipt]) -> list[MinerStatus]:
    line = eviction_line(metagraph, hyperparameters.immunity)
    by_seat = {(receipt.uid, receipt.registered_at): receipt for receipt in receipts}

    def of(neuron: Neuron) -> MinerStatus:
        receipt = by_seat.get((neuron.uid, neuron.registered_at))
        return MinerStatus(
            uid=neuron.uid,
            hotkey=neuron.hotkey,
            registered_at=neuron.registered_at,
            verdict=receipt.verdict if receipt else None,
            reason=receipt.reason if receipt else None,
            weight=receipt.weight if receipt else None,
            incentive=neuron.incentive,
            emission_per_day=_mined(neuron, metagraph) * hyperparameters.epochs_a_day,
            immunity_blocks=max(0, neuron.registered_at + hyperparameters.immunity - metagraph.block),
            eviction_place=line.get(neuron.uid),
        )

    return [of(neuron) for neuron in consensus.miners(metagraph)]


def _agrees(report: Report | None, snapshot: Snapshot) -> bool | None:
    """A seal is followed only after its deadline, so until then a validator rightly stands on its parent."""
    if report is None or report.seal is None or snapshot.sealed is None or snapshot.why_not:
        return None
    seal = snapshot.sealed.seal
    if report.round <= seal.round:
        return report.seal in (seal.digest, seal.parent)
    sealers = snapshot.reports.get(snapshot.sealed.claim.neuron.uid)  # the run has moved on since the chain was read
    return report.seal == sealers.seal if sealers and sealers.round == report.round else None


def _validator(claim: Claim, snapshot: Snapshot) -> ValidatorStatus:
    neuron = claim.neuron
    report = snapshot.reports.get(neuron.uid)
    sealed_round = claim.commitment.round if claim.has_seal else None
    followed = report.round if report and report.seal else None
    agrees = _agrees(report, snapshot)
    return ValidatorStatus(neuron.uid, neuron.hotkey, neuron.stake, neuron.vtrust, sealed_round, followed, agrees)


def _missed_rounds(sealed: SealedRun, metagraph: Metagraph) -> int:
    """A validator that does not answer may still be sealing, as its claim on chain shows."""
    due = Calendar(sealed.charter.spec.timing, sealed.seal.start_block).last_deadline_by(metagraph.block)
    claimed = sealed.claim.commitment.round if sealed.claim.has_seal else 0
    return max(0, due - max(claimed, sealed.seal.round))


def _notes(sealed: SealedRun, snapshot: Snapshot, metagraph: Metagraph) -> list[str]:
    charter = sealed.charter
    scoring = charter.spec.scoring
    missed = 0 if charter.ends else _missed_rounds(sealed, metagraph)
    receipts_round = snapshot.receipts[0].round if snapshot.receipts else None
    are_delayed = scoring.receipt_delay or (receipts_round or 0) < sealed.seal.round - 1
    notes = {
        ended(charter): charter.ends,
        f"No seal for {counted(missed, 'round')}. The validators are down, late or short of stake.": missed,
        f"No validator shows the run, so this is as it stood in round {sealed.seal.round}.": snapshot.why_not,
        "The charter in force is not signed by the subnet's present owner.": charter.signer != metagraph.owner,
        delay_notice(scoring.receipt_delay, receipts_round): are_delayed and not charter.ends,
        f"The run burns {100 * scoring.burn:g}% of the pay.": scoring.burn,
        f"The run gives one miner at most {100 * scoring.max_share:g}% of the pay.": scoring.max_share < 1,
    }
    return [note for note, holds in notes.items() if holds]


def _waiting(charter: Charter) -> dict[str, Any]:
    does = "ends the run" if charter.ends else "amends the run" if charter.amends else "starts a run"
    return {"digest": charter.digest, "name": charter.spec.name, "does": does, "from_round": charter.from_round}


def speeds(rounds: Sequence[RoundFigures]) -> list[tuple[RoundFigures, float]]:
    """Each round whose start is known, with the seconds that it took."""
    pairs = pairwise(rounds)
    return [(now, now.time - last.time) for last, now in pairs if now.round == last.round + 1 and now.time > last.time]


def _loss_of(seal: Seal, history: RunHistory) -> float | None:
    if history.proposed and history.proposed[0] == seal.state_after:
        return history.proposed[1]
    return next((each.loss for each in reversed(history.rounds) if each.round == seal.round), None)


def _progress(rounds: Sequence[RoundFigures]) -> dict[str, Any]:
    if not rounds:
        return {}
    timed = speeds(rounds[-RATE_ROUNDS - 1 :])
    return {
        "tokens": sum(each.tokens for each in rounds),
        "tokens_since_round": rounds[0].round,
        "tokens_per_second": sum(each.tokens for each, _ in timed) / sum(took for _, took in timed) if timed else None,
    }


def _merged_share(receipts: Sequence[Receipt]) -> float | None:
    paid = sum(receipt.weight for receipt in receipts)
    return sum(receipt.weight for receipt in receipts if receipt.verdict is Verdict.MERGED) / paid if paid else None


def status_of(netuid: int, metagraph: Metagraph, hyperparameters: Hyperparameters, snapshot: Snapshot) -> SubnetStatus:
    validators = [_validator(claim, snapshot) for claim in consensus.claims(metagraph)]
    chain: dict[str, Any] = {
        "netuid": netuid,
        "block": metagraph.block,
        "block_time": hyperparameters.block_time,
        "free_seats": max(0, metagraph.seats - len(metagraph.neurons)),
        "price": metagraph.price,
        "validators": validators,
        "miners": _miners(metagraph, hyperparameters, snapshot.receipts),
    }
    if (sealed := snapshot.sealed) is None:
        return SubnetStatus(notes=[str(snapshot.why_not)], **chain)
    spec = sealed.charter.spec
    rounds_left = 0 if sealed.charter.ends else max(0, spec.rounds - sealed.seal.steps)
    known = [each.agrees for each in validators if each.agrees is not None]
    return SubnetStatus(
        notes=_notes(sealed, snapshot, metagraph),
        run=sealed.seal.run,
        spec=spec,
        ended=sealed.charter.ends,
        round=sealed.seal.round,
        state_hash=sealed.seal.state_after,
        loss=_loss_of(sealed.seal, snapshot.history),
        steps=sealed.seal.steps,
        missed_rounds=0 if sealed.charter.ends else _missed_rounds(sealed, metagraph),
        merged=len(sealed.seal.roster),
        merged_share=_merged_share(snapshot.receipts),
        seconds_left=rounds_left * spec.timing.blocks * hyperparameters.block_time,
        receipts_round=snapshot.receipts[0].round if snapshot.receipts else None,
        agree=all(known) if known else None,
        waiting_charter=_waiting(snapshot.history.waiting) if snapshot.history.waiting else None,
        **chain,
        **_progress(snapshot.history.rounds),
    )
