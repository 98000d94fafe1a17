"""The rules of pay, on made-up signals."""

import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from template.errors import WaggleError
from template.scoring.judge import capped
from template.scoring.signals import Estimate, Signals
from template.scoring.yardstick import MOST_ROW_WORK, Evidence, Vote, WorkCurve, Yardstick, clearly_harms, par_of
from template.spec import with_settings
from tests.scoring.made_up import MANY_ROWS, REFERENCE, counted, crowd, evidence, honest, standing_after

GOOD = evidence(error=0.05)
YARDSTICK = Yardstick.of(REFERENCE, [Vote.of("stock", honest())], {"stock": 1}, MANY_ROWS.inner.stock_rows)


def shares_of(signals, spec=MANY_ROWS):
    miners = crowd(len(signals))
    return list(counted(miners, *[dict(enumerate(signals))] * 12, spec=spec).shares(miners).values())


def test_a_small_miner_is_paid_its_part_beside_large_ones():
    sizes = [0.25, 1, 8, 8, 8]
    signals = [honest(size) for size in sizes]
    assert shares_of(signals) == pytest.approx([size / sum(sizes) for size in sizes], rel=0.01)


def test_neither_splitting_nor_a_larger_claim_gains():
    whole, overclaimed, *quarters = shares_of([honest(4), honest(8, work=80), *[honest(1)] * 4])
    assert max(sum(quarters), overclaimed) <= whole


def test_a_majority_that_claims_double_gains_next_to_nothing():
    true, *false = shares_of([honest(1, error=1), *[honest(2, work=40, error=1)] * 4])
    assert max(false) < 1.05 * true


def test_a_majority_of_unlike_false_claims_gains_nothing_while_the_true_ones_are_the_largest_group():
    claims = [1] * 4 + [1.25] * 3 + [1.5, 1.5, 2, 2]
    miners = crowd(len(claims))
    standings = counted(miners, *[dict(enumerate(honest(claim, work=40, error=1) for claim in claims))] * 12)
    true, *others = map(standings.of, miners)
    assert max(other.score for other in others) < 1.05 * true.score
    assert "at a par of 1.11" in others[3].pay_reason and "par" not in true.pay_reason


@pytest.mark.parametrize("works", [[40] * 4 + [48] * 3, [40, 40, 40, 48, 48, 30, 30], [30, 40, 48]])
def test_a_few_that_show_more_work_for_their_rows_cost_a_true_claim_nothing(works):
    shares = dict(zip(works, shares_of([honest(work=work, error=1) for work in works]), strict=True))
    assert shares[40] == pytest.approx(shares[48], rel=0.01)


@pytest.mark.parametrize(("fulfilments", "par"), [([1.2] * 3, 1.2), ([1.2] * 2, 1), ([0.95] * 3, 1)])
def test_par_takes_three_like_miners_and_never_asks_for_less_work(fulfilments, par):
    assert par_of([Estimate(each, 0.01) for each in fulfilments], [1] * len(fulfilments)) == pytest.approx(par)


def test_one_rounds_par_has_no_say_in_the_next():
    outcomes = dict(enumerate(honest(work=work, error=1) for work in [40] * 4 + [48] * 3))
    miners = crowd(len(outcomes))
    settled = counted(miners, *[outcomes] * 12)
    assert counted(miners, outcomes, start=settled._at(1.18)) == counted(miners, outcomes, start=settled)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_the_correlation_of_stock_updates_follows_from_the_cosine_of_any_mean_of_them(size):
    noise = torch.randn(size + 2, 200_000, generator=torch.Generator().manual_seed(size))
    reference, *others = 0.15**0.5 * noise[0] + 0.85**0.5 * noise[1:]
    likeness = float(torch.cosine_similarity(reference, sum(others), dim=0))
    assert Vote.of("any", honest(size, likeness=likeness)).correlation == pytest.approx(0.15, abs=0.01)


def test_large_miners_are_held_to_less_work_where_updates_are_alike():
    """Eight rows that correlate by 1/7 count as four."""
    alike = honest(likeness=1 / 7)
    *_, stock, large = shares_of([alike] * 3 + [honest(8, work=80, likeness=0.29)])
    assert large == pytest.approx(8 * stock)
    *_, stock, large = shares_of([honest()] * 3 + [honest(8, work=80)])
    assert large < 4 * stock


def test_small_miners_are_held_to_less_work_where_rows_are_well_learned():
    """A stock miner's 64 rows show over half of the most that they could, so a quarter of them cannot show half."""
    signals = [honest()] * 3 + [honest(0.25, work=14.5, error=0.1)]
    *_, stock, paid = shares_of(signals, MANY_ROWS.changed(inner={"batch": 4}))
    assert paid == pytest.approx(stock / 4)
    *_, stock, paid = shares_of(signals)
    assert paid < stock / 8


