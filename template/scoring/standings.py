"""What each miner has shown in its latest tests, and the pay that follows.

A `Standing` is a miner's latest evidence and the rounds that it has missed, and its `score` is the miner's pay.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Literal, Self

from pydantic import Field

from template.metagraph import Neuron
from template.protocol import FULL_GAIN, Count, Message, Record, Signed, Verdict, added_later
from template.scoring.signals import NOISE_ERRORS, TINY, Estimate, Signals
from template.scoring.yardstick import CLEAR_ERRORS, LEAST_VOTES, Evidence, Vote, Yardstick, par_of
from template.spec import Digest, Spec

PROOF_ERRORS = 4.0  # work is significant at this many standard errors above zero
PROOF_SHARE = 0.25  # of the cohort's work
PROBATION_TESTS = 36  # in which a newcomer may prove itself, while it is tested more often than others
PROOF_ROUNDS = 20  # that an honest newcomer on a full subnet needs before validators give it weight
SETTLING_ROUNDS = 3
HARM_FACTOR = 0.5  # of the pay, for each clearly harmful update in the window
STRIKE_FACTOR = 0.5  # of the pay, for each strike
FAILURE_STRIKES = 2  # for a failed test. One that passes takes one away.
THIN_TESTS = 5  # with fewer, a shortfall of work may be luck, and counts in part
LUCK_ERRORS = 1.0  # a shortfall of work within this many standard errors costs nothing
HONEST_EXCESS = 0.25  # of work, which a miner can show just by taking no steps ahead. It is no more compute.
WHOLE_EXCESS = 0.4  # from which it counts in full
MOST_OVER_LATEST = 2.0  # the size that is paid for, over the larger of the last two claims
UNPROVEN_WEIGHT = 0.5  # in the average, at most


def _scores(rounds: Sequence[Evidence]) -> list[float]:
    return [evidence.significance for evidence in rounds if evidence.error]


def _pooled(rounds: Sequence[Evidence], earlier_total: float = 0.0, earlier_rounds: int = 0) -> float:
    """Standard errors of work above zero, by Stouffer's rule. The cohort's own noise cancels out of it."""
    scores = _scores(rounds)
    return (earlier_total + sum(scores)) / math.sqrt(earlier_rounds + len(scores) or 1)


def _beyond_luck(gap: float, luck: float) -> float:
    """What counts of a gap: nothing up to `luck`, and nearly all of one that is far past it."""
    return gap - luck**2 / gap if gap > luck else 0.0


class Pool(Record):
    """The significance of some rounds' work, added up."""

    total: float = 0.0
    rounds: int = Field(0, ge=0)

    def plus(self, rounds: Sequence[Evidence]) -> Self:
        scores = _scores(rounds)
        return type(self)(total=self.total + sum(scores), rounds=self.rounds + len(scores))


class _StoredScale(Record):
    """How standings of versions 1 and 2 turned work into compute."""

    stock_rows: int = 1
    power: float = 2.0

    def compute_for(self, work: float, error: float) -> float:
        squared = max(0.0, max(0.0, work) ** 2 - error**2)
        return float(3 * (squared / 3) ** (self.power / 2)) if squared > 3 else squared


