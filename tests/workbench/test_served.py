"""An export does in plain transformers what training taught, and keeps what its base had."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from template.data.dataset import Dataset
from template.data.prepare.chat_templates import reply_ends
from template.data.prepare.pipeline import Recipe, prepare
from template.devnet.processes import reserved_port
from template.errors import Setback, WaggleError
from template.settings import Compute
from template.spec import load_spec
from template.training.generation import generate
from template.workbench.export import export
from template.workbench.saved import Saved
from template.workbench.train import train_locally
from tests.data.kit import jsonl
from tests.disk import no_room_beyond
from tests.kit import make_learner, succeeded, waggle
from tests.pretrained import RECORDS, lora_spec

END = "<|turn|>"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}"
    "{% for c in m.tool_calls %}<|call|>{{ c.function.name }}{% endfor %}"
    "{{ '<|wait|>' if m.tool_calls else '<|turn|>' }}\n{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|embedding)")


def chat_tokenizer(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([END, "<|call|>", "<|wait|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def asking(record):
    return [{"role": "user", "content": record["question"]}]


def chat_spec(base, tokenizer):
    tokenizer.save_pretrained("tokenizer")
    chats = [{"messages": [*asking(record), {"role": "assistant", "content": "yes"}]} for record in RECORDS[:500]]
    Path("in.jsonl").write_text(jsonl(chats))
    prepare(["in.jsonl"], "data", Recipe("tokenizer", max_length=64))
    Path("run.toml").write_text(lora_spec(f'path = "{Path(base).absolute()}"'))
    return load_spec("run.toml").changed(inner={"lr": 0.03})


def trained(spec, rounds=3):
    compute = Compute.parse(["--neuron.threads", "1"])
    train_locally(Path("run"), spec, Path("data"), rounds, compute, lambda: False)
    return Saved.open(Path("run"), compute)


def copy_of(pretrained, dtype=torch.float32, tied=True, **generation):
    shutil.copytree(pretrained, "base")
    model = AutoModelForCausalLM.from_pretrained("base", dtype=dtype)
    if not tied:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))
    model.save_pretrained("base")
    Path("base/generation_config.json").write_text(json.dumps({"eos_token_id": 1} | generation))
    return "base"


@pytest.mark.parametrize(
    ("lora", "base"),
    [(True, {}), (True, {"tied": False, "dtype": torch.bfloat16}), (False, {})],
    ids=["lora", "untied and in 16 bits", "whole"],
)
def test_a_base_model_that_is_tuned_on_chats_with_new_tokens_ends_its_answers(pretrained, lora, base):
    spec = chat_spec(copy_of(pretrained, **base), chat_tokenizer(pretrained))
    saved = trained(spec if lora else spec.changed(model={"lora": None}, inner={"lr": 0.005}))
    tokenizer = saved.tokenizer()
    prompt = tokenizer.apply_chat_template(asking(RECORDS[-1]), add_generation_prompt=True, return_tensors="pt")
    expected = saved.learner.model.eval()(prompt.input_ids).logits
    if lora:
        export(saved, Path("adapter"), adapter=True)
    export(saved, Path("model"), adapter=False)
    model = AutoModelForCausalLM.from_pretrained("model")
    torch.testing.assert_close(model(prompt.input_ids).logits, expected, atol=1e-4, rtol=0)
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith(f"[assistant] yes{END}")
    for name in ("config.json", "generation_config.json"):
        ends = json.loads(Path("model", name).read_text())["eos_token_id"]
        assert set(tokenizer.convert_tokens_to_ids(["</s>", END, "<|wait|>"])) <= set(ends)
    if lora and not base:
        torch.testing.assert_close(
            AutoPeftModelForCausalLM.from_pretrained("adapter")(prompt.input_ids).logits, expected
        )


def with_blank_marks(pretrained):
    """A base whose tokenizer has a chat's marks, which pretraining never saw."""
    tokenizer = chat_tokenizer(pretrained)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight.data[-3:] = 0.1
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return tokenizer


