"""`waggle register` and `waggle doctor`, where things are not well."""

import asyncio
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.filesize import decimal

from template import consensus
from template.chain.client import Chain
from template.devnet.chain.ledger import RAO
from template.devnet.processes import reserved_port
from template.node.health import explained
from template.operator.doctor import Doctor
from template.operator.hardware import Assumptions, Hardware
from template.operator.planning import forecast
from template.report.journal import write_event
from template.settings import Compute, Settings
from template.storage.web import Web
from template.validator.timings import Speeds
from tests.chains import local_chain


async def test_register_shows_the_cost_asks_first_and_is_safe_to_repeat(wallets, wallet_folder):
    async def register(answer):
        flags = f"--netuid 1 --subtensor.chain_endpoint {local.endpoint} --wallet.path {wallet_folder} --wallet.name w5"
        command = [sys.executable, "-m", "template.cli", "register", *flags.split()]
        done = await asyncio.to_thread(
            subprocess.run, command, input=answer, capture_output=True, text=True, timeout=300
        )
        return done.returncode, len(local.ledger.slots), done.stdout

    async with local_chain(wallets[:3], burn=RAO // 4) as local:
        declined, paid, again = [await register(answer) for answer in ("n\n", "y\n", "")]
    assert [found[:2] for found in (declined, paid, again)] == [(1, 3), (0, 4), (0, 4)]
    assert "costs 0.25 TAO" in declined[2] and "UID 3" in paid[2] and "nothing was paid. UID 3" in again[2]


async def examine(flags, validating=False):
    return {check.name: check for check in await Doctor(Settings.parse(flags), validating).examine(lambda _: None)}


async def test_each_failure_says_its_fix(net, quick_spec, dataset, neuron_flags, minio, monkeypatch):
    await net.begin(quick_spec, dataset, [1], rounds=10**6)
    net.local.hurries = False
    net.local.ledger.rules = net.local.ledger.rules.model_copy(update={"weights_version": 10**9, "immunity": 500})
    measure = Speeds.measure
    monkeypatch.setattr(Speeds, "measure", lambda *given: replace(measure(*given), step=100))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    for name, value in (minio.new_bucket() | {"BUCKET_URL": f"{minio.url}/other", "BUCKET_ALLOW": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    with reserved_port() as closed:
        checks = await examine([*neuron_flags(net.local, "w3"), f"--axon.external_port={closed}"], validating=True)
    fixes = {
        "registration": "Add stake",
        "version": "Upgrade",
        "deadline": "faster device",
        "capacity": "larger or faster disk",
        "disk": "--neuron.dir",
        "port": f"Open port {closed}",
        "bucket": "--bucket.url",
    }
    assert {name for name, check in checks.items() if check.outcome == "fail"} == fixes.keys()
    assert all(fix in checks[name].detail for name, fix in fixes.items())
    assert checks["immunity"].outcome == "warn" and "immunity_period" in checks["immunity"].detail


async def test_a_validator_is_told_how_many_updates_it_can_test_and_what_limits_that(
    net, quick_spec, dataset, neuron_flags
):
    await net.begin(quick_spec, dataset, [1], rounds=10**6)
    net.local.hurries = False
    new = (await examine(neuron_flags(net.local, "w2"), validating=True))["capacity"]
    assert new.outcome == "ok" and "limited by the" in new.detail and "Mbit/s" in new.detail
    (net.folder / "w2").mkdir()
    write_event(net.folder / "w2", "round", round=1, link_rate=4000)
    known = (await examine(neuron_flags(net.local, "w2"), validating=True))["capacity"]
    assert known.outcome == "warn" and "limited by the link" in known.detail and "faster link" in known.detail


async def test_a_miner_is_told_what_to_expect(net, quick_spec, dataset, neuron_flags):
    await net.begin(quick_spec, dataset, [1], rounds=10**6)
    net.local.hurries = False
    pay = (await examine(neuron_flags(net.local, "w3")))["pay"]
    assert "These are estimates" in pay.detail and "Compute: about 1.00 stock" in pay.detail
    assert "Emission: unknown, until the subnet has had an epoch" in pay.detail


async def test_the_doctor_asks_for_the_disk_that_the_plan_does(net, quick_spec, dataset, neuron_flags, data_folder):
    await net.begin(quick_spec, dataset, [1], rounds=10**6)
    net.local.hurries = False
    async with Chain.connect(net.local.endpoint, 1) as chain:
        miners = len(consensus.miners(await chain.metagraph()))
    assumed = Assumptions(miners, block_time=600)
    hardware = await asyncio.to_thread(Hardware.of, quick_spec, dataset.index, assumed, Compute.parse([]), net.folder)
    plan = forecast(quick_spec, hardware)
    miner = await examine(neuron_flags(net.local, "w3"))
    validator = await examine([*neuron_flags(net.local, "w2"), f"--neuron.data={data_folder}"], validating=True)
    assert f"needs up to {decimal(plan.miner.disk)} " in miner["disk"].detail
    assert f"needs up to {decimal(plan.validator.disk)} " in validator["disk"].detail


async def test_rounds_that_are_too_short_for_the_tempo_fail_the_spec(net, quick_spec, dataset, neuron_flags):
    await net.begin(quick_spec, dataset, [1], rounds=10**6)
    net.local.hurries = False
    net.local.ledger.rules = net.local.ledger.rules.model_copy(update={"tempo": 3600})
    check = (await examine(neuron_flags(net.local, "w3")))["spec"]
    assert check.outcome == "fail" and "120 blocks" in check.detail


async def test_what_needs_a_failed_check_is_skipped_and_the_rest_go_on():
    checks = await examine(["--netuid=1", "--wallet.path=nowhere"])
    assert [check.outcome for check in checks.values()] == ["fail", "fail", *["skip"] * 5, "ok", *["skip"] * 6]
    assert "btcli wallet create" in checks["wallet"].detail and "--subtensor.network" in checks["chain"].detail


async def test_the_owner_of_a_new_subnet_is_told_to_start_it_and_the_port_is_not_blamed(wallets, neuron_flags):
    async with local_chain(wallets[:1], validators=(), started=False) as local:
        checks = await examine(neuron_flags(local, "w0"), validating=True)
    assert checks["emission"].outcome == "warn" and "btcli hparams start --netuid 1" in checks["emission"].detail
    assert checks["registration"].outcome == "ok"
    assert checks["port"].outcome == "skip" and "No validator answers" in checks["port"].detail


@pytest.fixture
def examine_bucket(minio, wallets, wallet_folder, monkeypatch):
    """Of a bucket that shows only the node's own prefix. No chain is named."""
    variables = minio.new_bucket() | {"BUCKET_ALLOW": "127.0.0.1"}
    name = variables["BUCKET_NAME"]
    own = f"arn:aws:s3:::{name}/waggle/1/{wallets[3].hotkey}/*"
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": own}
    minio.client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))

    async def examine_bucket(**changes):
        for variable, value in (variables | changes).items():
            monkeypatch.setenv(variable, value)
        checks = await examine(["--netuid=1", f"--wallet.path={wallet_folder}", "--wallet.name=w3"])
        assert not minio.keys(variables)
        return checks["bucket"]

    return examine_bucket


async def test_the_doctor_keeps_to_the_nodes_prefix(examine_bucket):
    assert (await examine_bucket()).outcome == "ok"


async def test_a_reset_connection_is_not_put_down_to_a_private_bucket(examine_bucket):
    async with await asyncio.start_server(lambda _, writer: writer.transport.abort(), "127.0.0.1", 0) as server:
        check = await examine_bucket(BUCKET_URL=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    assert check.outcome == "fail" and "firewall" in check.detail and "public" not in check.detail


async def test_an_r2_dev_address_is_warned_of(examine_bucket, monkeypatch):
    monkeypatch.setattr(Web, "get", lambda _, url, limit: asyncio.sleep(0, url.rpartition("/")[2].encode()))
    check = await examine_bucket(BUCKET_URL="https://pub-0123.r2.dev")
    assert check.outcome == "warn" and "custom domain" in check.detail


def test_a_neuron_does_not_put_a_reset_connection_down_to_its_disk():
    assert "network" in explained(ConnectionResetError(104, "Connection reset by peer"))
    assert "free space" in explained(OSError(28, "No space left on device"))
