"""What a validator gives to someone with no hotkey."""

import asyncio
from collections import Counter
from pathlib import Path

import pytest
import torch

from template.data.progress import unreported
from template.errors import Setback, WaggleError
from template.operator.owner import sign_amendment
from template.operator.subnet_reader import Missing, SubnetReader
from template.protocol import Request, Status
from template.public.download import download_model
from template.public.lookout import Lookout
from template.public.status import read_snapshot, status_of
from template.public.wording import condition
from template.settings import Fetching
from template.storage.blobs import SAMPLE, round_shelf
from template.workbench.evaluate import evaluate


def onlooking(net, *flags):
    return Fetching.parse(["--netuid=1", f"--subtensor.chain_endpoint={net.local.endpoint}", *flags])


async def status(net):
    async with SubnetReader.open(net.local.endpoint, 1) as reader:
        return status_of(1, reader.metagraph, reader.hyperparameters, await read_snapshot(reader))


async def standing_still(net, number):
    """From the start of that round. Returns the validator's head."""
    start = net.calendar.round(number).start
    make_block = net.local.make_block
    net.local.make_block = lambda: net.local.ledger.finalized < start and make_block()
    net.go_on = lambda: setattr(net.local, "make_block", make_block)
    await net.until(lambda: net.local.ledger.finalized >= start and number - 1 in net.rounds(1))
    return net.head(1)


async def test_a_lookout_has_a_fresh_seals_loss_and_outlasts_the_validator(net, quick_spec, dataset):
    await net.begin(quick_spec, dataset, [1, 3], rounds=10**6)
    lookout = Lookout(Path("public"), 1, 20)
    third = net.calendar.round(3)
    make_block = net.local.make_block
    net.local.make_block = lambda: net.local.ledger.finalized < third.seal and make_block()
    await net.until(lambda: net.local.ledger.finalized >= third.seal)
    await lookout.look(net.local.endpoint)
    fresh = lookout.status
    assert fresh.round == 3 not in net.rounds(1) and lookout.data.rows == dataset.train_rows
    net.local.make_block = make_block
    await standing_still(net, 4)
    assert fresh.loss == pytest.approx(net.rounds(1)[3]["loss"], abs=1e-9)

    await net.kill(1)
    await net.kill(3)
    while net.local.ledger.finalized < net.calendar.round(5).end:
        make_block()
    await (restarted := Lookout(Path("public"), 1, 20)).look(net.local.endpoint)
    assert condition(restarted.status).words == "No seal for 2 rounds" and restarted.status.run == fresh.run
    assert [each.round for each in restarted.rounds] == [1, 2]


async def test_a_download_that_is_cut_off_goes_on_and_wrong_bytes_are_refused(net, quick_spec, dataset):
    await net.begin(quick_spec.changed(save_every=2), dataset, [1, 3], rounds=10**6)
    head = await standing_still(net, 4)
    node = net.nodes[1]
    sent = Counter()

    def read(digest, lying):
        data = node.blobs.find(digest)
        if lying and digest == head.seal.parts[-1]:
            return bytes(len(data))
        sent[digest] += 1
        return data

    node.server.read_blobs_with(lambda digest: read(digest, lying=True))
    with pytest.raises(Setback, match="wrong bytes"):
        await download_model(onlooking(net), Path("cache"), unreported)
    first = {path.name for path in Path("cache/blobs").glob("*/*")}
    sent.clear()
    node.server.read_blobs_with(lambda digest: read(digest, lying=False))
    saved = await download_model(onlooking(net), Path("cache"), unreported)
    assert saved.about.round == 3 and torch.equal(saved.learner.weights(), head.state.weights)
    assert len(first) > 10 and not first & set(sent) and head.seal.parts[-1] in sent

    assert not first & {blob.digest for blob in dataset.index.blobs}  # the data is private
    with pytest.raises(WaggleError, match="Pass --data"):
        evaluate(saved, test=False, sampling=None, track=lambda items, _: items)
    async with SubnetReader.open(net.local.endpoint, 1) as reader:
        for digest in (*node.blobs.digests_on(SAMPLE), dataset.index.validation[0].digest):
            with pytest.raises(Missing, match="not public"):
                await reader.blob(reader.claims[0].peer, digest, 1 << 20)

    update = next((node.blobs.folder / round_shelf(3)).iterdir()).name
    async with SubnetReader.open(net.local.endpoint, 1) as reader:
        with pytest.raises(Missing, match="not public"):
            await reader.blob(reader.claims[0].peer, update, 1 << 20)
    net.go_on()


async def test_a_stranger_waits_while_the_round_needs_the_link(net, quick_spec, dataset):
    await net.begin(quick_spec, dataset, [1, 3], rounds=10**6)
    await net.until(lambda: 1 in net.neurons)
    genesis = net.seals()[0].state_after
    node = net.nodes[1]
    answers = []
    for start in (net.calendar.round(3).commit, net.calendar.round(4).start):
        make_block = net.local.make_block
        net.local.make_block = lambda start=start, make=make_block: net.local.ledger.finalized < start and make()
        await net.until(lambda start=start: node.chain.last_seen >= start)
        answers.append((await node.server.answer("a stranger", Request(blob=genesis)))[0])
        net.local.make_block = make_block
    assert answers == [Status.BUSY, Status.OK]


async def test_a_validator_that_shares_nothing_can_still_be_taken_from_by_its_bucket(
    net, quick_spec, dataset, minio, monkeypatch
):
    await net.begin(quick_spec, dataset, [1], rounds=10**6, flags={1: ["--neuron.share_mbps=0"]})
    with pytest.raises(Setback, match=r"--neuron\.share_mbps"):
        await download_model(onlooking(net), Path("cache"), unreported)
    await net.kill(1)
    bucket = minio.new_bucket()
    for name, value in bucket.items():
        monkeypatch.setenv(name, value)
    net.start(1, "--neuron.share_mbps=0")
    number = net.calendar.round_at(net.local.ledger.head).number // 10 * 10 + 12
    head = await standing_still(net, number)
    await net.nodes[1].mirror._jobs.join()
    saved = await download_model(onlooking(net, "--bucket.allow=127.0.0.0/8"), Path("cache"), unreported)
    assert saved.about.state_hash == head.state.hash
    net.go_on()


async def test_status_says_why_there_is_no_run_and_shows_a_waiting_charter(net, quick_spec, dataset, wallets):
    assert (await status(net)).notes[0].startswith("No validator runs Waggle yet")
    await net.begin(quick_spec, dataset, [1, 2], rounds=10**6)
    await net.until(lambda: len(net.neurons) == 2)
    head = await standing_still(net, net.calendar.round_at(net.local.ledger.head).number + 2)
    later = sign_amendment(head.run.charter, quick_spec.changed(name="later"), dataset, wallets[0], from_round=900)
    await asyncio.gather(*(net.nodes[uid].server.take_charter(later.encode()) for uid in (1, 2)))
    found = await status(net)
    assert (found.waiting_charter["name"], found.waiting_charter["from_round"]) == ("later", 900)
    assert [validator.agrees for validator in found.validators] == [True, True]
    await net.kill(2)
    assert [validator.agrees for validator in (await status(net)).validators] == [True, None]
    await net.kill(1)
    assert "They may be down" in (await status(net)).notes[0]
    net.go_on()
