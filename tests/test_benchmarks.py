"""That the benchmarks still run, at sizes too small to mean anything. Their own checks do the asserting of answers."""

import json
import subprocess
import sys

import pytest

from benchmarks import cheats
from benchmarks.allreduce import _spec
from benchmarks.exchange import Exchange
from benchmarks.stock import measure_stock
from benchmarks.workers import Worker
from tests.kit import ROOT, succeeded

WITHOUT_THE_SWARM = """
import runpy, sys
sys.modules.update(dict.fromkeys(["bittensor", "hivemind", "aiobotocore", "websockets"]))
sys.argv[1:] = ["gpu", "--device", "cpu", "--toy", "--json"]
runpy.run_module("benchmarks", run_name="__main__")
"""


def test_the_gpu_benchmark_needs_neither_the_chain_nor_the_swarm():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_SWARM], cwd=ROOT, capture_output=True, text=True)
    figures = json.loads(succeeded(done).splitlines()[-1])
    assert figures["same_bytes"] and figures["inner"]["same_losses"]
    assert 1 <= figures["bus_ratio"] <= 1.5 and figures["bus_ratio_once"] <= 1.5
    assert figures["host_waits"] == figures["graph_breaks"] == 0
    assert figures["signal_drift"] <= 0.2 and 0.1 < figures["stored_ratio"] <= 0.25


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