@given(st.floats(0, 0.5), st.floats(0, 0.5), st.floats(0.05, 16))
def test_saturation_follows_from_the_work_of_any_size(correlation, saturation, size):
    work = 100 * MOST_ROW_WORK * math.sqrt(saturation) * WorkCurve(correlation, saturation).work_for(size)
    assert Vote.of("any", honest(size, work)).saturation(correlation, 100) == pytest.approx(saturation, abs=1e-9)


@given(st.floats(0, 0.5), st.floats(0, 0.5), st.floats(0.05, 16), st.floats(0.05, 16))
def test_a_true_claim_shows_its_compute_and_no_claim_shows_more(correlation, saturation, size, claim):
    curve = WorkCurve(correlation, saturation)
    assert curve.compute_for(curve.work_for(size), size) == pytest.approx(size)
    assert curve.compute_for(curve.work_for(size), claim) <= size + 1e-9


def test_a_test_fails_for_next_to_no_work_and_not_at_the_edge_of_pay():
    assert [YARDSTICK.relative(honest(work=work)).failed for work in (0, 12, 18)] == [True, True, False]


def test_gain_beyond_enough_earns_no_more_and_little_gain_earns_less():
    low, enough, high = (standing_after([GOOD.model_copy(update={"gain": gain})]).score for gain in (0.45, 1, 5))
    assert low == pytest.approx(enough / 2) and high == enough


def test_a_large_miner_cannot_give_up_its_spare_gain_for_nothing():
    usual, sharpened = shares_of([honest(8), replace(honest(8), gain=REFERENCE)])
    assert sharpened < 0.8 * usual


def test_weak_evidence_takes_longer_to_prove_and_is_not_refused_for_ever():
    weak = evidence(error=1.2)
    assert not standing_after([weak] * 22).proven and standing_after([weak] * 24).score == 1


def test_a_long_past_does_not_keep_a_miner_that_has_stopped_proven():
    for idle in (Evidence(), Evidence(gain=1, work=-0.1, error=1)):
        standing = standing_after([GOOD] * 200 + [idle] * 12)
        assert not standing.proven and not standing.earlier.rounds


def test_a_copy_with_a_huge_claim_earns_next_to_nothing_in_a_long_run():
    chance = random.Random(1)
    standing = standing_after([])
    earned = 0
    for _ in range(3000):
        copy = Signals(REFERENCE, Estimate(chance.gauss(0, 160), 160), size=8)
        standing = standing.tested(YARDSTICK.relative(copy), 12)
        earned += standing.score
    assert earned / 3000 < 0.02


@pytest.mark.parametrize(
    ("signals", "reference", "harms"),
    [
        (Signals(Estimate(-0.1, 0.004), None), REFERENCE, True),
        (Signals(Estimate(math.inf, 0), None), REFERENCE, True),
        (Signals(Estimate(0, 0.004), Estimate(-30, 2)), Estimate(0, 0.004), True),  # late in a run, only work shows it
        (Signals(Estimate(-0.01, 0.004), None), REFERENCE, False),
        (Signals(Estimate(-0.1, 0.004), Estimate(30, 2)), Estimate(-0.1, 0.004), False),  # as the reference does
    ],
)
def test_only_clear_harm_counts(signals, reference, harms):
    assert clearly_harms(signals, reference) is harms


@pytest.mark.parametrize("harm", [Signals(Estimate(-0.1, 0.004), None), Signals(Estimate(math.nan, 0), None)])
def test_a_harmful_update_costs_more_than_none_until_it_leaves_the_window(harm):
    harmful = YARDSTICK.relative(harm)
    refused, attacking = (standing_after([GOOD] * 11 + [last]) for last in (Evidence(failed=True), harmful))
    assert 0 < attacking.score <= refused.score / 2 and "halved for each harmful update (1)" in attacking.pay_reason
    assert standing_after([harmful] + [GOOD] * 12).score == standing_after([GOOD] * 12).score


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=40))
def test_no_member_steers_the_step_and_capping_keeps_the_order(weights):
    cut = capped(dict(enumerate(weights)))
    most = 0.25 if len(weights) >= 6 else 0.5
    assert max(cut.values()) <= most * sum(cut.values()) * (1 + 1e-9)
    in_order = [cut[place] for place in sorted(cut, key=weights.__getitem__)]
    assert in_order == sorted(in_order)


def test_weights_that_steer_nothing_are_left_alone():
    weights = dict(enumerate([0.25, 8, *[2] * 20]))
    assert capped(weights) == weights and list(capped({7: 8})) == [7]


def test_a_run_goes_on_when_work_power_is_deleted_from_its_spec(spec):
    assert with_settings(spec, ["scoring.work_power=3.2"]).same_run(spec)
    assert not with_settings(spec, ["scoring.window=5"]).same_run(spec)


def test_a_spec_may_name_the_rule_or_not_and_the_earlier_one_is_refused_with_the_step_to_take(spec):
    assert with_settings(spec, ["scoring.pay=Compute"]) == spec
    with pytest.raises(WaggleError, match=r"scoring\.pay: every run pays for compute.*Delete this line"):
        with_settings(spec, ["scoring.pay=work"])
