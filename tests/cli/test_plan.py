"""`waggle plan`, and the warnings that `waggle run start` takes from it."""

import json
from pathlib import Path

import pytest
from torch.utils.flop_counter import FlopCounterMode

from template.operator import timing
from template.operator.planning import Assumptions, forecast
from template.settings import Compute
from template.spec import load_spec
from template.training.outline import Outline
from tests.kit import make_learner, succeeded, waggle


def test_an_outline_has_the_weights_and_the_arithmetic_of_the_real_model(spec, dataset):
    learner = make_learner(spec, dataset)
    outline = Outline.of(spec, dataset.index.vocab_size)
    with FlopCounterMode(display=False) as counted:
        learner.step(dataset.rows(dataset.draw(8)), 0)
    assert outline.weights == outline.trained == learner.size
    assert outline.step_flops(8, 64) == pytest.approx(counted.get_total_flops(), rel=0.15)


def test_a_model_of_70_billion_weights_is_planned_and_never_built(monkeypatch):
    built = []
    learner = timing.Learner
    monkeypatch.setattr(timing, "Learner", lambda *given: built.append(learner(*given)) or built[-1])
    monkeypatch.setitem(timing.STAND_IN, "cpu", (64, 1, 2, 32))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_key_value_heads": 8}
    spec = load_spec("pretrain-1b")
    spec = spec.changed(model={"config": spec.model.config | sizes | {"num_attention_heads": 64}})
    plan = forecast(spec, timing.made_up_data(49152, 2048), Assumptions(64, tflops=400), Compute.parse([]), Path())
    assert plan.weights == pytest.approx(68.9e9, rel=0.01) and max(each.size for each in built) < 1e6
    assert plan.update_bytes == pytest.approx(plan.weights * 2.25 / 8, rel=1e-3)
    assert plan.phases["reveal"].seconds == pytest.approx(1.1 * plan.update_bytes * 8 / 110e6)
    assert (
        1 < plan.phases["train"].seconds / (6 * plan.weights * 2048 * 64 * 30 / 400e12) < 1.3
    )  # with attention and Muon
    assert plan.days == 1000 * 110 * 12 / 86_400 and any("of memory" in warning for warning in plan.warnings)


def test_what_gives_way_first_follows_the_assumptions(spec_file, data_folder):
    def plan(*flags):
        return json.loads(succeeded(waggle("plan", spec_file, "--data", data_folder, "--json", *flags)))

    assert not plan("--miners", 2, "--block-time", 600)["warnings"]
    assert plan("--miners", 1, "--up", 0.01, "--validators", 19)["gives_way_first"] == "a miner's uplink"
    thin = plan("--miners", 200, "--down", 0.1)
    assert thin["gives_way_first"] == "a validator's link" and thin["merged"] == thin["capacity"] < 200


def test_an_owner_is_warned_at_the_start(spec_file, data_folder, wallets, wallet_folder):
    account = ["--netuid", 1, "--wallet.path", wallet_folder, "--wallet.name", "w0"]
    done = waggle("run", "start", spec_file, "--data", data_folder, *account, "--tflops", 1e-6)
    assert done.returncode == 0 and "Warning: A miner's training takes" in done.stderr
