from dataclasses import replace

import pytest
import torch

from template.averaging.parts import Layout
from template.averaging.state import State
from template.devnet.strategies import STRATEGIES, noise, other_rows, poison, scaled
from template.errors import Setback
from template.metagraph import Neuron
from template.protocol import Verdict
from template.scoring.judge import Cohort, rosters, ruled, verdict_on_signals
from template.scoring.measure import Finding, Refusal, Submission
from template.scoring.signals import Estimate, Signals
from template.scoring.standings import Standing, Standings
from template.scoring.yardstick import Evidence
from template.spec import load_spec
from template.training.job import Job, train
from tests.kit import DIGEST, make_learner
from tests.rounds import Delivered
from tests.scoring.made_up import REFERENCE, evidence, standing_after


@pytest.fixture(scope="module")
def warm(spec, dataset):
    """A state some way into training."""
    learner = make_learner(spec, dataset)
    for number in range(4):
        train(Job(learner, dataset, learner.weights(), number, number, "warm", "", 8))
    return State.at_rest(Layout(spec.codec, learner.size), learner.weights())


@pytest.fixture
def play(learner, dataset, warm):
    def play(strategies, rounds=1, state=warm, learner=learner):
        miners = [Neuron(uid, f"hotkey {uid}") for uid in range(len(strategies))]
        standings, judgements = Standings(run=DIGEST), []
        for number in range(1, rounds + 1):
            job, entries = Job(learner, dataset, state.weights, number, 4, "hash", "reference", 8), {}
            for miner, strategy in zip(miners, strategies, strict=True):
                update = strategy(own := replace(job, hotkey=miner.hotkey))
                parts = state.layout.encode_update(update.delta)
                entries[miner.uid] = Submission(own.stream[: update.rows], parts.__getitem__)
            case = Delivered(
                number, state, miners, entries, state.layout.encode_update(train(job).delta), f"seed {number}"
            )
            decision, settlement = replace(case, standings=standings).score(learner, dataset)
            judgements.append(replace(decision, findings=settlement.findings))
            state, standings = decision.state, settlement.standings
        return judgements, standings.shares(miners)

    return play


def test_honest_work_is_paid_and_nothing_else(play):
    judgements, shares = play([train, train, other_rows, noise, poison], rounds=4)
    assert min(shares[0], shares[1]) > 0.3
    assert shares[2] == shares[3] == shares[4] == 0
    assert all({0, 1} <= set(judgement.roster) <= {0, 1, 2} for judgement in judgements)
    assert judgements[-1].findings[2].verdict is Verdict.NO_WORK
    assert judgements[-1].findings[4].verdict is Verdict.HARMFUL
    assert judgements[-1].loss < judgements[0].loss


def test_a_majority_of_attackers_merges_nothing(play):
    (judgement,), _ = play([train, poison, poison, poison])
    assert list(judgement.roster) == [0]


def test_a_reversed_update_is_left_out_at_random_weights_though_it_lowers_their_loss(dataset):
    learner = make_learner(load_spec("demo"), dataset)
    state = State.at_rest(layout := Layout(learner.spec.codec, learner.size), learner.weights())
    job = Job(learner, dataset, state.weights, 1, 0, "hash", "miner", 8)
    honest, reference = train(job), layout.encode_update(train(replace(job, hotkey="reference")).delta)
    sent = {uid: layout.encode_update(honest.delta * uid) for uid in (1, -1)}
    entries = {uid: Submission(job.stream[: honest.rows], parts.__getitem__) for uid, parts in sent.items()}
    case = Delivered(1, state, [Neuron(uid, "h") for uid in sent], entries, reference, "seed")
    judgement, _ = case.score(learner, dataset)
    assert list(judgement.roster) == [1] and judgement.findings[-1].signals.gain.value > 0
    assert "points against" in judgement.findings[-1].reason


def test_clear_gain_and_work_do_not_merge_an_update_that_points_against_the_reference():
    signals = Signals(Estimate(0.1, 0.003), Estimate(30, 5))
    rulings = [verdict_on_signals(signals, cosine, Estimate(0.1, 0.004)) for cosine in (-0.5, 0.5)]
    assert [ruling.verdict for ruling in rulings] == [Verdict.HELD, Verdict.MERGED]


def test_lucky_work_does_not_merge_an_update_that_does_clear_harm():
    signals = [Signals(Estimate(gain, 0.003), Estimate(16, 5)) for gain in (-0.02, -0.006)]
    rulings = [verdict_on_signals(each, 0.0, Estimate(-0.004, 0.004)) for each in signals]
    assert [ruling.verdict for ruling in rulings] == [Verdict.HELD, Verdict.MERGED]


def test_before_anyone_is_proven_a_little_lucky_gain_does_not_merge_an_update():
    gains = {1: 0.1, 2: 0.02, 3: 0.02}
    works = {1: 1.0, 2: 0.0, 3: -2.0}
    measured = {uid: Finding(signals=Signals(Estimate(gain, 0.003), Estimate(1, 5))) for uid, gain in gains.items()}
    standing = {uid: Standing(rounds=(Evidence(gain=0.5, work=work, error=0.6),)) for uid, work in works.items()}
    cohort = Cohort.of(Estimate(0.1, 0.004), measured.values(), standing.values())
    findings = {uid: ruled(finding, standing[uid], cohort) for uid, finding in measured.items()}
    assert {tuple(members) for members, _ in rosters(findings, standing, cohort)} == {(1,)}
    assert [finding.verdict for finding in findings.values()] == [Verdict.MERGED, Verdict.HELD, Verdict.NO_WORK]
    assert all(finding.verdict is Verdict.MERGED for finding in measured.values())  # they were not changed


