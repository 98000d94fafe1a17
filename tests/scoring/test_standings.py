from dataclasses import replace
from itertools import pairwise

import pytest

from template.protocol import Verdict
from template.scoring.signals import Estimate, Signals, least_gain
from template.scoring.standings import Standings
from template.scoring.yardstick import Yardstick, weighted_median
from tests.scoring.made_up import RUBBISH, counted, crowd, evidence, honest, standing_after

MINERS = crowd(3)
ALL_HONEST = dict.fromkeys(range(3), honest())
SETTLED = counted(MINERS, *[ALL_HONEST] * 12)


def scores_after(*outcomes):
    """Of UID 0, after each round. It has been honest for a window, and the others still are."""
    standings = SETTLED
    scores = []
    for outcome in outcomes:
        standings = counted(MINERS, ALL_HONEST | {0: outcome}, start=standings)
        scores.append(standings.of(MINERS[0]).score)
    return scores


def test_pay_is_the_claim_as_far_as_the_work_bears_it_out_times_the_share_of_enough_gain():
    assert standing_after([evidence(work=0.9, error=0.001, gain=0.45)] * 12).score == pytest.approx(0.8 * 0.5, abs=1e-4)
    assert standing_after([evidence(gain=50)] * 12).score == 1


def test_luck_changes_no_pay_until_more_tests_show_that_it_is_not_luck():
    lucky, unlucky = evidence(work=1.25), evidence(work=0.91)
    assert standing_after([lucky]).score == standing_after([unlucky]).score == 1
    assert standing_after([unlucky] * 12).score < 0.85


def test_a_fifth_more_work_is_no_more_compute_however_clear_but_a_half_more_is():
    assert standing_after([evidence(1.2, error=0.01)] * 12).compute == pytest.approx(1)
    assert standing_after([evidence(1.5, error=0.01)] * 12).compute > 2.2


def test_a_clear_shortfall_counts_in_full_only_after_five_tests():
    scores = [standing_after([evidence(work=0.7, error=0.001)] * tests).score for tests in (1, 2, 5, 6)]
    assert scores == pytest.approx([0.8, 0.7, 0.4, 0.4], abs=1e-4)


def test_work_must_be_significant_and_a_real_share():
    noisy = evidence(error=0.5)
    assert standing_after([noisy]).score == 0 and not standing_after([noisy]).shows_no_work
    assert standing_after([noisy] * 4).score == 1
    assert not standing_after([evidence(work=0.2, error=0.001)] * 12).proven


def test_lucky_rounds_do_not_outweigh_unlucky_ones():
    assert standing_after([evidence(work, error=0.01) for work in (1, -1) * 4]).score == 0


@pytest.mark.parametrize("otherwise", [honest(), Verdict.SKIPPED])
def test_a_missed_round_costs_one_rounds_pay_however_often_a_miner_is_tested(otherwise):
    assert sum(scores_after(Verdict.ABSENT, *[otherwise] * 29)) == pytest.approx(29)


def test_a_miner_that_stops_comes_to_exactly_zero():
    *before, last = scores_after(*[Verdict.ABSENT] * 12)
    assert before == sorted(before, reverse=True) and before[-1] > last == 0
    gone = counted(MINERS, *[{1: honest()}] * 12, start=SETTLED).of(MINERS[0])
    assert not gone.proven and "committed nothing" in gone.pay_reason


@pytest.mark.parametrize("fake", [RUBBISH, Verdict.WITHHELD, honest(work=0), honest(0.25, work=0)])
def test_a_failed_test_quarters_the_pay_and_two_that_pass_make_up_for_it(fake):
    caught, skipped, halved, mended = scores_after(fake, Verdict.SKIPPED, honest(), honest())
    assert caught == skipped < 1 / 4 < halved <= 1 / 2 < mended < 1
    assert scores_after(fake, fake)[-1] < 1 / 16
    standing = counted(MINERS, ALL_HONEST | {0: fake}, start=SETTLED).of(MINERS[0])
    assert "halved for each strike from failed tests (2)" in standing.pay_reason


def test_a_miner_that_fakes_every_other_round_earns_less_and_less():
    passed = scores_after(*[honest(work=0), honest()] * 4)[1::2]
    assert all(later < earlier / 2 for earlier, later in pairwise(passed))


