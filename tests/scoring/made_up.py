"""Made-up signals, and the standings that they lead to."""

import math

from template.metagraph import Neuron
from template.protocol import Verdict
from template.scoring.signals import Estimate, Signals
from template.scoring.standings import Standing, Standings
from template.scoring.yardstick import Evidence
from template.spec import load_spec
from tests.kit import DIGEST

WINDOW = 12
MANY_ROWS = load_spec("demo").changed(inner={"batch": 65_536, "max_batch": 65_536})  # none near its most work
REFERENCE = Estimate(0.1, 0.004)
RUBBISH = Signals(Estimate(0, 0.004), None)


def honest(size=1, work=None, error=2, likeness=0.0):
    """A stock miner's work is 40."""
    work = Estimate(40 * math.sqrt(size) if work is None else work, error)
    return Signals(REFERENCE * size**0.2, work, size=size, likeness=likeness)


def crowd(count):
    return [Neuron(uid, str(uid)) for uid in range(count)]


def counted(miners, *rounds, start=None, spec=MANY_ROWS):
    """Each round has, by UID, a miner's signals or the verdict that it got without any."""
    standings = start or Standings(run=DIGEST)
    for outcomes in rounds:
        signals = {uid: each for uid, each in outcomes.items() if isinstance(each, Signals)}
        verdicts = outcomes | dict.fromkeys(signals, Verdict.MERGED)
        standings = standings.after(standings.round + 1, miners, verdicts, signals, REFERENCE, spec)
    return standings


def evidence(work=1, error=0.1, gain=1):
    """Of a stock miner's claim."""
    return Evidence(gain=gain, work=work, error=error, size=1, needed=1, compute=2 * work - 1)


def standing_after(tests):
    standing = Standing()
    for test in tests:
        standing = standing.tested(test, WINDOW)
    return standing
