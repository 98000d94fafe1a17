"""What someone with no wallet can do beside a running devnet."""

import json
import re
import signal
import stat
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families

from template.data.dataset import sample_rows
from template.report.journal import read_events, read_receipts
from template.storage.checkpoints import About
from tests.hub import TOKEN
from tests.kit import ROOT, succeeded, waggle, wait_until
from tests.pretrained import plain_loss
from tests.public.browser import assert_usable, browser_page, uids


@contextmanager
def running(*words, cwd=None):
    """Yields the program's lines."""
    command = [sys.executable, "-u", "-m", "template.cli", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            yield process.stdout
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)


@pytest.fixture(scope="module")
def subnet(tmp_path_factory, spec_file, data_folder):
    folder = tmp_path_factory.mktemp("watched")
    spec = folder.with_suffix(".toml")
    more = "[scoring]\nburn = 0.25\n[data]\npublic = true"
    spec.write_text(spec_file.read_text().replace("rounds = 8", "rounds = 900\nsave_every = 4") + more)
    cast = ["--miners", 1, "--cheat", "noise", "--batch", 8, "--no-commit-reveal"]
    with running("devnet", "--dir", folder, "--run", spec, "--data", data_folder, *cast) as lines:
        endpoint = next(found[0] for line in lines if (found := re.search(r"devnet://\S+", line)))
        validator = folder / "validator-1"
        wait_until(lambda: any(event["weights"].get("2") for event in read_events(validator, "weights")))
        yield SimpleNamespace(endpoint=endpoint, folder=folder, validator=validator)


@pytest.fixture(autouse=True)
def a_newcomers_home(subnet, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".env").write_text(f"NETUID=1\nCHAIN_ENDPOINT={subnet.endpoint}\n")


def event_of(subnet, number):
    return wait_until(lambda: next((e for e in read_events(subnet.validator, "round") if e["round"] == number), None))


def test_status_is_what_the_validator_logged(subnet):
    status = json.loads(succeeded(waggle("status", "--json")))
    assert status["state_hash"] == event_of(subnet, status["round"])["state_hash"]
    assert status["loss"] == event_of(subnet, status["round"])["loss"] and status["price"] == 0.01
    assert status["spec"]["name"] == "tiny" and status["agree"] and status["tokens_per_second"] > 0
    merged = [len(event["roster"]) for event in read_events(subnet.validator, "round")]
    assert status["tokens"] in [12 * 8 * 64 * sum(merged[:count]) for count in range(1, len(merged) + 1)]
    receipts = [r for r in read_receipts(subnet.validator) if r.round == status["receipts_round"]]
    assert [(m["uid"], m["verdict"], m["weight"]) for m in status["miners"]] == [
        (r.uid, r.verdict, r.weight) for r in receipts
    ]
    assert "The run burns 25% of the pay." in succeeded(waggle("status"))
    assert read_events(subnet.validator, "weights")[-1]["weights"] == pytest.approx({"0": 0.25, "2": 0.75}, abs=1e-3)


def test_scores_and_explain_need_no_flags(subnet):
    assert {receipt["uid"] for receipt in json.loads(succeeded(waggle("scores", "--json")))} == {2, 3}
    assert "UID 3 " in succeeded(waggle("explain", subnet.folder / "cheat-1-noise"))
    assert "25% of all pay is burned" in " ".join(succeeded(waggle("explain", subnet.folder / "miner-1")).split())
    assert "Pass --uid" in waggle("explain", subnet.folder).stderr


def test_the_model_is_taken_and_scored_against_round_0(subnet, dataset, data_folder):
    succeeded(waggle("export", "--netuid", 1, "--out", "model"))
    about = About.decode(Path("model/waggle.json").read_bytes())
    event = event_of(subnet, about.round)
    assert about.state_hash == event["state_hash"] and not list(Path().glob(".model*"))
    assert len({stat.S_IMODE(path.stat().st_mode) for path in Path("model").iterdir() if path.is_file()}) == 1
    assert not any(any(Path("model").rglob(shard.digest)) for shard in dataset.index.held_out)
    sampled = waggle("eval", "model", "--json")
    assert "on training rows" in sampled.stderr
    sample = sample_rows(dataset, about.spec)
    assert json.loads(succeeded(sampled))["loss"] == pytest.approx(plain_loss("model", sample), abs=0.02)
    owners = ["eval", "model", "--data", data_folder, "--json"]
    after, before = (json.loads(succeeded(waggle(*owners, *flags))) for flags in ([], ["--round", 0]))
    assert (after["round"], before["round"]) == (about.round, 0)
    held_out = dataset.held_out(dataset.index.validation)
    assert after["loss"] == pytest.approx(plain_loss("model", held_out), abs=0.02)  # which ignores documents
    assert event["loss"] == pytest.approx(plain_loss("model", held_out[:128]), abs=0.02)
    assert before["loss"] == pytest.approx(read_events(subnet.validator, "join")[0]["loss"], abs=0.02)


@pytest.mark.long
def test_a_watcher_pushes_states_and_the_live_dashboard_shows_their_scores(subnet, hub):
    flags = ["--every", 1, "--count", 2, "--refresh", 1, "--push", "org/model", "--dtype", "BF16"]
    said = succeeded(waggle("watch", *flags, env=hub.environment | {"HF_TOKEN": TOKEN}))
    scored = re.findall(r"Round (\d+): loss ([\d.]+ on training rows), pushed", said)
    pushed = hub.repositories["org/model"]
    assert {each.dtype for each in safetensors.torch.load(pushed["model.safetensors"]).values()} == {torch.bfloat16}
    assert len(scored) == 2 and About.decode(pushed["waggle.json"]).round == int(scored[1][0]) > int(scored[0][0])

    with running("dashboard", "--port", 0, "--refresh", 1) as lines, browser_page() as page:
        address = next(lines).split()[-1]
        assert address.startswith("http://127.0.0.1:")
        page.goto(address)
        assert page.locator("#scores td").all_inner_texts() == [*scored[1], *scored[0]]
        page.get_by_role("button", name="UID").click()
        shown = page.get_by_role("heading", name="Miners, in round").inner_text()
        page.get_by_role("heading", name=shown, exact=True).wait_for(state="detached")
        assert uids(page) == [3, 2] and page.locator(".chart").count() == 3
        assert_usable(page)
        page.get_by_role("link", name="2", exact=True).click()
        page.get_by_text("What would raise it").wait_for()
        assert page.locator("#receipts tr").count() > 3
        assert not page.faults and all(url.startswith(address) for url in page.asked)


def test_the_grafana_dashboard_and_the_alerts_name_only_metrics_that_exist(subnet):
    samples = []
    for name in ("validator-1", "miner-1"):
        address = re.search(r"http://127.0.0.1:\d+/metrics", (subnet.folder / name / "neuron.log").read_text())[0]
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
        samples += [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    panels = json.loads((ROOT / "scripts/monitoring/grafana.json").read_text())["panels"]
    (group,) = yaml.safe_load((ROOT / "scripts/monitoring/alerts.yml").read_text())["groups"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]] + [r["expr"] for r in group["rules"]]
    named = {name for query in queries for name in re.findall(r"waggle_\w+", query)}
    assert len(named) > 15 and not named - {sample.name for sample in samples}
    weights = {sample.labels["uid"]: sample.value for sample in samples if sample.name == "waggle_miner_weight"}
    assert weights == {"2": 1, "3": 0}