def test_an_adapter_trains_the_marks_that_its_base_cannot_tell_apart(pretrained):
    tokenizer = with_blank_marks(pretrained)
    saved = trained(chat_spec("base", tokenizer).changed(rounds=6, inner={"lr": 0.01}), 6)
    assert saved.about.spec.model.lora.tokens == (tokenizer.convert_tokens_to_ids(END),)
    export(saved, Path("model"), adapter=False)
    prompt = tokenizer.apply_chat_template(asking(RECORDS[-1]), add_generation_prompt=True, return_tensors="pt")
    logits = (
        AutoModelForCausalLM.from_pretrained("model")
        .generate(**prompt, max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
        .logits
    )
    assert len(logits) == 2 and logits[-1].softmax(1)[0, -3] > 0.5


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids="+".join)
def test_an_adapter_on_the_embedding_or_the_head_takes_such_marks_too(pretrained, targets):
    spec = chat_spec("base", with_blank_marks(pretrained))
    saved = trained(spec.changed(model={"lora": spec.model.lora.model_dump() | {"targets": ["q_proj", *targets]}}), 1)
    tokens = torch.from_numpy(saved.dataset.held_out(saved.dataset.index.validation, 1)[0].tokens).long()[None]
    expected = saved.learner.model.eval()(tokens).logits
    export(saved, Path("model"), adapter=False)
    found = AutoModelForCausalLM.from_pretrained("model")(tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_run_that_began_without_such_rows_goes_on_without_them(pretrained):
    spec = chat_spec("base", with_blank_marks(pretrained))
    trained(spec.changed(model={"lora": spec.model.lora.model_dump() | {"tokens": ()}}), 1)
    about = trained(spec, 1).about
    assert about.round == 2 and "tokens" not in about.spec.model.lora.model_dump()


def test_new_tokens_start_alike_on_every_node(pretrained):
    spec = chat_spec(pretrained, chat_tokenizer(pretrained))
    size = Dataset.open("data").index.vocab_size
    one, other = (make_learner(spec.changed(seed=seed), Dataset.open("data")) for seed in (1, 2))
    rows = [learner.model.get_input_embeddings()(torch.arange(size)) for learner in (one, other)]
    assert rows[0].equal(rows[1]) and rows[0][-1].allclose(rows[0][:-3].mean(0), atol=1e-6)


@pytest.mark.long
def test_new_tokens_train_under_fsdp_as_on_one_rank(pretrained):
    spec = chat_spec(pretrained, chat_tokenizer(pretrained))
    alone = trained(spec, 1).about.loss
    with reserved_port() as port:
        ranks = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port} -m --"
        words = "train --dir=ranks --run=run.toml --set=inner.lr=0.03 --data=data --rounds=1 --neuron.parallel=fsdp"
        command = [sys.executable, *ranks.split(), "template.cli", *words.split()]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        succeeded(subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300))
    assert Saved.open(Path("ranks"), Compute.parse([])).about.loss == pytest.approx(alone, abs=1e-2)


def test_a_larger_vocabulary_that_is_not_the_models_own_is_refused(pretrained):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    other = tokenizer.train_new_from_iterator([record["question"][::-1] for record in RECORDS], 720)
    other.add_tokens([f"<{n}>" for n in range(200)])
    with pytest.raises(WaggleError, match="Prepare it with --tokenizer"):
        trained(chat_spec(pretrained, other))


def test_a_reply_ends_at_the_templates_first_token_after_it(pretrained):
    tokenizer = chat_tokenizer(pretrained)
    tokenizer.chat_template += "{{ eos_token if messages[-1].content and not add_generation_prompt }}"
    assert tokenizer.convert_ids_to_tokens(reply_ends(tokenizer)) == [END, "<|wait|>"]


def test_it_keeps_the_bases_templates_and_generation_settings(pretrained):
    settings = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.3}  # which transformers would not save
    tokenizer = AutoTokenizer.from_pretrained(pretrained, padding_side="left", model_max_length=99)
    templates = tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": TEMPLATE}
    export(trained(chat_spec(copy_of(pretrained, **settings), tokenizer), 1), Path("model"), adapter=False)
    found = AutoTokenizer.from_pretrained("model")
    assert (found.chat_template, found.padding_side, found.model_max_length) == (templates, "left", 99)
    assert settings.items() <= AutoModelForCausalLM.from_pretrained("model").generation_config.to_dict().items()


def test_answers_are_greedy_whatever_the_base_says(pretrained, answers_folder):
    def answers(base):
        Path("run.toml").write_text(lora_spec(f'path = "{Path(base).absolute()}"'))
        learner = make_learner(load_spec("run.toml"), dataset)
        return list(generate(learner, AutoTokenizer.from_pretrained(base), rows, 12))

    dataset = Dataset.open(answers_folder)
    rows = dataset.held_out(dataset.index.validation, 3)
    settings = {"repetition_penalty": 5.0, "num_beams": 3, "do_sample": True, "suppress_tokens": list(range(2, 600))}
    assert answers(copy_of(pretrained, **settings)) == answers(pretrained)


def test_answers_overwrite_nothing_in_the_current_folder(pretrained, answers_folder):
    Path("samples.jsonl").write_text("mine")
    words = ["--data", answers_folder, "--generate", "--samples", 1, "--max-new-tokens", 2, "--json"]
    assert json.loads(succeeded(waggle("eval", pretrained, *words)))["samples_file"] == "samples-2.jsonl"
    assert Path("samples.jsonl").read_text() == "mine"


@pytest.mark.parametrize("room", [100, 30_000], ids=["config", "weights"])
def test_a_full_disk_is_named_and_leaves_no_export(pretrained, room):
    saved = trained(chat_spec(pretrained, AutoTokenizer.from_pretrained(pretrained)), 1)
    tokenizer = saved.tokenizer()
    object.__setattr__(saved, "tokenizer", lambda: tokenizer)
    with no_room_beyond(room), pytest.raises(Setback, match=r"Could not write model: .* Free some space"):
        export(saved, Path("model"), adapter=False)
    assert not list(Path().glob("*model*"))
