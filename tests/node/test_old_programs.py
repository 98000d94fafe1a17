"""Neurons that were written against 0.1.0, beside today's."""

import asyncio

from template.node.owner import sign_charter

from neurons.miner import Miner, MinerLoop
from neurons.validator import Validator
from template.devnet.cheats import make_cheat
from template.node.node import start_node
from template.report.journal import read_receipts
from template.settings import Settings
from tests.kit import local_chain


async def test_subclasses_of_the_old_neurons_play_their_rounds(
    wallets, neuron_flags, quick_spec, dataset, data_folder, tmp_path
):
    class Noting(Miner):
        async def train(self, round_):
            bases.append((self.follower.seal.round, self.follower.state.hash, self.follower.run.spec.name))
            return await super().train(round_)

    async def live(name, make, *flags):
        async with start_node(Settings.parse([*neuron_flags(local, name), "--neuron.last_round=2", *flags])) as node:
            neuron = await made if asyncio.iscoroutine(made := make(node)) else made
            await neuron.run()
            return neuron

    bases = []
    (tmp_path / "charter.json").write_bytes(sign_charter(quick_spec, dataset, wallets[0], 1).encode())
    async with local_chain(wallets[:5], block_time=4) as local:
        local.expect_clients(4)
        validator, old, new, _ = await asyncio.gather(
            live("w1", Validator, "--neuron.charter=charter.json", f"--neuron.data={data_folder}"),
            live("w2", Noting),
            live("w3", MinerLoop.joined),
            live("w4", lambda node: make_cheat(node, "bad-reducer", "", "")),
        )
    assert validator.follower.state.hash == old.follower.state.hash == new.follower.head.state.hash
    assert bases[-1] == (1, old.follower.seal.state_before, "tiny")
    assert [receipt.gain > 0 for receipt in read_receipts(tmp_path / "w1")] == [True] * 6
    assert (tmp_path / "w4/lies.log").exists()
