"""A miner author's function beside stock miners."""

import json
from pathlib import Path

import pytest

from template.devnet.guest import load_strategy
from template.errors import WaggleError
from tests.kit import succeeded, waggle

WASTEFUL = """
import waggle

def twice(job):
    waggle.stock_strategy(job)
    return waggle.stock_strategy(job)
"""


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine.py", "mine.py:train"), ("mine.py:twise", "Did you mean twice"), ("broken.py:f", "ZeroDivisionError")],
)
def test_a_strategy_that_cannot_be_loaded_is_refused(name, message):
    Path("mine.py").write_text(WASTEFUL)
    Path("broken.py").write_text("1 / 0")
    with pytest.raises(WaggleError, match=message):
        load_strategy(name)


@pytest.mark.long
def test_one_that_trains_everything_twice_earns_half_for_its_compute(spec_file, data_folder):
    Path("mine.py").write_text(WASTEFUL)
    Path("run.toml").write_text(spec_file.read_text().replace("max_batch = 16", "max_batch = 8"))
    flags = ["--run", "run.toml", "--data", data_folder, "--miners", 2, "--rounds", 12]
    said = succeeded(waggle("devnet", "--dir", "net", "--strategy", "mine.py:twice", *flags))
    worth = json.loads(Path("net/summary.json").read_text())["strategy"]
    assert worth["compute"] == pytest.approx(2, abs=0.3) and f"± {worth['error']:.2f}" in said
    assert abs(worth["pay_for_compute"] - 0.5) < 2 * worth["error"] < 0.7
