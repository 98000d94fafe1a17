"""A model that cannot fit is refused before it is allocated or downloaded."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from template.errors import WaggleError
from template.training import sizing
from template.training.model import build_model
from tests.kit import TINY_SPEC, waggle

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture
def memory(monkeypatch, tmp_path):
    """Sets the container's limit."""
    monkeypatch.setattr(sizing, "CGROUP_LIMIT", tmp_path / "limit")
    return lambda limit: (tmp_path / "limit").write_text(f"{limit}\n")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA_70B, r"70\.6 billion weights, and needs 262\.8 GiB .* 1\.0 GiB of memory"),
        ({"hidden_size": 2**20, "intermediate_size": 2**70}, "billion weights"),
    ],
)
def test_too_many_weights_are_refused_before_any_is_made(spec, dataset, memory, config, words):
    memory(1 << 30)
    devices = set()
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with hook(lambda _, __, made: devices.add(made.device.type)), pytest.raises(WaggleError, match=words):
        build_model(spec.changed(model={"config": config}), dataset.index)
    assert devices == {"meta"}


def test_the_limit_is_the_models_own_size_and_several_machines_share_it(spec, dataset, memory, monkeypatch):
    memory("max")
    model = build_model(spec, dataset.index)
    memory(size := sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())))
    sizing.check_size(model.config)
    memory(size - 1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(WaggleError, match="just to be built"):
        sizing.check_size(model.config)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    sizing.check_size(model.config)


def test_a_million_layers_in_a_pretrained_models_config_are_not_all_made(monkeypatch):
    monkeypatch.setattr(sizing, "MOST_TENSORS", 100)
    with pytest.raises(WaggleError, match="over 100 tensors"):
        sizing.check_size(transformers.AutoConfig.for_model("llama", num_hidden_layers=10**6))


@pytest.mark.long
def test_a_model_on_the_hub_is_refused_before_its_weights_are_fetched(hub, data_folder, tmp_path):
    config = LLAMA_70B | {"model_type": "llama", "intermediate_size": 2**26}
    hub.repositories["org/large"] = {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"}
    recipe = TINY_SPEC[TINY_SPEC.index("[inner]") :]
    Path("large.toml").write_text(f'name = "large"\nrounds = 1\n[model]\nhub = "org/large"\n{recipe}')
    done = waggle("train", "--run", "large.toml", "--data", data_folder, "--dir", "run", env=hub.environment)
    assert done.returncode == 78 and "billion weights" in done.stderr.splitlines()[-1]
    assert [path.name for path in tmp_path.glob("hub-home/**/snapshots/*/*")] == ["config.json"]