@pytest.mark.parametrize("strategies", [[], [poison], [poison, noise]], ids=len)
def test_with_no_good_update_the_weights_stay_and_no_one_is_paid(play, warm, strategies):
    (judgement,), shares = play(strategies, state=replace(warm, momentum=torch.ones_like(warm.weights)))
    assert judgement.state.hash == warm.hash and not judgement.roster and not any(shares.values())


def test_a_step_that_raises_the_loss_is_not_taken(play, warm):
    (judgement,), _ = play([train], state=replace(warm, momentum=torch.randn_like(warm.weights)))
    assert judgement.state.hash == warm.hash and judgement.findings[0].verdict is Verdict.HELD


def test_a_larger_update_buys_neither_pay_nor_sway(play):
    ((plain,), _), ((loud,), _) = play([train, train]), play([train, scaled(8)])
    assert loud.findings[1].signals == plain.findings[1].signals
    assert loud.state.hash == plain.state.hash


@pytest.mark.parametrize(("factor", "word"), [(torch.nan, "NaN"), (torch.inf, ""), (1e6, "huge"), (0, "zero")])
def test_a_broken_update_costs_only_its_miner(play, factor, word):
    (judgement,), _ = play([train, scaled(factor)])
    assert list(judgement.roster) == [0]
    assert judgement.findings[1].verdict is Verdict.INVALID and word in judgement.findings[1].reason


def test_an_earlier_refusal_reaches_the_finding(learner, dataset, warm):
    reference = warm.layout.encode_update(torch.full_like(warm.weights, 0.01))
    case = Delivered(1, warm, [Neuron(7, "h")], {7: Refusal(Verdict.ABSENT, "away")}, reference, "seed")
    finding = case.score(learner, dataset)[1].findings[7]
    assert (finding.verdict, finding.reason) == (Verdict.ABSENT, "away")


def test_with_no_reference_no_one_is_judged(learner, dataset, warm):
    case = Delivered(1, warm, [], {}, warm.layout.encode_update(torch.zeros_like(warm.weights)), "seed")
    with pytest.raises(Setback, match="zero"):
        case.score(learner, dataset)


@pytest.mark.long
def test_copies_and_shortcuts_earn_nothing_or_less_than_their_compute(play):
    made = {}

    def honest(job):
        if job.round not in made:
            made[job.round] = train(job)
        return made[job.round]

    names = ["copy", "overclaim", "bigram", "replay", "gradient", "copy-plus", "half-steps"]
    _, shares = play([honest, train, *(STRATEGIES[name](honest) for name in names)], rounds=6)
    *free, plus, half = (shares[2 + place] / ((shares[0] + shares[1]) / 2) for place in range(len(names)))
    assert free == [0] * 5 and plus < 1.1 / 12 and half < 1


def test_a_larger_batch_earns_more_and_a_worse_optimiser_less(play, spec, dataset):
    adam = make_learner(spec.changed(inner={"optimizer": "adamw"}), dataset)
    _, shares = play([train, lambda j: train(replace(j, batch=16)), lambda j: train(replace(j, learner=adam))], 4)
    assert shares[1] > 1.2 * shares[0] > 1.5 * shares[2]


def test_claims_weigh_in_full_only_while_no_one_is_proven():
    proven = standing_after([evidence()] * 12)
    opening, later = (Cohort.of(REFERENCE, [], others) for others in ([Standing()], [Standing(), proven]))
    assert [opening.weight_of(Standing(), claim) for claim in (0.25, 4)] == [0.25, 4]
    assert [later.weight_of(Standing(), claim) for claim in (0.25, 4)] == [0.25, 0.5]
    assert later.weight_of(proven, 4) == pytest.approx(1, rel=0.1)


def test_pay_and_sway_follow_the_batch_and_a_false_claim_buys_neither(play, spec, dataset):
    enough_rows = {"fresh_rows": 384, "own_rows": 192}  # to tell a double batch from a single in four tests
    learner = make_learner(spec.changed(inner={"max_batch": 32}, scoring=enough_rows), dataset)
    batches = [lambda job, batch=batch: train(replace(job, batch=batch)) for batch in (2, 8, 8, 16)]
    judgements, shares = play([*batches, lambda job: replace(train(job), rows=24 * 12)], rounds=4, learner=learner)
    last = next(each for each in reversed(judgements) if 0 in each.roster)  # its faint work is held now and then
    sway = {uid: scale * last.findings[uid].norm for uid, scale in last.roster.items()}
    assert 0 < 2 * shares[0] < shares[1] and 1.3 * max(shares[1], shares[4]) < shares[3]
    assert 4 * sway[0] == pytest.approx(sway[1], rel=0.2) and sway[1] < sway[3] and sway.get(4, 0) <= sway[3] + 1e-9
    assert sway[3] <= 1.5 / len(sway) * sum(sway.values()) * 1.001