def test_a_miner_that_cuts_its_batch_has_failed_nothing_and_is_not_paid_for_the_old_one():
    assert scores_after(honest(0.125), honest(0.125)) == pytest.approx([(11 + 0.125) / 12, 0.25])


def test_failing_a_whole_window_does_not_make_a_miner_new_again():
    assert scores_after(*[Verdict.INVALID] * 12, honest())[-1] == 0


def test_a_miner_that_is_tested_alone_is_not_its_own_yardstick():
    alone = dict.fromkeys(range(3), Verdict.SKIPPED) | {0: honest(2, work=40)}
    assert counted(MINERS, *[alone] * 24, start=SETTLED).of(MINERS[0]).score < 1


@pytest.mark.parametrize("start", [SETTLED, counted(MINERS, ALL_HONEST)], ids=["settled", "just paid"])
@pytest.mark.parametrize("third", [honest(), Verdict.SKIPPED])
def test_fakes_from_most_of_the_tested_fail_and_do_not_sink_the_yardstick(start, third):
    standings = counted(crowd(4), {0: honest(work=0), 1: honest(work=0), 2: third, 3: honest()}, start=start)
    scores = [standings.of(miner).score for miner in crowd(4)]
    assert max(scores[:2]) < 1 / 4 and scores[2:] == [1, 1]


def test_the_yardstick_follows_a_lasting_fall_in_everyones_work():
    standings = counted(MINERS, *[dict.fromkeys(range(3), honest(work=10))] * 2, start=SETTLED)
    assert [each.failed for each in standings.of(MINERS[0]).rounds[-2:]] == [True, False]


def test_a_newcomer_pays_nothing_for_having_had_its_port_closed():
    rounds = [ALL_HONEST | {0: Verdict.WITHHELD}] * 5
    assert counted(MINERS, *rounds, ALL_HONEST).of(MINERS[0]).score == 1


def test_a_standing_follows_a_hotkey_swap_and_ends_with_deregistration():
    standings = Standings.decode(SETTLED.encode())
    assert standings == SETTLED and standings.of(replace(MINERS[0], hotkey="swapped")).proven
    assert not standings.of(replace(MINERS[0], registered_at=9)).proven


def test_standings_follow_their_miners_to_new_uids_though_all_registered_in_one_block():
    standings = counted(MINERS, {0: honest(0.5), 1: honest(1), 2: honest(3)})
    trimmed = [replace(miner, uid=miner.uid - 1) for miner in MINERS[1:]]
    assert standings.shares(trimmed) == pytest.approx({0: 0.25, 1: 0.75})
    later = counted(trimmed, dict.fromkeys((0, 1), Verdict.SKIPPED), start=standings)
    assert later.shares(trimmed) == pytest.approx({0: 0.25, 1: 0.75})


def test_idle_hotkeys_cannot_move_the_median():
    assert weighted_median([0, 0, 0, 0, 5, 6, 7], [0, 0, 0, 0, 0.3, 0.4, 0.3]) == 6
    assert weighted_median([1, 2, 9], [0, 0, 0]) == 2


def test_late_in_a_run_gain_fades_and_only_the_clearly_worse_are_refused():
    yardstick = Yardstick(gain=Estimate(-0.001, 0.001), work=Estimate(2, 0.2))
    assert yardstick.relative(Signals(Estimate(-0.002, 0.001), Estimate(2, 0.2))) == evidence()
    assert -0.02 < least_gain(yardstick.gain) < -0.002 and least_gain(Estimate(1, 0.01)) == pytest.approx(0.1)
    worse = yardstick.relative(Signals(Estimate(-0.02, 0.001), None))
    assert worse.gain < 0 and worse.work == 0 and worse.harmful


def test_a_new_validator_waits_for_evidence():
    waits = [counted(MINERS, *[ALL_HONEST] * rounds).have_enough_evidence(12) for rounds in (0, 2, 3)]
    assert waits == [False, False, True]
    assert [counted(MINERS, *[{}] * rounds).have_enough_evidence(12) for rounds in (11, 12)] == [False, True]
