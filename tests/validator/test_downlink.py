"""The downlink's places and blame, on a made-up link that shares its rate fairly, in made-up time."""

import math
from dataclasses import dataclass, field

import pytest

from template.validator.downlink import FEW, Downlink, Transfer

SIZE, REVEAL, WINDOW, TICK = 1_000_000, 60, 150, 0.25
LEAST = SIZE / REVEAL  # the rate that a miner needs


@dataclass
class Miner:
    uplink: float = 100 * LEAST
    starts_at: float = 0  # the time before which it sends nothing
    stops_at: float = math.inf  # the bytes after which it sends nothing
    sent: float = 0


@dataclass
class Outcome:
    in_time: list = field(default_factory=list)  # each is a place in the order
    blamed: list = field(default_factory=list)
    asked: int = 0
    most_at_once: int = 0


def play(miners, link, downlink=None):
    """No one is asked after the window, and those that were are followed to the end."""
    downlink, outcome, open_, now = downlink or Downlink(), Outcome(), {}, 0
    downlink.begin_round(SIZE, REVEAL)
    while now < WINDOW or open_:
        left = WINDOW - now if now < WINDOW else math.inf
        while downlink.deal(list(open_.values()), left) and now < WINDOW and outcome.asked < len(miners):
            miner = miners[outcome.asked]
            open_[outcome.asked] = Transfer(SIZE, REVEAL, lambda miner=miner: int(miner.sent))
            outcome.asked += 1
        sending = [miners[at] for at in open_ if open_[at].placed]
        sending = sorted((m for m in sending if m.starts_at <= now and m.sent < m.stops_at), key=lambda m: m.uplink)
        outcome.most_at_once = max(outcome.most_at_once, len(sending))
        spare = link * min(1, now / 12)  # as connections open and get up to speed
        for done, miner in enumerate(sending):
            spare -= (rate := min(miner.uplink, spare / (len(sending) - done)))
            miner.sent += rate * TICK
        now += TICK
        downlink.tick(TICK, list(open_.values()), crowded=outcome.asked < len(miners) and now < WINDOW)
        for at, transfer in list(open_.items()):
            if transfer.received >= SIZE:
                outcome.in_time += [at] * (now <= WINDOW)
                del open_[at]
            elif transfer.overdue:
                outcome.blamed.append(at)
                del open_[at]
    return outcome


@pytest.mark.parametrize("updates", [1.5, 4, 20, 100])
def test_the_link_is_kept_full_with_a_few_at_a_time_and_no_one_is_blamed_for_it(updates):
    downlink, link = Downlink(), updates * SIZE / WINDOW
    for _ in range(6):  # the first round knows nothing of the link
        outcome = play([Miner() for _ in range(255)], link, downlink)
        assert len(outcome.in_time) >= max(1, 0.8 * updates - 1) and not outcome.blamed
        assert outcome.most_at_once <= 3 * FEW and outcome.asked <= updates + 2 * FEW
    assert downlink.rate == pytest.approx(link, rel=0.1)


def test_slow_miners_on_a_fast_link_are_fetched_many_at_once():
    outcome = play([Miner(uplink=1.5 * LEAST) for _ in range(255)], 45 * LEAST)
    assert outcome.most_at_once >= 25 and len(outcome.in_time) >= 50 and not outcome.blamed


STALLS = {"silent": {"stops_at": 0}, "halfway": {"stops_at": SIZE / 2}, "trickling": {"uplink": LEAST / 5}}


@pytest.mark.parametrize("how", STALLS)
@pytest.mark.parametrize("stalls", [lambda at: at % 2 == 0, lambda at: at < 12], ids=["every other", "the first 12"])
def test_stalling_miners_are_blamed_and_crowd_no_one_out(how, stalls):
    link = 40 * SIZE / WINDOW
    miners = [Miner(**STALLS[how]) if stalls(at) else Miner() for at in range(255)]
    outcome = play(miners, link)
    wasted = sum(miners[at].sent for at in outcome.blamed) / SIZE
    assert sorted(outcome.blamed) == [at for at in range(outcome.asked) if stalls(at)]
    assert len(outcome.in_time) >= 0.6 * (40 - wasted)


def test_miners_that_all_start_late_do_not_all_come_at_once():
    outcome = play([Miner(starts_at=20) for _ in range(255)], 10 * SIZE / WINDOW)
    assert outcome.asked > 20 and len(outcome.in_time) >= 6 and not outcome.blamed
    assert outcome.in_time[:FEW] == list(range(FEW))


def test_time_in_which_the_validator_was_frozen_is_not_held_against_a_miner():
    downlink, transfer = Downlink(), Transfer(SIZE, REVEAL, lambda: 0)
    downlink.begin_round(SIZE, REVEAL)
    downlink.tick(10 * REVEAL, [transfer], crowded=False)
    assert not transfer.overdue
    for _ in range(int(REVEAL / TICK)):
        downlink.tick(TICK, [transfer], crowded=False)
    assert transfer.overdue


def stalled_and_then_sending(count, rate, seconds):
    """All are silent until they have lost their places. Then each sends at `rate`."""
    downlink, sent = Downlink(), [0]
    downlink.begin_round(SIZE, REVEAL)
    transfers = [Transfer(SIZE, REVEAL, lambda: int(sent[0])) for _ in range(count)]
    for tick in range(int((3 + seconds) / TICK)):
        sent[0] += rate * TICK * (tick * TICK >= 3)
        downlink.tick(TICK, transfers, crowded=False)
    return downlink, transfers


def test_stalled_transfers_that_fill_the_link_between_them_are_not_blamed():
    _, transfers = stalled_and_then_sending(16, LEAST / 8, 2 * REVEAL)
    assert not any(transfer.overdue for transfer in transfers)


def test_stalled_transfers_are_not_replaced_while_they_may_be_what_fills_the_link():
    downlink, transfers = stalled_and_then_sending(8, LEAST / 200, 1)
    assert all(transfer.stalled for transfer in transfers) and not downlink.deal(transfers, WINDOW)
