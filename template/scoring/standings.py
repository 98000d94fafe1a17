"""What each miner has shown in its latest tests, and the pay that follows.

A test's signals become `Evidence`, relative to that round's `Yardstick`. A `Standing` is a miner's latest evidence and
the rounds that it has missed, and its `score` is the miner's pay.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field

from template.metagraph import Neuron
from template.protocol import FULL_GAIN, Count, Message, Record, Signed, Verdict
from template.scoring.signals import NOISE_ERRORS, TINY, Estimate, Signals, usual_gain
from template.spec import Digest, Spec

CLEAR_ERRORS = 5.0  # a yardstick counts in full once it is this many standard errors
HARM_ERRORS = 4.0  # harm is clear at this many
FLOOR = -2.0  # of one round's relative signal, so that a miner can recover from one terrible round
MOST_CORRELATION = 0.5  # of two stock updates. Near 1, work would say nothing of compute.
MOST_ROW_WORK = 1.1  # that one row could show, if it were all that an update had learned
MOST_SATURATION = 0.5  # near 1, a false claim would cost nothing
LEAST_VOTES = 3  # of paid miners in a yardstick, so that none is held against itself
PROOF_ERRORS = 4.0  # work is significant at this many standard errors above zero
PROOF_SHARE = 0.25  # of the cohort's work
PROBATION_TESTS = 36  # in which a newcomer may prove itself, while it is tested more often than others
PROOF_ROUNDS = 20  # that an honest newcomer on a full subnet needs before validators give it weight
SETTLING_ROUNDS = 3
HARM_FACTOR = 0.5  # of the pay, for each clearly harmful update in the window
FAILING_SHARE = 1 / 3  # of the work needed. Pay ends at about a half, so a paid miner's noise seldom takes it here.
STRIKE_FACTOR = 0.5  # of the pay, for each strike
FAILURE_STRIKES = 2  # for a failed test. One that passes takes one away.
THIN_TESTS = 5  # with fewer, a shortfall of work may be luck, and counts in part
LUCK_ERRORS = 1.0  # a shortfall of work within this many standard errors costs nothing
HONEST_EXCESS = 0.25  # of work, which a miner can show just by taking no steps ahead. It is no more compute.
WHOLE_EXCESS = 0.4  # from which it counts in full
MOST_OVER_LATEST = 2.0  # the size that is paid for, over the larger of the last two claims
UNPROVEN_WEIGHT = 0.5  # in the average, at most


def _later(default: Any) -> Any:
    """A field that earlier versions lack. It is left out at its default, so that their signatures still hold."""
    return Field(default, exclude_if=lambda value: value == default)


def weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    """The plain median when no weight is positive. At an exact tie, the higher value."""
    pairs = sorted(zip(values, weights if any(weights) else [1.0] * len(values), strict=True))
    half = sum(weight for _, weight in pairs) / 2
    below = 0.0
    for value, weight in pairs:
        below += weight
        if below > half:
            return value
    raise ValueError("the median of nothing")


def clearly_harms(signals: Signals, reference_gain: Estimate) -> bool:
    """It overflows, raises the loss by more than the reference does, or has unlearned its own rows."""
    if not signals.finite:
        return True
    excess = signals.gain - Estimate(min(0.0, reference_gain.value), reference_gain.error)
    return any(each.value < -HARM_ERRORS * each.error for each in (excess, signals.work) if each)


def falls_far_short(work: Estimate, needed: float) -> bool:
    return work.value < min(FAILING_SHARE * needed, needed - NOISE_ERRORS * work.error)


class Vote(Record):
    """What one miner's test says of the cohort's work."""

    hotkey: str
    size: float
    work: float
    error: float
    likeness: float

    @classmethod
    def of(cls, hotkey: str, signals: Signals | None) -> Self | None:
        if not (signals and signals.finite and (work := signals.work) and work.error):
            return None
        return cls(hotkey=hotkey, size=signals.size, work=work.value, error=work.error, likeness=signals.likeness)

    def belies(self, last: Self) -> bool:
        """Whether it would fail, held against the same miner's `last` test."""
        return falls_far_short(Estimate(self.work, self.error), last.work * math.sqrt(self.size / last.size))

    @property
    def correlation(self) -> float:
        """The cosine of two stock updates, from this one's with the reference, which is a stock update.

        An update of size n is taken for the mean of n stock ones. Then likeness² = n r² / (1 + (n - 1) r), for r.
        """
        squared = max(0.0, self.likeness) ** 2
        excess = squared * (self.size - 1)
        return (excess + math.sqrt(excess**2 + 4 * self.size * squared)) / (2 * self.size)

    def saturation(self, correlation: float, stock_rows: int) -> float:
        """A stock update's, from how near this one's rows are to the most that a row can show."""
        own = min(1.0, max(0.0, self.work) / (self.size * stock_rows * MOST_ROW_WORK)) ** 2
        diluted = own * WorkCurve(correlation).dilution(self.size)
        return diluted / (1 - own + diluted)


