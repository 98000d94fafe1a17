from types import SimpleNamespace

import pytest

from template.miner import trainer
from template.miner.pacing import OVERFILL, Pacer
from template.spec import Inner
from template.training.tuning import StepTime

INNER = Inner(lr=1e-3, steps=30, batch=64, max_batch=512)


@pytest.mark.parametrize(
    ("seconds_a_row", "batch"),
    [(0.01, 512), (0.06, 336), (0.25, 80), (0.5, 40), (5.0, 16)],  # 600 s ÷ 30 steps is 20 s a step
)
def test_the_batch_fills_the_time_within_the_specs_range(seconds_a_row, batch):
    assert Pacer(INNER, StepTime(0, seconds_a_row)).batch(600 / OVERFILL, unit=8) == batch


def test_the_batch_follows_a_machine_that_slows_down_and_a_round_that_is_joined_late():
    pacer = Pacer(INNER, StepTime(0, 0.01))
    pacer.observe(rows=10_000, batch=500, seconds=500)
    pacer.observe(rows=0, batch=500, seconds=1)
    assert [pacer.batch(seconds / OVERFILL, unit=1) for seconds in (600, 300)] == [400, 200]


def test_a_round_at_a_small_batch_tells_the_time_of_a_large_one():
    true = StepTime(overhead=5, row=0.05)
    pacer = Pacer(INNER, StepTime.through(1, true.of(1) / 2, 128, true.of(128) / 2))  # as if the machine were idle
    pacer.observe(rows=30 * 16, batch=16, seconds=30 * true.of(16))
    assert 600 <= 30 * true.of(pacer.batch(600, unit=1)) <= 630


@pytest.mark.parametrize("short", [0.0, 1.0, 9.0, 100.0])
def test_the_batch_settles_after_any_noise_in_the_first_timing(short):
    true = StepTime(overhead=2, row=0.06)
    pacer = Pacer(INNER, StepTime.through(1, short, 128, true.of(128)))
    for _ in range(4):
        batch = pacer.batch(600, unit=1)
        pacer.observe(30 * batch, batch, 30 * true.of(batch))
    assert 600 <= 30 * true.of(batch) <= 630


def test_a_miner_takes_ahead_only_what_does_not_fit():
    pacer = Pacer(INNER, StepTime(1, 0.125))
    assert [pacer.steps_past(seconds, batch=64) for seconds in (1000, 200, 0)] == [0, 10, 30]


@pytest.mark.parametrize(("row_seconds", "largest"), [(0.001, 256), (0.08, 16), (3.0, 4)])
def test_a_miner_times_itself_on_no_larger_a_step_than_it_needs(monkeypatch, row_seconds, largest):
    timed = []

    def time_step(learner, rows, tries):
        timed.append(len(rows))
        return 0.01 + row_seconds * len(rows)

    monkeypatch.setattr(trainer, "time_step", time_step)
    spec = SimpleNamespace(inner=SimpleNamespace(max_batch=400))
    learner = SimpleNamespace(spec=spec, micro_batch=64, ranks=1, free_memory=lambda: None)
    step = trainer.time_steps(learner, range)
    assert max(timed) == largest and (step.overhead, step.row) == pytest.approx((0.01, row_seconds))
