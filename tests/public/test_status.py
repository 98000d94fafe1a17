"""The status as plain values."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from template.errors import WaggleError
from template.metagraph import Metagraph, Neuron
from template.operator.subnet_reader import RunHistory
from template.protocol import Report
from template.public.database import SubnetDatabase
from template.public.status import eviction_line, status_of
from template.public.wording import VALIDATOR_COLUMNS, miner_cells, validator_cells
from template.swarm.limits import PublicQuota
from tests.kit import DIGEST
from tests.public.made_up import made_up_subnet


def test_the_lowest_emission_goes_first_and_the_young_and_the_owner_never():
    facts = [(0, 0), (10, 5), (20, 1), (10, 1), (950, 0)]
    neurons = [Neuron(uid, f"key{uid}", registered_at=at, emission=paid) for uid, (at, paid) in enumerate(facts)]
    assert eviction_line(Metagraph(1000, "key0", tuple(neurons)), immunity=100) == {3: 1, 2: 2, 1: 3}


def test_pay_immunity_time_and_agreement_are_worked_out():
    metagraph, hyperparameters, snapshot = made_up_subnet(miners=3, rounds=20)
    status = status_of(1, metagraph, hyperparameters, snapshot)
    neuron = metagraph.neurons[-1]
    assert status.miners[-1].emission_per_day == pytest.approx(20 * neuron.emission)  # epochs of 72 minutes
    assert status.miners[-1].immunity_blocks == 4096 - metagraph.block
    assert status.seconds_left == (snapshot.sealed.charter.spec.rounds - 20) * 360 and status.agree
    assert status.tokens_per_second == snapshot.history.rounds[0].tokens / 360 and not status.notes
    assert (
        status_of(1, metagraph, hyperparameters, replace(snapshot, reports={1: Report(seal=DIGEST, round=20)})).agree
        is False
    )
    assert (
        "No seal for 3 rounds"
        in status_of(1, replace(metagraph, block=metagraph.block + 90), hyperparameters, snapshot).notes[0]
    )
    newcomer = replace(metagraph, neurons=(*metagraph.neurons[:-1], replace(neuron, registered_at=500)))
    assert status_of(1, newcomer, hyperparameters, snapshot).miners[-1].verdict is None


def test_a_validators_vtrust_is_in_the_status_and_its_table():
    (validator,) = status_of(1, *made_up_subnet(miners=3, rounds=1)).validators
    cells = dict(zip(VALIDATOR_COLUMNS, validator_cells(validator), strict=True))
    assert (validator.vtrust, cells["vtrust"]) == (0.97, "0.970")


def test_the_loss_is_that_of_the_round_that_is_named():
    metagraph, hyperparameters, snapshot = made_up_subnet(miners=3, rounds=20)
    rounds = snapshot.history.rounds
    state = snapshot.sealed.seal.state_after

    def loss(*history):
        return status_of(1, metagraph, hyperparameters, replace(snapshot, history=RunHistory(*history))).loss

    later = rounds[0].model_copy(update={"round": 21})
    assert loss(rounds) == loss([*rounds, later], None, (DIGEST, 9.0)) == rounds[-1].loss
    assert loss(rounds[:-1], None, (state, 1.25)) == 1.25 and loss(rounds[:-1]) is None


def test_dividends_are_no_miners_pay():
    metagraph, hyperparameters, snapshot = made_up_subnet(miners=3, rounds=1)
    *others, one, other = metagraph.neurons
    stakers = replace(one, incentive=0, permit=True), replace(other, incentive=0.1, permit=True)
    status = status_of(1, replace(metagraph, neurons=(*others, *stakers)), hyperparameters, snapshot)
    assert [miner.emission_per_day for miner in status.miners[1:]] == [0, pytest.approx(2 * metagraph.miners_emission)]
    assert miner_cells(status.miners[1], 12)[4][0] == "none"


def test_a_damaged_database_is_refused_with_its_cure():
    Path("memory.sqlite").write_text("not a database" * 100)
    with pytest.raises(WaggleError, match="remove it to start afresh"):
        SubnetDatabase(Path())


async def test_strangers_share_one_rate():
    giving = PublicQuota(rate=1000)
    async with giving.turn(0) as came:
        giving.count(3_600_000)
    began = time.monotonic()
    async with giving.turn(0) as came_again:
        assert came and not came_again and time.monotonic() - began > 0.4
