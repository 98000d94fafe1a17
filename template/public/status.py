"""A subnet as a whole, worked out from what one look has found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from template import consensus
from template.consensus import Calendar, Claim
from template.metagraph import Metagraph, Neuron
from template.protocol import Charter, Receipt, Report, RoundFigures
from template.public.lookout import Lookout, NoRun, Sealed, Terms, Told
from template.report.delay import delay_notice
from template.report.ending import ended
from template.spec import Spec

DAY = 86_400  # seconds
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
    sealed_round: int | None  # of its own last seal
    round: int | None  # that it has followed; None if it does not answer
    agrees: bool | None  # whether it follows the seals that count; None if that cannot be told


@dataclass(frozen=True)
class Status:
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
    loss: float | None = None
    tokens: int | None = None  # in merged updates, from `tokens_since_round` on
    tokens_since_round: int | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None  # until the spec's rounds are done
    receipts_round: int | None = None
    agree: bool | None = None
    waiting_charter: dict[str, Any] | None = None


@dataclass(frozen=True)
class Sight:
    """All that one look has found."""

    sealed: Sealed | None = None
    why_not: str | None = None
    told: Told = field(default_factory=lambda: Told([]))
    reports: Mapping[int, Report] = field(default_factory=dict)
    receipts: Sequence[Receipt] = ()


async def look(lookout: Lookout, known: Mapping[str, Sequence[RoundFigures]] | None = None) -> Sight:
    """`known` has the rounds that need not be asked for again, by run."""
    reports = await lookout.reports()
    try:
        sealed = await lookout.sealed()
    except NoRun as error:
        return Sight(why_not=str(error), reports=reports)
    before = list((known or {}).get(sealed.seal.run, ()))
    told = await lookout.told(sealed, before[-1].round + 1 if before else 0)
    report = reports.get(sealed.claim.neuron.uid)
    number = report.public_round if report else sealed.seal.round
    receipts = [] if number is None or sealed.charter.ends else await lookout.receipts(sealed, number)
    return Sight(sealed, None, Told(before + told.rounds, told.waiting), reports, receipts)


def eviction_line(metagraph: Metagraph, immunity: int) -> dict[int, int]:
    """By UID. The chain evicts the lowest emission, then the oldest registration, then the lowest UID."""
    exposed = [
        n for n in metagraph.neurons if n.hotkey != metagraph.owner and metagraph.block - n.registered_at >= immunity
    ]
    in_order = sorted(exposed, key=lambda neuron: (neuron.emission, neuron.registered_at, neuron.uid))
    return {neuron.uid: place for place, neuron in enumerate(in_order, 1)}


def _miners(metagraph: Metagraph, terms: Terms, receipts: Sequence[Receipt]) -> list[MinerStatus]:
    line = eviction_line(metagraph, terms.immunity)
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
            emission_per_day=neuron.emission * DAY / (terms.tempo * terms.block_time),
            immunity_blocks=max(0, neuron.registered_at + terms.immunity - metagraph.block),
            eviction_place=line.get(neuron.uid),
        )

    return [of(neuron) for neuron in consensus.miners(metagraph)]


def _agrees(report: Report | None, sight: Sight) -> bool | None:
    """A seal is followed only after its deadline, so until then a validator rightly stands on its parent."""
    if report is None or report.seal is None or sight.sealed is None:
        return None
    seal = sight.sealed.seal
    if report.round <= seal.round:
        return report.seal in (seal.digest, seal.parent)
    sealers = sight.reports.get(sight.sealed.claim.neuron.uid)  # the run has moved on since the chain was read
    return report.seal == sealers.seal if sealers and sealers.round == report.round else None


def _validator(claim: Claim, sight: Sight) -> ValidatorStatus:
    neuron = claim.neuron
    report = sight.reports.get(neuron.uid)
    sealed_round = claim.commitment.round if claim.has_seal else None
    followed = report.round if report and report.seal else None
    return ValidatorStatus(neuron.uid, neuron.hotkey, neuron.stake, sealed_round, followed, _agrees(report, sight))


def _notes(sealed: Sealed, sight: Sight, metagraph: Metagraph) -> list[str]:
    charter = sealed.charter
    scoring = charter.spec.scoring
    due = Calendar(charter.spec.timing, sealed.seal.start_block).last_deadline_by(metagraph.block)
    missed = due - sealed.seal.round
    receipts_round = sight.receipts[0].round if sight.receipts else None
    notes = {
        ended(charter): charter.ends,
        f"The last {missed} rounds have no seal. The validators are down, late or short of stake.": missed > 0,
        "The charter in force is not signed by the subnet's present owner.": charter.signer != metagraph.owner,
        delay_notice(scoring.receipt_delay, receipts_round): scoring.receipt_delay,
        f"The run burns {100 * scoring.burn:g}% of the pay.": scoring.burn,
        f"The run gives one miner at most {100 * scoring.max_share:g}% of the pay.": scoring.max_share < 1,
    }
    return [note for note, holds in notes.items() if holds]


def _waiting(charter: Charter) -> dict[str, Any]:
    does = "ends the run" if charter.ends else "amends the run" if charter.amends else "starts a run"
    return {"digest": charter.digest, "name": charter.spec.name, "does": does, "from_round": charter.from_round}


def _progress(rounds: Sequence[RoundFigures]) -> dict[str, Any]:
    if not rounds:
        return {}
    first, *later = rounds[-RATE_ROUNDS - 1 :]
    seconds = rounds[-1].time - first.time
    return {
        "loss": next((each.loss for each in reversed(rounds) if each.loss is not None), None),
        "tokens": sum(each.tokens for each in rounds),
        "tokens_since_round": rounds[0].round,
        "tokens_per_second": sum(each.tokens for each in later) / seconds if seconds > 0 else None,
    }


def status_of(netuid: int, metagraph: Metagraph, terms: Terms, sight: Sight) -> Status:
    validators = [_validator(claim, sight) for claim in consensus.claims(metagraph)]
    chain: dict[str, Any] = {
        "netuid": netuid,
        "block": metagraph.block,
        "block_time": terms.block_time,
        "free_seats": max(0, terms.seats - len(metagraph.neurons)),
        "validators": validators,
        "miners": _miners(metagraph, terms, sight.receipts),
    }
    if (sealed := sight.sealed) is None:
        return Status(notes=[str(sight.why_not)], **chain)
    spec = sealed.charter.spec
    rounds_left = 0 if sealed.charter.ends else max(0, spec.rounds - sealed.seal.steps)
    known = [each.agrees for each in validators if each.agrees is not None]
    return Status(
        notes=_notes(sealed, sight, metagraph),
        run=sealed.seal.run,
        spec=spec,
        ended=sealed.charter.ends,
        round=sealed.seal.round,
        state_hash=sealed.seal.state_after,
        seconds_left=rounds_left * spec.timing.blocks * terms.block_time,
        receipts_round=sight.receipts[0].round if sight.receipts else None,
        agree=all(known) if known else None,
        waiting_charter=_waiting(sight.told.waiting) if sight.told.waiting else None,
        **chain,
        **_progress(sight.told.rounds),
    )
