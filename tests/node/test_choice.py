"""Which seal a node follows, and when it looks again."""

from types import SimpleNamespace

import pytest

from template.consensus import Claim
from template.metagraph import Neuron
from template.node.choice import Progress, Rival, Stay, seal_to_follow
from template.protocol import Commitment, Kind
from tests.kit import DIGEST, PEER_ID

HELD = SimpleNamespace(round=5, start_block=100, digest=DIGEST)


def claim(number, digest="cd" * 32, uid=1):
    return Claim(Neuron(uid, f"hotkey {uid}"), Commitment(Kind.SEAL, number, PEER_ID, digest))


def test_a_node_stays_for_no_seal_an_older_one_or_its_own():
    assert seal_to_follow(HELD, None, None) is Stay.NO_SEAL
    assert seal_to_follow(HELD, claim(4), None) is Stay.NO_SEAL
    assert seal_to_follow(HELD, claim(5, DIGEST), None) is Stay.UP_TO_DATE


@pytest.mark.parametrize("number", [5, 6, 50])
def test_it_follows_any_other_winner(number):
    assert seal_to_follow(HELD, claim(number), None) == claim(number)


@pytest.mark.parametrize(("number", "start_block", "followed"), [(6, 100, 2), (6, 103, 1), (5, 103, 1), (4, 103, 2)])
def test_a_better_ranked_validator_off_the_calendar_wins_only_with_another_calendar(number, start_block, followed):
    rival = Rival(claim(number, uid=1), SimpleNamespace(round=number, start_block=start_block))
    assert seal_to_follow(HELD, claim(6, uid=2), rival).neuron.uid == followed


def test_a_round_is_followed_again_only_if_it_is_worth_another_try():
    assert Progress().should_follow(0) and Progress(6).should_follow(7)
    assert Progress(7, missed=7, try_again=True).should_follow(7)
    assert not Progress(7).should_follow(7) and not Progress(7, missed=7).should_follow(7)


def test_a_node_that_is_behind_waits_three_rounds_for_the_seal_that_it_missed():
    assert [Progress(9, missed=9).is_behind(5, playing) for playing in (10, 12, 13)] == [True, True, False]
    assert not Progress(6, missed=6).is_behind(5, 7) and not Progress(9).is_behind(5, 10)
