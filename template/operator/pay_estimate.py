"""What a miner can expect to be paid, before it registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from template import consensus
from template.chain.limits import WeightRules
from template.metagraph import Metagraph
from template.operator.subnet_reader import Hyperparameters
from template.protocol import Receipt
from template.report.wording import amount, counted, duration
from template.scoring.standings import PROOF_ERRORS, PROOF_ROUNDS
from template.spec import Spec


@dataclass(frozen=True)
class Terms:
    """What the chain asks and allows."""

    hyperparameters: Hyperparameters
    weights: WeightRules
    fee: float  # for a registration, in TAO


@dataclass(frozen=True)
class PayEstimate:
    """As `waggle doctor --json` gives it. Compute is counted in stock miners, and None is not known."""

    compute: float
    others_compute: float
    from_receipts: bool  # or else each other miner is taken for a stock one
    share: float  # of the miners' emission
    emission_per_day: float | None  # in the subnet's token
    tao_per_day: float | None
    proof_rounds: int
    first_pay_seconds: float
    immunity_seconds: float
    fee: float
    payback_days: float | None

    @property
    def is_paid_in_time(self) -> bool:
        return self.first_pay_seconds <= self.immunity_seconds

    def _emission(self) -> str:
        if self.emission_per_day is None:
            return "unknown, until the subnet has had an epoch"
        in_tao = "" if self.tao_per_day is None else f" ({amount(self.tao_per_day)} TAO)"
        return (
            f"about {amount(self.emission_per_day)} a day{in_tao}, if the last epoch's emission and today's price hold"
        )

    def _payback(self) -> str:
        if self.payback_days is None:
            return "unknown, with no emission or price to go by"
        return (
            f"about {self.payback_days:,.1f} days after its first pay, for {self.fee:g} TAO, before the machine's cost"
        )

    def __str__(self) -> str:
        source = "by their last public receipts" if self.from_receipts else "taking each for a stock miner"
        late = "" if self.is_paid_in_time else " A full subnet could evict it first."
        lines = [
            "These are estimates.",
            f"Compute: about {self.compute:.2f} stock miners', as timed here. "
            f"The others have {self.others_compute:,.1f}, {source}.",
            f"Share: about {self.share:.2%}, if it is always up and the others stay as they are.",
            f"Emission: {self._emission()}.",
            f"First pay: after about {duration(self.first_pay_seconds)}, with {counted(self.proof_rounds, 'round')} to "
            f"prove its work. It is immune for {duration(self.immunity_seconds)}.{late}",
            f"Fee earned back: {self._payback()}.",
        ]
        return "\n".join(lines)


def _others_compute(spec: Spec, receipts: Sequence[Receipt]) -> float | None:
    """Weight follows compute, so those who were tested tell the compute of those who were not."""
    if not (tested := [receipt for receipt in receipts if receipt.weight and receipt.rows]):
        return None
    for_a_weight = median(spec.inner.size_of(receipt.rows or 0) / receipt.weight for receipt in tested)
    return for_a_weight * sum(receipt.weight for receipt in receipts)


def _proof_rounds(spec: Spec, size: float, receipts: Sequence[Receipt]) -> int:
    """From how clearly work shows in the paid miners nearest in size. A newcomer is tested in most rounds."""
    clear = [
        (abs(math.log(spec.inner.size_of(each.rows) / size)), each.work / each.work_error)
        for each in receipts
        if each.weight and each.rows and each.work and each.work_error and each.work > 0
    ]
    if not clear:
        return PROOF_ROUNDS
    nearest = min(distance for distance, _ in clear)
    errors = median(errors for distance, errors in clear if distance <= nearest + math.log(2))
    return math.ceil((PROOF_ERRORS / errors) ** 2)


def estimate_pay(
    spec: Spec, rows: int, hotkey: str, metagraph: Metagraph, receipts: Sequence[Receipt], terms: Terms
) -> PayEstimate:
    """For a miner that trains so many rows in a round. `receipts` are all miners' of one round."""
    rules = terms.hyperparameters
    compute = spec.inner.size_of(max(1, rows))
    measured = _others_compute(spec, [receipt for receipt in receipts if receipt.hotkey != hotkey])
    others = sum(miner.hotkey != hotkey for miner in consensus.miners(metagraph)) if measured is None else measured
    share = min(spec.scoring.max_share, (1 - spec.scoring.burn) * compute / (compute + others))
    emission = share * metagraph.miners_emission * rules.epochs_a_day or None
    in_tao = emission * metagraph.price if emission and metagraph.price else None
    proof = _proof_rounds(spec, compute, receipts)
    # It joins half way through a round, and on average waits half of each of the chain's intervals.
    waiting = terms.weights.interval / 2 + terms.weights.overdue_after - rules.tempo / 2
    return PayEstimate(
        compute=compute,
        others_compute=others,
        from_receipts=measured is not None,
        share=share,
        emission_per_day=emission,
        tao_per_day=in_tao,
        proof_rounds=proof,
        first_pay_seconds=((proof + 0.5) * spec.timing.blocks + waiting) * rules.block_time,
        immunity_seconds=rules.immunity * rules.block_time,
        fee=terms.fee,
        payback_days=terms.fee / in_tao if in_tao else None,
    )