class Standing(Record):
    """A miner's latest tests, and the rounds that it has missed. Means come first, and clamping after.

    Every validator sees every missed round, but tests a miner only now and then. So the two are counted apart.
    """

    rounds: tuple[Evidence, ...] = ()  # in which it was tested
    missed: tuple[bool, ...] = added_later(())  # for each of the latest rounds since its first test
    earlier: Pool = added_later(Pool())  # the tests that have left the window
    probation: int = added_later(PROBATION_TESTS)  # its tests left as a newcomer. Pay on clear proof ends them.
    par: float = added_later(1.0)  # the cohort's fulfilment, against which its own is held
    scale: _StoredScale | None = added_later(None)

    def tested(self, evidence: Evidence, window: int) -> Self:
        """Earlier tests help to prove weak work, and never set pay. They go once the window speaks against them.

        A newcomer's failures from before its first work are dropped, so it can mend its set-up at no cost.
        """
        has_begun = not self.probation or any(each.size or each.harmful for each in self.rounds)
        past = self if has_begun else _UNTESTED
        rounds = (*past.rounds, evidence)
        standing = type(self)(rounds=rounds[-window:], missed=past.missed).attending(True, window)
        if not standing.shows_no_work and standing.significance > 0:
            standing = standing.model_copy(update={"earlier": self.earlier.plus(rounds[:-window])})
        is_settled = standing.score and standing.certainty >= CLEAR_ERRORS  # so that one poor test cannot undo it
        return standing.model_copy(update={"probation": 0 if is_settled else max(0, self.probation - 1)})

    def attending(self, committed: bool, window: int) -> Self:
        return self.model_copy(update={"missed": (*self.missed, not committed)[-window:]})

    def migrated(self) -> Self:
        """One of version 1 or 2 as one of today, with the same pay."""
        compute = (self.scale or _StoredScale()).compute_for(self.work, self.error)
        claim = {"size": compute, "compute": compute, "needed": max(0.0, self.work)}
        rounds = tuple(each.model_copy(update=claim) for each in self.rounds)
        return type(self)(rounds=rounds, earlier=self.earlier, probation=0 if self.proven else PROBATION_TESTS)

    @property
    def _weight(self) -> float:
        return sum(evidence.weight for evidence in self.rounds) or 1.0

    def _mean(self, figure: Callable[[Evidence], float]) -> float:
        return sum(figure(evidence) * evidence.weight for evidence in self.rounds) / self._weight

    @property
    def gain(self) -> float:
        return self._mean(lambda evidence: evidence.gain)

    @property
    def work(self) -> float:
        return self._mean(lambda evidence: evidence.work)

    @property
    def error(self) -> float:
        return math.hypot(*(evidence.error * evidence.weight for evidence in self.rounds)) / self._weight

    @property
    def fulfilment(self) -> Estimate:
        """Its work, over what each round's yardstick asked of its claim."""
        return Estimate(self.work, self.error) * (1 / max(TINY, self._mean(lambda evidence: evidence.needed)))

    @property
    def size(self) -> float:
        """What it has claimed. A miner that cuts its claim is not paid on for its old one."""
        latest = max([evidence.size for evidence in self.rounds if evidence.size][-2:], default=0.0)
        return min(self._mean(lambda evidence: evidence.size), MOST_OVER_LATEST * latest)

    @property
    def attendance(self) -> float:
        return 1 - fmean(self.missed or [False])

    @property
    def significance(self) -> float:
        """Standard errors of work above zero, in the window."""
        return _pooled(self.rounds)

    @property
    def certainty(self) -> float:
        """The same, with the earlier tests where they help."""
        return max(self.significance, _pooled(self.rounds, self.earlier.total, self.earlier.rounds))

    @property
    def proven(self) -> bool:
        return self.work >= PROOF_SHARE and self.attendance > 0 and self.certainty >= PROOF_ERRORS

    @property
    def shows_no_work(self) -> bool:
        """Not merely unproven, as a newcomer is, but clearly short of the bar."""
        return self.work + 2 * self.error < PROOF_SHARE

    @property
    def compute(self) -> float:
        """Its claim, unless its work shows less, or clearly more. Luck then counts for little, and validators agree.

        A shortfall counts in full only after a few tests. Work is clearly more when most of the cohort
        claims too much, as that lowers the yardstick.
        """
        size = self.size
        fulfilment = self.fulfilment * (1 / self.par)
        shown = self._mean(lambda evidence: evidence.compute) / self.par**2  # compute goes as the square of work
        shortfall = _beyond_luck(size - shown, LUCK_ERRORS * 2 * fulfilment.error * size)
        believed = min(1.0, (self.earlier.rounds + len(self.rounds) + 1) / (THIN_TESTS + 1))
        surplus = fulfilment.value - 1
        excess = _beyond_luck(surplus, NOISE_ERRORS * fulfilment.error)
        counted = min(1.0, max(0.0, (surplus - HONEST_EXCESS) / (WHOLE_EXCESS - HONEST_EXCESS)))
        return max(0.0, size - believed * shortfall) * (1 + counted * excess) ** 2

    @property
    def has_passed(self) -> bool:
        """Its latest test."""
        return bool(self.rounds) and not self.rounds[-1].failed

    @property
    def harms(self) -> int:
        return sum(evidence.harmful for evidence in self.rounds)

    @property
    def strikes(self) -> int:
        """They come faster than they go, so a miner that fakes every other round piles them up."""
        strikes = 0
        for evidence in self.rounds:
            strikes = strikes + FAILURE_STRIKES if evidence.failed else max(0, strikes - 1)
        return strikes

    @property
    def score(self) -> float:
        """It follows compute, which makes splitting a machine over hotkeys pointless."""
        if not self.proven:
            return 0.0
        gain_factor = min(1.0, max(0.0, self.gain) / FULL_GAIN)
        return self.compute * self.attendance * gain_factor * HARM_FACTOR**self.harms * STRIKE_FACTOR**self.strikes

    @property
    def _paid_for(self) -> str:
        at_par = f" at a par of {self.par:.2f}" * (self.par > 1 and self.compute < self.size)
        words = [f"{self.compute:.2f} of a stock miner's compute{at_par} and {self.gain:.2f} of the usual gain"]
        words += [f"in {self.missed.count(False)} of {len(self.missed)} rounds"] * any(self.missed)
        words += [f"halved for each harmful update ({self.harms})"] * bool(self.harms)
        words += [f"halved for each strike from failed tests ({self.strikes})"] * bool(self.strikes)
        return ", ".join(words)

    @property
    def pay_reason(self) -> str:
        if self.score:
            return f"paid for {self._paid_for}"
        if not self.attendance:
            return "unpaid, as it has committed nothing in recent rounds"
        if self.proven and self.gain <= 0:
            return "unpaid, as its recent updates have not lowered the loss"
        if self.proven:
            return "unpaid, as its work is far short of the rows that it claims"
        if not self.rounds:
            return "unpaid until it has been tested"
        return "unpaid, as it shows no work" if self.shows_no_work else "unpaid until more tests prove its work"

    @property
    def merge_weight(self) -> float:
        """The most that its update may weigh in the average: the compute for its work plus one standard error.

        That can be generous, since the rows that an update claims limit its weight too.
        """
        if not self.proven:
            return UNPROVEN_WEIGHT
        return max(self.compute, self.work**2) * (1 + self.error / self.work) ** 2


