"""What real neurons show once their run has ended, and once a validator has lost its folder."""

import asyncio
import json
import shutil

import pytest

from template.operator.audit import Audit
from template.operator.owner import sign_ending
from template.protocol import Request
from template.settings import Compute
from tests.kit import PEER_ID, succeeded, waggle


def gauge(net, uid, name):
    return net.nodes[uid].telemetry._registry.get_sample_value(f"waggle_{name}", {"role": "miner"})


@pytest.mark.long
async def test_an_ended_run_is_said_to_have_ended_and_shows_no_old_share(net, quick_spec, dataset, caplog):
    async def command(*words):
        return await asyncio.to_thread(waggle, *words)

    await net.begin(quick_spec, dataset, [1, 3], rounds=10**6)
    await net.until(lambda: gauge(net, 3, "weight"))
    assert gauge(net, 3, "run_ended") == 0
    ending = sign_ending(net.head(1).run.charter, net.wallets[0], 0)
    await net.nodes[1].server.answer(PEER_ID, Request(charter=ending.encode().decode()))
    await net.until(lambda: gauge(net, 3, "run_ended") and list(net.rounds(1).values())[-1]["run_ended"])
    net.local.hurries = False
    assert (gauge(net, 3, "weight"), gauge(net, 3, "train_loss")) == (0, None) and "the run has ended" in caplog.text
    live = ["--netuid", 1, "--subtensor.chain_endpoint", net.local.endpoint]
    folders = [net.folder / "w1"], [net.folder / "w3"]
    for words in (["scores", *live], *(["explain", "--uid", 3, *place] for place in (live, *folders))):
        said = " ".join(succeeded(await command(*words)).split())
        assert said == "The owner has ended the run tiny. No miner has a share until the owner starts another."
    done = await command("scores", *live, "--round", 1, "--uid", 3, "--json")
    assert [receipt["round"] for receipt in json.loads(succeeded(done))] == [1] and "has ended" in done.stderr


@pytest.mark.long
async def test_a_validator_that_comes_back_with_an_empty_folder_passes_its_audit(net, quick_spec, dataset):
    await net.begin(quick_spec, dataset, [1, 3, 4], rounds=7)
    await net.until(lambda: 3 in net.rounds(1))
    await net.kill(1)
    shutil.rmtree(net.folder / "w1")
    net.start(1)
    await net.finish()
    audit = Audit(net.folder / "w1", None, Compute.parse([]))
    assert not [*audit.check_seals(), *(fault for number in audit.rounds for fault in audit.check_round(number))]
    assert [start.round for start in audit.fresh_starts] == audit.rounds[:1] and audit.rounds[0] > 3
