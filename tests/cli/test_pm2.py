"""An operator's way from a new wallet to a paid miner, beside a running devnet and under real pm2."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from template.chain.client import Chain
from template.chain.keys import throwaway_wallet
from template.devnet.processes import reserved_port
from template.report.journal import read_events, read_receipts
from template.storage.checkpoints import Checkpoints, read_about
from tests.cli.releases import Releases
from tests.kit import ROOT, succeeded, tool, waggle, wait_until

ECOSYSTEM = ROOT / "scripts/ecosystem.config.js"


@pytest.fixture
def pm2():
    with tempfile.TemporaryDirectory() as home:  # a short path, since it holds sockets
        path = f"{sys.prefix}/bin:{Path(tool('pm2')).parent}:{os.environ['PATH']}"
        own = {"PM2_HOME": home, "PATH": path, "VIRTUAL_ENV": sys.prefix, "PM2_DISABLE_VERSION_CHECK": "1"}
        Path(home, "touch").touch()  # or pm2's first start looks for a later version of itself

        def pm2(*args):
            command = [tool("pm2"), *map(str, args)]
            return succeeded(subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=300))

        pm2.app = lambda name: next(app["pm2_env"] for app in json.loads(pm2("jlist")) if app["name"] == name)
        pm2.log = lambda name: Path(pm2.app(name)["pm_err_log_path"]).read_text()
        pm2("ping")
        yield pm2
        pm2("kill")


@pytest.mark.long
def test_bad_settings_stop_a_neuron_for_good(pm2):
    pm2("start", ECOSYSTEM, "--only", "waggle-validator", "--", "--netuid", 1, "--walet.name", "x")
    pm2("start", ROOT / "neurons/miner.py", "--", "--netuid", 1, "--walet.name", "x")
    for name in ("waggle-validator", "miner"):
        wait_until(lambda name=name: pm2.app(name)["status"] == "stopped", 90)
        assert pm2.log(name).splitlines() == ["Error: There is no flag --walet.name. Did you mean --wallet.name?"]


@pytest.mark.long
def test_a_neuron_that_cannot_reach_the_chain_is_started_again_ever_more_slowly(pm2, tmp_path):
    throwaway_wallet("default", tmp_path / "wallets")
    with reserved_port() as closed:
        flags = ["--netuid", 1, "--subtensor.chain_endpoint", f"ws://127.0.0.1:{closed}", "--wallet.path", "wallets"]
        pm2("start", ECOSYSTEM, "--only", "waggle-miner", "--", *flags, "--neuron.dir", "miner")
        wait_until(lambda: pm2.app("waggle-miner").get("prev_restart_delay", 0) > 5000, 120)
    assert pm2.log("waggle-miner").count("Cannot use the chain") == 2


@pytest.fixture
def endpoint(tmp_path, spec_file, data_folder, request):
    flags = ["--dir", "net", "--run", spec_file, "--data", data_folder, "--miners", "0", "--rounds", "1000"]
    flags += getattr(request, "param", [])
    with subprocess.Popen([sys.executable, "-m", "template.cli", "devnet", *flags], stdout=subprocess.PIPE) as devnet:
        try:
            invited = next(line for line in devnet.stdout if b"waggle register" in line)
            wait_until(lambda: read_events(tmp_path / "net/validator-1", "join"))
            yield re.search(r"devnet://\S+", invited.decode())[0]
        finally:
            devnet.send_signal(signal.SIGINT)
            devnet.communicate(timeout=120)


@pytest.mark.long
def test_from_a_new_wallet_to_a_paid_miner_and_a_validator(pm2, endpoint, tmp_path):
    def rounds(name):
        return read_events(tmp_path / name, "round")

    async def emission_of(uid):
        async with Chain.connect(endpoint, 1) as chain:
            await chain.wait_for(await chain.block() + 30)
            return (await chain.metagraph()).neurons[uid].emission

    Path(".env").write_text(
        f"NETUID=1\nCHAIN_ENDPOINT={endpoint}\nWALLET_PATH=wallets\nAXON_IP=127.0.0.1\nAXON_EXTERNAL_IP=127.0.0.1\n"
        "METRICS_PORT=0\nWAGGLE_THREADS=1\nHF_TOKEN=hf_hunter2\n"
    )
    with ExitStack() as ports:
        flags = {
            name: ["--wallet.name", name, "--neuron.dir", name, "--axon.port", ports.enter_context(reserved_port())]
            for name in ("mine", "judge")
            if throwaway_wallet(name, tmp_path / "wallets")
        }
        checks = json.loads(succeeded(waggle("doctor", "--json", *flags["mine"])))["checks"]
        assert {c["name"]: c["outcome"] for c in checks if c["outcome"] != "ok"} == {
            "registration": "todo",
            "bucket": "skip",
        }
        assert succeeded(waggle("register", "--yes", "--wallet.name", "mine")).endswith("UID 2\n")
        assert succeeded(waggle("register", "--yes", "--wallet.name", "judge")).endswith("UID 3\n")
        pm2("start", ECOSYSTEM, "--only", "waggle-miner", "--", *flags["mine"])
        pm2("start", ROOT / "neurons/validator.py", "--", *flags["judge"])
        wait_until(lambda: any(event.get("weight") for event in rounds("mine")) and rounds("judge"))
        log = pm2.log("waggle-miner")
        assert re.search(r"Round \d+: loss [\d.]+, [\d,]+ tokens/s.*train [\d.]+.*sent .*weight 1.000.*paid for", log)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = direct.open(re.search(r"http://127.0.0.1:\d+/metrics", log)[0]).read().decode()
        assert 'waggle_weight{role="miner"}' in metrics and 'waggle_phase_seconds_total{phase="train"}' in metrics

        started = [(miner := psutil.Process(int((tmp_path / "mine/pid").read_text()))), *miner.children()]
        pm2("stop", "waggle-miner")
        last = rounds("mine")[-1]["round"]
        assert pm2.app("waggle-miner")["exit_code"] == 0 and not any(process.is_running() for process in started)
        assert read_about(Checkpoints(tmp_path / "mine").choose()).round >= last - 1
        pm2("restart", "waggle-miner")
        wait_until(lambda: any(e["round"] > last and e.get("verdict") not in (None, "absent") for e in rounds("mine")))
        wait_until(lambda: asyncio.run(emission_of(2)) > 0)  # two epochs on, under commit-reveal
        pm2("stop", "all")
    for text in (pm2.log("waggle-miner"), pm2.log("validator")):
        assert "torch 2." in text and not any(word in text for word in ("\x1b", "Traceback", "hunter2"))
        assert "closed network connection" not in text  # a clean stop is no error
    assert Checkpoints(tmp_path / "judge").choose().exists()


@pytest.mark.long
@pytest.mark.parametrize("endpoint", [["--steady", "--block-time", "1.2"]], indirect=True, ids=["rounds of 36 s"])
def test_a_miner_upgrades_itself_and_loses_at_most_one_round(pm2, endpoint, tmp_path):
    def scored():
        return {r.round: r.verdict for r in read_receipts(tmp_path / "net/validator-1") if r.uid == 2}

    releases = Releases(tmp_path, sys.executable)
    throwaway_wallet("default", tmp_path / "wallets")
    Path(".env").write_text(
        f"NETUID=1\nCHAIN_ENDPOINT={endpoint}\nWALLET_PATH=wallets\nAXON_IP=127.0.0.1\nAXON_EXTERNAL_IP=127.0.0.1\n"
        "METRICS_PORT=0\nWAGGLE_THREADS=1\nWAGGLE_DIR=mine\nWAGGLE_AUTO_UPDATE=true\nWAGGLE_UPDATE_MINUTES=0.02\n"
    )
    succeeded(waggle("register", "--yes"))
    with reserved_port() as port:
        script = releases.clone / "neurons/miner.py"
        pm2("start", script, "--interpreter", releases.python, "--", "--axon.port", port)
        wait_until(lambda: "merged" in scored().values() if read_events(tmp_path / "mine", "round") else None)
        first = max(scored())
        releases.release("7.0.0", more_code="import missing_library")
        wait_until(lambda: "Staying on release" in pm2.log("miner"))
        releases.release("7.0.1")
        wait_until(lambda: re.search(r"Waggle 7\.0\.1 on Python.*merged", pm2.log("miner"), re.DOTALL))
        lost = [number for number, verdict in scored().items() if number > first and verdict not in ("merged", "held")]
        assert len(lost) <= 1 and pm2.app("miner")["restart_time"] == 0 and "Traceback" not in pm2.log("miner")