_UNTESTED = Standing()


def _key(miner: Neuron) -> str:
    """It outlasts a hotkey swap, and ends with deregistration."""
    return f"{miner.uid}@{miner.registered_at}"


class Standings(Message):
    """A validator's evidence on every miner of one run. Those of versions 1 and 2 are `migrated` before use."""

    MAX_BYTES = 1 << 26
    version: Literal[1, 2, 3] = 3  # type: ignore[assignment]
    run: Digest
    round: int = 0
    counted: int = 0  # rounds in all
    miners: dict[str, Standing] = Field(default_factory=dict)
    hotkeys: dict[str, str] = added_later({})  # by the same keys
    votes: tuple[Vote, ...] = added_later(())  # of the last few paid miners to pass a test, the newest first

    def of(self, miner: Neuron) -> Standing:
        return self.miners.get(_key(miner), _UNTESTED)

    def following(self, miners: Sequence[Neuron]) -> Self:
        """With each standing under its miner's present UID. The chain renumbers UIDs when an owner trims the subnet."""
        present = {(miner.hotkey, str(miner.registered_at)): _key(miner) for miner in miners}
        moves = {key: present.get((hotkey, key.partition("@")[2])) for key, hotkey in self.hotkeys.items()}
        stayed = {key: standing for key, standing in self.miners.items() if not moves.get(key)}
        moved = {new: self.miners[key] for key, new in moves.items() if new}
        hotkeys = {_key(miner): miner.hotkey for miner in miners if _key(miner) in stayed or _key(miner) in moved}
        return self.model_copy(update={"miners": stayed | moved, "hotkeys": hotkeys})

    def migrated(self) -> Self:
        if self.version == 3:
            return self
        miners = {key: standing.migrated() for key, standing in self.miners.items()}
        return self.model_copy(update={"version": 3, "miners": miners})

    def after(
        self,
        number: int,
        miners: Sequence[Neuron],
        verdicts: Mapping[int, Verdict],
        signals: Mapping[int, Signals],
        reference_gain: Estimate,
        spec: Spec,
    ) -> Self:
        """The standings once round `number` is counted. `verdicts` and `signals` are by UID.

        A miner with no signals has failed its test, unless it was absent or skipped.
        """
        before = self.following(miners)._at(par=1.0)  # so that par cannot feed on its own effect
        pay = {miner.hotkey: before.of(miner).score for miner in miners}
        tests = [vote for miner in miners if (vote := Vote.of(miner.hotkey, signals.get(miner.uid)))]
        skipped = {miner.hotkey for miner in miners if verdicts.get(miner.uid) is Verdict.SKIPPED}
        yardstick = Yardstick.of(reference_gain, self._voting(tests, skipped, pay), pay, spec.inner.stock_rows)
        window = spec.scoring.window
        refused = Evidence(weight=yardstick.weight if signals else 1.0, failed=True)
        counted = {}
        for miner in miners:
            standing = before.of(miner)
            verdict = verdicts.get(miner.uid, Verdict.ABSENT)
            if miner.uid in signals:
                counted[_key(miner)] = standing.tested(yardstick.relative(signals[miner.uid]), window)
            elif verdict not in (Verdict.ABSENT, Verdict.SKIPPED):
                counted[_key(miner)] = standing.tested(refused, window)
            elif standing.rounds:
                counted[_key(miner)] = standing.attending(verdict is Verdict.SKIPPED, window)
        standings = type(self)(run=self.run, round=number, counted=self.counted + 1, miners=counted).following(miners)
        earlier = [vote for vote in self.votes if vote.hotkey in skipped]
        return standings._keeping(tests, earlier)._at(standings._par())

    def _par(self) -> float:
        """Miners weigh as they do in a round's yardstick."""
        paid = [standing for standing in self.miners.values() if standing.score]
        return par_of([each.fulfilment for each in paid], [each.score / max(1.0, each.size) for each in paid])

    def _at(self, par: float) -> Self:
        miners = {key: standing.model_copy(update={"par": par}) for key, standing in self.miners.items()}
        return self.model_copy(update={"miners": miners})

    def _keeping(self, tests: Sequence[Vote], earlier: Sequence[Vote]) -> Self:
        """With the votes that later rounds may recall: those of paid miners that have just passed, then `earlier`."""
        paid = {self.hotkeys[key] for key, standing in self.miners.items() if standing.score and standing.has_passed}
        latest = [*(vote for vote in tests if vote.hotkey in paid), *earlier]
        return self.model_copy(update={"votes": tuple(latest[: 2 * LEAST_VOTES])})

    def _voting(self, tests: Sequence[Vote], skipped: set[str], pay: Mapping[str, float]) -> list[Vote]:
        """The votes on a round's yardstick. Where few paid miners were tested, a fake or two must not sink it.

        So a test that belies its miner's last has no vote, and earlier tests make up the number.
        """
        last = {vote.hotkey: vote for vote in self.votes}
        belied = {vote.hotkey for vote in tests if vote.hotkey in last and vote.belies(last[vote.hotkey])}
        votes = [vote for vote in tests if vote.hotkey not in belied]
        lacking = LEAST_VOTES - sum(pay[vote.hotkey] > 0 for vote in votes)
        recalled = [vote for vote in self.votes if vote.hotkey in skipped | belied]
        return votes + recalled[: max(0, lacking)]

    def have_enough_evidence(self, window: int) -> bool:
        """Whether there is evidence enough to set weights on. A new validator holds them back until there is."""
        anyone_proven = any(standing.proven for standing in self.miners.values())
        return self.counted >= (min(SETTLING_ROUNDS, window) if anyone_proven else window)

    def shares(self, miners: Sequence[Neuron]) -> dict[int, float]:
        """Each UID's share of the pay. All are zero when no one has earned any."""
        standings = self.following(miners)
        scores = {miner.uid: standings.of(miner).score for miner in miners}
        total = sum(scores.values())
        return {uid: score / total if total else 0.0 for uid, score in scores.items()}


class Opening(Signed):
    """The standings with which a validator began to count a round. With none counted, it is a fresh start.

    It lies in the validator's folder for an audit, and no peer is sent it.
    """

    MAX_BYTES = Standings.MAX_BYTES
    round: Count
    tally: Digest  # of that round, so that an opening counts only if its round was counted
    standings: Standings