@dataclass(frozen=True)
class WorkCurve:
    """The work that an honest update shows for its size. A stock miner has 1 of each.

    Rows dilute each other in an update, so work grows as the root of their number. Two things bend that, and both are
    measured in each round. Rows that teach the same count as a correlated sample's do, so a large batch shows less.
    And a row can be learned only so well, so a small batch shows less.
    """

    correlation: float = 0.0  # of two stock updates
    saturation: float = 0.0  # the square of a stock update's work, over the most that its rows could show

    def dilution(self, size: float) -> float:
        """The square of how much less work each row shows than a stock update's does."""
        return self.saturation + (1 - self.saturation) * size * (1 + self.correlation * (size - 1))

    def work_for(self, size: float) -> float:
        return size / math.sqrt(self.dilution(size))

    def compute_for(self, work: float, size: float) -> float:
        """The compute behind that work, read off the curve's tangent at the `size` that was claimed.

        On a line, noise cancels out over tests. A tangent lies under the curve, so a true claim earns the most.
        """
        growth = (1 - self.saturation) * (1 + self.correlation * (2 * size - 1))  # of the dilution
        power = 1 - size * growth / (2 * self.dilution(size))  # of the size, as which work grows there
        return size * (1 + (work / self.work_for(size) - 1) / power)


class Evidence(Record):
    """One test's signals, where the yardstick's are 1. An update that was refused is all zeros, and has failed."""

    gain: float = 0.0
    work: float = 0.0
    error: float = 0.0  # of the work
    weight: float = 1.0  # of the round, the same for every miner
    harmful: bool = _later(False)
    size: float = _later(0.0)  # of its claim, if its work was measured
    needed: float = _later(0.0)  # the work that an honest update of that size shows
    compute: float = _later(0.0)  # that its work shows. Noise can take it under zero, or over the claim.
    failed: bool = _later(False)  # its work was not measured, or is clearly far under what its claim needs

    @property
    def significance(self) -> float:
        return self.work / self.error


