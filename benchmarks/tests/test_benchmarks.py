"""That the benchmarks still run, at sizes too small to mean anything. Their own checks do the asserting of answers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import AsyncMock, Mock

import pytest
from typer.testing import CliRunner

from benchmarks import bars, baselines, capacity, chaos, cheats, convergence, fair_pay, gpu, logs
from benchmarks.__main__ import app
from benchmarks.allreduce import _spec
from benchmarks.exchange import Exchange
from benchmarks.stock import measure_stock
from benchmarks.tactics import Tactic
from benchmarks.workers import Worker
from template.training.job import Job, guess_after, train, train_on_a_guess
from tests.kit import ROOT, make_learner, succeeded
from tests.warm import Program

OTHERS = ["bittensor", "hivemind", "aiobotocore", "aiohttp", "websockets", "loky", "filetype", "s3fs"]
NO_SWARM = f"import runpy, sys; sys.modules.update(dict.fromkeys({OTHERS}))"
WITHOUT_THE_SWARM = f"""
{NO_SWARM}
if __name__ == "__main__":  # the benchmark's own child reads this file too
    sys.argv[1:] = ["gpu", "--device", "cpu", "--toy", "--json"]
    runpy.run_module("benchmarks", run_name="__main__")
"""


def test_the_gpu_benchmark_needs_neither_the_chain_nor_the_swarm(tmp_path):
    (tmp_path / "gpu.py").write_text(WITHOUT_THE_SWARM)
    done = Program(tmp_path / "gpu.py", cwd=ROOT).finish()
    figures = json.loads(succeeded(done).splitlines()[-1])
    assert figures["same_bytes"] and figures["inner"]["same_losses"]
    assert 1 <= figures["bus_ratio"] <= 1.5 and figures["bus_ratio_once"] <= 1.5
    assert figures["host_waits"] == figures["graph_breaks"] == 0
    assert figures["signal_drift"] <= 0.2 and 0.1 < figures["stored_ratio"] <= 0.25
    assert figures["rounds"]["one_hash"] and figures["rounds"]["loss_falls"] and figures["lora"]["one_hash"]
    assert [json.loads(line).get("stage") for line in done.stdout.splitlines()] == [*gpu.STAGES, None]


def test_a_stage_that_fails_crashes_or_hangs_does_not_stop_the_rest():
    stages = {"raises": partial(int, "x"), "crashes": os.abort, "hangs": signal.pause, "works": partial(dict, mfu=1)}
    found = dict(gpu.in_stages(stages, 2))
    assert "invalid literal" in found["raises"]["failed"] and "terminated" in found["crashes"]["failed"]
    assert found["hangs"] == {"failed": "over 2 s"} and found["works"] == {"mfu": 1}


def test_the_tests_for_a_gpu_need_only_the_training_libraries(tmp_path):
    (tmp_path / "collect.py").write_text(f"{NO_SWARM}; import pytest; sys.exit(pytest.main(['--co', 'tests/cuda']))")
    assert "test_on_the_device" in succeeded(Program(tmp_path / "collect.py", cwd=ROOT).finish())


@pytest.mark.long
async def test_a_shaped_exchange_is_never_faster_than_its_links():
    async with Exchange.open([[1, 2]], 1 << 20) as exchange:
        await exchange.shape(2e6, 0.01)
        outcome = await exchange.round(_spec())
    assert outcome.seconds > outcome.link_seconds[0] > 2 * (1 << 20) * 2.25 / 8 / 2e6 and not outcome.repairs


@pytest.mark.long
def test_no_harmful_update_is_merged_in_a_short_contest(quick_spec, dataset):
    outcome = cheats.contest(quick_spec, dataset, warm=4, rounds=3)
    weights = {player.name: max(max(each) for each in player.weights) for player in outcome.players}
    assert outcome.harmful_merged == 0 and not any(weights[name] for name in (*cheats.HARMFUL, "impostor", "withhold"))


@pytest.mark.long
@pytest.mark.xdist_group("deadlines")
async def test_a_validator_process_on_a_thin_link_seals_every_round_and_blames_only_stallers(tmp_path):
    figures = await capacity.measure(tmp_path, ["link"], {0.5: 1, 2: 1, 8: 1})
    assert (figures["sealed_share"], figures["blamed"], figures["stallers_paid"]) == (1, 0, 0)
    assert figures["cases"]["link x8"]["said"]["limit"] == "link" and figures["efficiency"] <= 1


@pytest.mark.long
async def test_a_wrong_average_from_hivemind_is_run_again_and_never_timed(monkeypatch):
    async def spoiling(worker, method, *args):
        called.append(method)
        result = await call(worker, method, *args)
        return 2 * result if method == "sample" else result

    called, call = [], Worker.call
    monkeypatch.setattr(Worker, "call", spoiling)
    with pytest.raises(AssertionError, match="wrong again and again"):
        await measure_stock(miners=2, size=1 << 20, repeats=1)
    assert called.count("step") == 2 * 2


@pytest.mark.long
async def test_every_command_gives_the_right_rounds_of_a_made_up_history(tmp_path):
    figures = await logs.measure(tmp_path, miners=4, rounds=20)
    assert not bars.LOGS.failures(figures, check=False) and figures["rounds_kept"] == 20


def test_a_baseline_is_run_again_only_if_what_it_depends_on_has_changed(tmp_path, spec, dataset, monkeypatch):
    spec = spec.changed(rounds=1, inner={"steps": 1})
    monkeypatch.setattr(baselines, "synchronous", run := Mock(wraps=baselines.synchronous))

    def runs_after(spec, miners=1, code="a"):
        monkeypatch.setattr(baselines, "_code", lambda: [code])
        baselines.Baseline(dataset, miners, tmp_path / "kept.json").loss(spec)
        return run.call_count

    assert [runs_after(spec), runs_after(spec), runs_after(spec.changed(outer={"lr": 2}))] == [1, 1, 1]
    assert [runs_after(spec.changed(seed=9)), runs_after(spec, miners=2), runs_after(spec, code="b")] == [2, 3, 4]


def test_the_judged_swarm_learns_and_counts_the_bytes_of_its_codecs(spec, dataset):
    figures = convergence.swarm(spec.changed(rounds=2), dataset, [4, 8], convergence.LONG_SYNC)
    bits = 2.25 + (2.25 + 4.25) / 2
    assert figures["swarm"] < 4.5 and figures["merged_share"] > 0.5
    assert figures["traffic_ratio"] == pytest.approx(bits / 32 / spec.inner.steps, rel=0.01)


def test_the_tactic_that_changes_nothing_is_the_stock_miner(spec, dataset):
    learner = make_learner(spec.changed(inner={"steps": 16, "ramp_steps": 4}), dataset)
    jobs = [Job(learner, dataset, learner.weights(), number, number, "", "", 8) for number in (1, 2)]
    tactic = Tactic().strategy(train)
    first, second = map(tactic, jobs)
    ahead = train_on_a_guess(train, replace(jobs[1], weights=guess_after(jobs[0].weights, first)), 9)
    assert (train(replace(jobs[1], head_start=ahead)).delta - second.delta).norm() < 0.01 * second.delta.norm()


def test_a_tactic_costs_the_products_that_it_runs(spec, dataset):
    with ThreadPoolExecutor(1) as pool:
        referee = fair_pay.Referee(pool, spec.changed(inner={"steps": 2}), dataset, warm=0)
        double, frozen, twice = map(referee.cost, (Tactic(batch=2), Tactic(frozen="lower"), Tactic(passes=2)))
    assert double.model == pytest.approx(2, rel=0.05) and 1 < double.whole < double.model
    assert 0.5 < frozen.model < 0.9 and twice.model == pytest.approx(1, rel=0.05)


TRUE = {"same_losses": True, "one_hash": True, "loss_falls": True}
RIGHT = {
    "chaos": ((chaos, "survive"), dict.fromkeys(["splits", "hangs", "crashes", "diverged", "stuck"], 0)),
    "cheats": ((cheats, "compare"), {"harmful_merged": 0, "pay": dict.fromkeys(bars.NEVER_PAID, 0.0)}),
    "gpu": (
        (gpu, "measure"),
        {"same_bytes": True, "stages_failed": 0, "inner": TRUE, "lora": TRUE, "rounds": TRUE},
    ),
    "convergence": ((convergence, "compare"), {"solo": 1.6, "swarm": 1.4, "ddp": 1.3}),
}


@pytest.fixture
def ending(monkeypatch):
    """How a benchmark's command ends when its measurement gives right answers, but for `changes`."""

    def ending(name, changes, *flags):
        target, figures = RIGHT[name]
        monkeypatch.setattr(*target, (AsyncMock if name == "chaos" else Mock)(return_value=figures | changes))
        return CliRunner().invoke(app, [name, "--json", *flags])

    return ending


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("chaos", {"splits": 1}),
        ("chaos", {"diverged": 2}),
        ("chaos", {"stuck": 1}),
        ("cheats", {"harmful_merged": 1}),
        ("cheats", {"pay": dict.fromkeys(bars.NEVER_PAID, 0.0) | {"copy": 0.01}}),
        ("gpu", {"same_bytes": False}),
        ("gpu", {"stages_failed": 1}),
        ("convergence", {"swarm": float("nan")}),
    ],
)
def test_a_wrong_answer_fails_the_command_and_its_figures_are_still_printed(ending, name, wrong):
    assert ending(name, {}).exit_code == 0
    done = ending(name, wrong)
    assert done.exit_code == 1 and f"Wrong answer: {next(iter(wrong))}" in done.stderr
    assert json.loads(done.stdout).keys() >= wrong.keys()


def test_a_missed_bar_fails_only_with_check(ending):
    def checked(gap, traffic, *flags):
        return ending("convergence", {"gap_closed": gap, "traffic_ratio": traffic}, "--check", *flags)

    assert ending("convergence", {"gap_closed": 0.6}).exit_code == 0
    assert checked(0.8, 0.009).exit_code == checked(0.65, 0.002, "--thin").exit_code == 0
    assert "gap_closed is 0.4, and must be at least 0.5" in checked(0.4, 0.009, "--clock").stderr
    assert "traffic_ratio is 0.009, and must be at most 0.002" in checked(0.9, 0.009, "--thin").stderr
    assert ending("convergence", {}, "--check").exit_code == 1
