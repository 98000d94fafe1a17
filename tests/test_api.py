"""`import waggle`, as docs/api.md describes it."""

import inspect
import logging
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import waggle
from tests import kit
from tests.kit import ROOT, STORED, documented_example, succeeded

LIGHT = """
import sys, waggle
waggle.load_spec("demo")
data = waggle.open_data(waggle.prepare_data(sys.argv[1], "shards").folder)
assert len(data.rows(data.draw(2, "seed"))[0].tokens) == 128 and waggle.read_scores(sys.argv[2])
print(*{"torch", "transformers", "bittensor", "hivemind"} & set(sys.modules))
"""


def test_specs_data_and_scores_need_no_heavy_library():
    command = [sys.executable, "-c", LIGHT, inspect.getfile(inspect), STORED / "validator"]
    assert succeeded(subprocess.run(command, capture_output=True, text=True)).strip() == ""


def test_the_docs_example_trains_evaluates_and_exports(capsys):
    Path("my-texts").mkdir()
    for path in Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"):
        shutil.copy(path, "my-texts")
    handlers = list(logging.root.handlers)
    exec(documented_example("api.md"), {})
    assert 1 < float(capsys.readouterr().out) < 200  # of 257 tokens
    assert AutoModelForCausalLM.from_pretrained("model").config.model_type == "llama"
    assert logging.root.handlers == handlers


def test_training_stops_when_told_and_resumes(spec, data_folder):
    stopped = waggle.train(spec, "run", data=data_folder, stop=iter([False, False, False, *[True] * 9]).__next__)
    done = waggle.train(spec, "run", data=data_folder, rounds=1)
    assert (stopped.round, stopped.loss, done.round) == (0, None, 1)
    assert waggle.evaluate("run").loss == pytest.approx(done.loss, rel=0.05)


def test_scores_are_filtered():
    (receipt,) = waggle.read_scores(STORED / "validator", uid=2, round=3)
    assert (receipt.uid, receipt.round) == (2, 3) and len(waggle.read_scores(str(STORED / "validator"))) == 9


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: waggle.load_spec("dmeo"), "Did you mean demo"),
        (lambda: waggle.open_data("nowhere"), "not a folder of prepared data"),
        (lambda: waggle.prepare_data(__file__, "out", held_out=2), "held_out is 2"),
        (lambda: waggle.train("demo", "run", rounds=0), "rounds is 0"),
        (lambda: waggle.train("demo", "run", flags=["--neuron.devise=cpu"]), "Did you mean --neuron.device"),
        (lambda: waggle.evaluate("nowhere"), "checkpoint"),
        (lambda: waggle.read_scores("nowhere"), "has no scores.jsonl"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(call, words):
    with pytest.raises(waggle.WaggleError, match=words):
        call()
    assert not list(Path().iterdir())


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    assert all(hasattr(waggle, name) and re.search(rf"`{name}[`(]", page) for name in waggle.__all__)


def test_the_command_gives_the_version():
    assert succeeded(kit.waggle("--version")) == f"waggle {waggle.__version__}\n"
