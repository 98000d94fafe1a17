from dataclasses import replace

from template import consensus
from template.consensus import Calendar, Round
from template.metagraph import Metagraph, Neuron
from template.protocol import NO_DIGEST, Commitment, Kind
from template.spec import Timing
from tests.kit import DIGEST, PEER_ID

CALENDAR = Calendar(Timing(train=10, reveal=2, screen=5, reduce=3), start_block=100)
ROUND = CALENDAR.round(5)


def validator(uid, stake, number=5, digest=DIGEST, late=0):
    commitment = Commitment(Kind.SEAL, number, PEER_ID, digest).encode()
    at = CALENDAR.round(number).seal + late
    return Neuron(uid, f"h{uid}", stake=stake, permit=True, commitment=commitment, committed_at=at)


def winner(*neurons):
    claim = consensus.winner(Metagraph(ROUND.seal, "owner", neurons), CALENDAR, 0.1)
    return claim and claim.neuron.uid


def test_phases_follow_one_another():
    assert Round(5, start=200, commit=210, reveal=212, seal=217, end=220) == ROUND
    assert ROUND.rows_block == CALENDAR.round(4).stop == 186
    assert [CALENDAR.round_at(block).number for block in (0, 199, 200, 219, 220)] == [0, 4, 5, 5, 6]


def test_the_highest_stake_wins_and_then_the_lowest_uid():
    assert winner(validator(1, 40), validator(3, 50), validator(2, 50)) == 2


def test_the_next_validator_takes_over_from_a_silent_one():
    assert winner(validator(1, 90, number=4), validator(2, 20)) == 2


def test_what_does_not_count_as_a_seal():
    honest = validator(9, 20, number=3)
    assert winner(honest, validator(1, 1)) == 9  # too little stake
    assert winner(honest, validator(1, 90, number=4, late=1)) == 9
    assert winner(honest, validator(1, 90, number=6, late=-20)) == 9  # a round that has not begun
    assert winner(honest, validator(1, 90, digest=NO_DIGEST)) == 9
    assert winner(honest, replace(validator(1, 90), permit=False)) == 9
    assert winner(honest, replace(validator(1, 90), commitment=b"garbage")) == 9
    assert winner() is None


def test_only_the_three_best_live_validators_seal():
    ranked = [validator(uid, 100 - uid) for uid in range(4)]
    assert not consensus.should_seal(Metagraph(0, "owner", tuple(ranked)), "h3", 6, 0.1)
    ranked[0] = validator(0, 100, number=1)
    assert consensus.should_seal(Metagraph(0, "owner", tuple(ranked)), "h3", 6, 0.1)


def test_a_miner_with_a_permit_is_still_a_miner():
    neurons = (Neuron(0, "owner"), validator(1, 9), Neuron(2, "rich", stake=5, permit=True), Neuron(3, "poor"))
    assert [miner.uid for miner in consensus.miners(Metagraph(0, "owner", neurons))] == [2, 3]