@dataclass(frozen=True)
class Yardstick:
    """What a round's signals are held against."""

    gain: Estimate  # of the validator's reference update
    work: Estimate  # the cohort's, for a stock miner's rows
    curve: WorkCurve = WorkCurve()

    @classmethod
    def of(cls, reference_gain: Estimate, votes: Sequence[Vote], pay: Mapping[str, float], stock_rows: int) -> Self:
        """The cohort's figures are medians, weighted by each hotkey's pay so that idle ones cannot move them."""
        gain = Estimate(reference_gain.value, max(reference_gain.error, TINY))
        if not votes:
            return cls(gain, Estimate(0.0, TINY))
        weights = [pay[vote.hotkey] / max(1.0, vote.size) for vote in votes]  # as a large claim's work is noisier
        correlation = min(MOST_CORRELATION, weighted_median([vote.correlation for vote in votes], weights))
        saturation = weighted_median([vote.saturation(correlation, stock_rows) for vote in votes], weights)
        curve = WorkCurve(correlation, min(MOST_SATURATION, saturation))
        value = weighted_median([vote.work / curve.work_for(vote.size) for vote in votes], weights)
        error = weighted_median([vote.error / curve.work_for(vote.size) for vote in votes], weights)
        return cls(gain, Estimate(value, max(error, TINY)), curve)

    @property
    def weight(self) -> float:
        """A round in which work is hard to measure, as it is early in a run, counts for less."""
        return min(1.0, max(1.0, self.work.value / self.work.error) ** 2 / CLEAR_ERRORS**2)

    def _unit_of(self, work: Estimate) -> Estimate:
        return work * (1 / max(self.work.value, self.work.error))

    def _relative_gain(self, signals: Signals) -> float:
        """As the reference's gain sinks into the noise, gain stops telling miners apart and fades to 1."""
        gain = signals.gain.value * (1 / usual_gain(signals.size)) / max(self.gain.value, self.gain.error)
        if signals.work is None:
            return max(FLOOR, min(0.0, gain))
        clarity = min(1.0, max(0.0, self.gain.value / (CLEAR_ERRORS * self.gain.error)))
        return max(FLOOR, clarity * gain + 1 - clarity)

    def relative(self, signals: Signals) -> Evidence:
        """Clear harm is marked. Short of that, a gain below zero counts as none.

        The floor of work stays clear of the noise, or cutting off bad luck would prove a large claim.
        """
        if not signals.finite:
            return Evidence(weight=self.weight, harmful=True, failed=True)
        harmful = clearly_harms(signals, self.gain)
        gain = self._relative_gain(signals)
        gain = gain if harmful else max(0.0, gain)
        if signals.work is None:
            return Evidence(gain=gain, weight=self.weight, harmful=harmful, failed=True)
        measured = self._unit_of(signals.work)
        work = max(measured.value, min(FLOOR, -HARM_ERRORS * measured.error))
        needed = self.curve.work_for(signals.size)
        return Evidence(
            gain=gain,
            work=work,
            error=measured.error,
            weight=self.weight,
            harmful=harmful,
            size=signals.size,
            needed=needed,
            compute=self.curve.compute_for(work, signals.size),
            failed=falls_far_short(Estimate(work, measured.error), needed),
        )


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
    missed: tuple[bool, ...] = _later(())  # for each of the latest rounds since its first test
    earlier: Pool = _later(Pool())  # the tests that have left the window
    probation: int = _later(PROBATION_TESTS)  # the tests that it has left as a newcomer. Pay on clear proof ends them.
    scale: _StoredScale | None = _later(None)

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
        needed = max(TINY, self._mean(lambda evidence: evidence.needed))
        error = self.error / needed
        shown = self._mean(lambda evidence: evidence.compute)
        shortfall = _beyond_luck(size - shown, LUCK_ERRORS * 2 * error * size)  # compute goes as the square of work
        believed = min(1.0, (self.earlier.rounds + len(self.rounds) + 1) / (THIN_TESTS + 1))
        surplus = self.work / needed - 1
        excess = _beyond_luck(surplus, NOISE_ERRORS * error)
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
        words = [f"{self.compute:.2f} of a stock miner's compute and {self.gain:.2f} of the usual gain"]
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
    hotkeys: dict[str, str] = _later({})  # by the same keys
    votes: tuple[Vote, ...] = _later(())  # of the last few paid miners to pass a test, the newest first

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
        shares = self.shares(miners)
        pay = {miner.hotkey: shares[miner.uid] for miner in miners}
        tests = [vote for miner in miners if (vote := Vote.of(miner.hotkey, signals.get(miner.uid)))]
        skipped = {miner.hotkey for miner in miners if verdicts.get(miner.uid) is Verdict.SKIPPED}
        yardstick = Yardstick.of(reference_gain, self._voting(tests, skipped, pay), pay, spec.inner.stock_rows)
        window = spec.scoring.window
        refused = Evidence(weight=yardstick.weight if signals else 1.0, failed=True)
        before = self.following(miners)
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
        paid = {miner.hotkey for miner in miners if (own := counted.get(_key(miner))) and own.score and own.has_passed}
        earlier = [vote for vote in self.votes if vote.hotkey in skipped]
        latest = [vote for vote in tests if vote.hotkey in paid] + earlier
        votes = tuple(latest[: 2 * LEAST_VOTES])
        standings = type(self)(run=self.run, round=number, counted=self.counted + 1, miners=counted, votes=votes)
        return standings.following(miners)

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
