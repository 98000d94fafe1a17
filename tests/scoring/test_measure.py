"""What is measured before the seal, and what after."""

from dataclasses import replace

import pytest
import torch

from template.averaging.parts import Layout
from template.averaging.state import State
from template.metagraph import Neuron
from template.protocol import Verdict
from template.scoring.judge import HeldOut, decide, settle
from template.scoring.measure import Measurer, Refusal, Submission, work_can_wait
from template.scoring.signals import Estimate, Interrupted, Signals
from template.scoring.standings import Standing
from template.scoring.yardstick import Evidence
from template.training.job import Job, train
from tests.kit import make_learner
from tests.rounds import Delivered

PROVEN = Standing(rounds=(Evidence(gain=1, work=1, error=0.1),))


@pytest.fixture(scope="module")
def case(quick_spec, dataset):
    learner = make_learner(quick_spec, dataset)
    train(Job(learner, dataset, learner.weights(), 0, 0, "warm", "", 8))
    state = State.at_rest(layout := Layout(quick_spec.codec, learner.size), learner.weights())
    jobs = [Job(learner, dataset, state.weights, 1, 1, "hash", name, 8) for name in ("reference", "a", "b")]
    reference, *parts = (layout.encode_update(train(job).delta) for job in jobs)
    entries = {uid: Submission(jobs[uid + 1].stream[:48], parts[uid].__getitem__) for uid in (0, 1)}
    return Delivered(1, state, [Neuron(uid, "h") for uid in entries], entries, reference, "seed")


@pytest.fixture
def learner(quick_spec, dataset, monkeypatch):
    """It counts its `passes`."""

    def counted(*arguments):
        learner.passes += 1
        return losses(*arguments)

    learner = make_learner(quick_spec, dataset)
    learner.passes, losses = 0, learner.losses
    monkeypatch.setattr(learner, "losses", counted)
    return learner


def test_a_clear_gain_takes_one_pass_before_the_seal_and_its_work_comes_out_the_same_after(learner, dataset, case):
    at_once = case.measure(learner, dataset).findings
    (measurer := Measurer(learner, dataset, case.inputs)).open()
    learner.passes = 0
    for uid, submission in case.submissions.items():
        measurer.test(uid, submission, standing=PROVEN)
    assert (learner.passes, measurer.pending) == (2, [0, 1])
    before = measurer.deciding(case.entries).findings
    for uid in (0, 1):
        measurer.measure_work(uid)
    assert learner.passes == 8 and measurer.measured(case.entries).findings == at_once
    assert measurer.deciding(case.entries).findings == before


@pytest.mark.parametrize(
    ("gain", "reference", "standing", "waits"),
    [
        (0.1, 0.1, Standing(), True),
        (0.03, 0.1, PROVEN, True),
        (0.03, 0.1, Standing(), False),  # it does not convince
        (0.02, 0.02, Standing(), False),  # the yardstick is faint
        (0.005, 0.005, PROVEN, False),  # as late in a run
    ],
)
def test_work_waits_only_if_gain_alone_protects_the_model(gain, reference, standing, waits):
    signals = Signals(Estimate(gain, 0.005), None, work_pending=True)
    assert work_can_wait(signals, Estimate(reference, 0.005), standing) is waits


def test_a_test_that_is_stopped_leaves_nothing_and_can_be_made_again(learner, dataset, case):
    measurer, asked = Measurer(learner, dataset, case.inputs), iter([False, False, True])
    with pytest.raises(Interrupted):
        measurer.test(0, case.entries[0], stop=asked.__next__)
    assert not measurer.pending
    measurer.test(0, case.entries[0])
    assert measurer.measured({0: case.entries[0]}).findings[0] == case.measure(learner, dataset).findings[0]


def test_an_update_that_is_tested_after_the_seal_counts_for_pay_and_is_not_merged(learner, dataset, case):
    measurer = Measurer(learner, dataset, case.inputs)
    measurer.test(0, case.entries[0])
    before = measurer.deciding(case.entries | {1: Refusal(Verdict.SKIPPED, "")})
    decided = decide(case.inputs, before, learner.spec, HeldOut(learner, dataset))
    measurer.test(1, case.entries[1])
    final = settle(case.inputs, measurer.measured(case.entries), learner.spec, decided)
    assert [finding.verdict for finding in final.findings.values()] == [Verdict.MERGED, Verdict.HELD]
    assert list(decided.roster) == [0] and "after the seal" in final.findings[1].reason
    assert final.standings == case.score(learner, dataset)[1].standings


def test_with_no_time_left_a_step_that_failed_is_not_tried_again(learner, dataset, case):
    case = replace(case, state=replace(case.state, momentum=torch.randn_like(case.state.weights)))
    measured, passes = case.measure(learner, dataset), []
    (held_out := HeldOut(learner, dataset)).losses(case.state)
    for may_retry in (False, True):
        learner.passes = 0
        assert not decide(case.inputs, measured, learner.spec, held_out, lambda retry=may_retry: retry).roster
        passes.append(learner.passes)
    assert passes == [1, 2]  # the first of the three attempts is remembered
