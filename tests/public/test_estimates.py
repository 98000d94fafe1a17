"""What a miner is told to expect, and to change."""

from dataclasses import replace

import pytest

from template.chain.limits import WeightRules
from template.operator.pay_estimate import Terms, estimate_pay
from template.report import explain
from template.scoring import standings
from tests.public.made_up import made_up_subnet

METAGRAPH, HYPERPARAMETERS, SNAPSHOT = made_up_subnet(miners=4, rounds=1)
SPEC = SNAPSHOT.sealed.charter.spec
TERMS = Terms(HYPERPARAMETERS, WeightRules(rate_limit=100, tempo=360, reveal_epochs=1), fee=3.0)


def receipts(*fields):
    return [receipt.model_copy(update=own) for receipt, own in zip(SNAPSHOT.receipts, fields, strict=False)]


def test_pay_worked_by_hand():
    """Three stock miners, of whom one was not tested, and one of five times their size."""
    stock = {"rows": 128, "weight": 1 / 8, "work": 1.0, "work_error": 0.5}
    large = {"rows": 640, "weight": 5 / 8, "work": 1.0, "work_error": 1.0}
    others = receipts(stock, stock, {"rows": None, "weight": 1 / 8}, large)
    metagraph = replace(METAGRAPH, neurons=(replace(METAGRAPH.neurons[1], emission=300),))
    found = estimate_pay(SPEC.changed(scoring={"burn": 0.5}), 256, "new", metagraph, others, TERMS)
    assert (found.compute, found.others_compute, found.share) == pytest.approx((2, 8, 0.1))
    assert (found.emission_per_day, found.tao_per_day, found.payback_days) == pytest.approx((300, 6, 0.5))
    assert (found.proof_rounds, found.first_pay_seconds) == (4, (4.5 * 30 + 50 + 540) * 12) and found.is_paid_in_time


def test_with_no_receipts_the_others_are_stock_miners_and_a_short_immunity_is_named():
    terms = replace(TERMS, hyperparameters=replace(HYPERPARAMETERS, immunity=900))
    found = estimate_pay(SPEC, 128, "new", METAGRAPH, [], terms)
    assert found.share == 1 / 5 and "taking each for a stock miner" in str(found) and "could evict it" in str(found)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"rows": 128}, "faster device"),
        ({"rows": 256}, "more speed earns no more"),
        ({"rows": 128, "mean_gain": 0.5}, "gain too little"),
    ],
)
def test_advice_is_only_what_would_work(fields, advice):
    said = explain.explain(receipts(fields), SPEC)[-1]
    assert advice in said and ("faster device" in said) == (advice == "faster device")
    assert explain.FULL_GAIN == standings.FULL_GAIN
