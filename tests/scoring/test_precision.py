"""Measuring in 16 bits, against fp32."""

from dataclasses import replace

import pytest

from template.averaging.parts import Layout
from template.operator.audit import _agree
from template.scoring import signals
from template.scoring.signals import Estimate, Evaluator, ScoringRows, Signals, least_gain
from template.training.job import Job, train
from tests.kit import make_learner


@pytest.fixture(scope="module")
def measure(quick_spec, dataset):
    learner = make_learner(quick_spec, dataset)
    train(Job(learner, dataset, learner.weights(), 0, 0, "warm", "", 8))
    job = Job(learner, dataset, learner.weights(), 1, 1, "hash", "miner", 8)
    layout = Layout(quick_spec.codec, learner.size)
    honest, reference = (train(replace(job, hotkey=name)).delta for name in ("miner", "judge"))
    honest, reference = (layout.decode_update(layout.encode_update(delta)) for delta in (honest, reference))
    draw = ScoringRows(dataset, quick_spec.scoring, "seed")

    def measure(precisions, size=1.0, update=lambda honest, reference: honest):
        learner.score_precisions = precisions
        evaluator = Evaluator(learner, job.weights, reference * size, draw.fresh)
        measure.for_the_round = evaluator.precision
        delta = update(honest, reference) * size
        return evaluator.work(delta, evaluator.gain(delta), draw.own(job.stream[:48])).signals

    return measure


def drift(exact, found):
    return max(abs(a.value - b.value) / a.error for a, b in ((exact.gain, found.gain), (exact.work, found.work)))


def test_a_large_step_is_measured_in_16_bits_and_keeps_its_signals(measure):
    found = measure(("fp16", "bf16"), size=2)
    assert found.precision == "fp16" and 0 < drift(measure((), size=2), found) < 0.2


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_small_step_that_rounding_would_erase_is_measured_in_fp32(measure, monkeypatch, precision):
    exact = measure((), size=1e-3)
    assert measure((precision,), size=1e-3) == exact and measure.for_the_round == "fp32"
    monkeypatch.setattr(signals, "MOST_DRIFT", 1e30)
    assert drift(exact, measure((precision,), size=1e-3)) > 0.5


@pytest.mark.parametrize(
    "update",
    [
        lambda honest, reference: honest * 1e-3,
        lambda honest, reference: reference.lerp(honest, 1e-3),
        lambda honest, reference: honest * 1e6,
    ],
    ids=["faint gain", "faint work", "overflow"],
)
def test_an_update_that_16_bits_cannot_show_is_measured_again(measure, update):
    assert measure((), update=update) == measure(("fp16",), update=update) and measure.for_the_round == "fp16"


def test_an_audit_allows_each_precision_its_own_drift_and_no_more():
    reference, found = Estimate(1.0, 0.01), Signals(Estimate(0.9, 0.01), Estimate(50, 5))
    agrees = {
        (precision, work): _agree(Signals(found.gain, Estimate(work, 5), precision), found, reference)
        for precision in ("fp32", "fp16")
        for work in (50.2, 51, 52)
    }
    assert [key for key, passed in agrees.items() if passed] == [("fp32", 50.2), ("fp16", 50.2), ("fp16", 51)]


@pytest.mark.parametrize(
    ("above", "unmeasured", "measured"), [(-0.1, True, False), (1e-4, True, True), (0.1, False, True)]
)
def test_an_audit_lets_work_go_unmeasured_only_for_a_gain_at_or_under_the_edge(above, unmeasured, measured):
    reference = Estimate(1.0, 0.01)
    found = Signals(Estimate(least_gain(reference) + above, 0.01), Estimate(50, 5))
    assert _agree(replace(found, work=None), found, reference) == unmeasured
    assert _agree(found, found, reference) == measured
