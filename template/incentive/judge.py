"""One round's judgement: from revealed updates to verdicts, standings, a roster and the next state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from template.averaging.state import State
from template.incentive.screen import Refusal, checked_norm
from template.incentive.signals import Estimate, Probe, Signals, improvement
from template.incentive.standings import NOISE_ERRORS, Cohort, Standing, Standings, weighted_median
from template.metagraph import Neuron
from template.protocol import Verdict
from template.training.dataset import Dataset, RowId
from template.training.learner import Learner, Losses


@dataclass(frozen=True)
class Submission:
    """A revealed update. Its parts are read as they are needed, so that only one update is in memory."""

    claimed: Sequence[RowId]
    part: Callable[[int], bytes]


@dataclass
class Finding:
    verdict: Verdict = Verdict.MERGED
    reason: str = "its update passed the screen"
    norm: float | None = None
    signals: Signals | None = None

    def refuse(self, verdict: Verdict, reason: str) -> None:
        self.verdict, self.reason = verdict, reason


@dataclass(frozen=True)
class Judgement:
    findings: dict[int, Finding]  # by UID, for every miner
    standings: Standings
    state: State
    loss: float  # of `state`, on the validation rows
    roster: dict[int, float] = field(default_factory=dict)  # UID to scale, in the order of the sum
    averaged: Sequence[bytes] = ()


class Judge:
    def __init__(self, learner: Learner, dataset: Dataset) -> None:
        self._learner, self._dataset, self._spec = learner, dataset, learner.spec
        self._by_hash: dict[str, Losses] = {}

    def validate(self, state: State) -> Losses:
        """The state's losses on the validation rows."""
        if state.hash not in self._by_hash:
            self._learner.load(state.weights)
            rows = self._dataset.held_out(self._dataset.index.validation, self._spec.scoring.validation_rows)
            self._by_hash = dict(list(self._by_hash.items())[-3:]) | {state.hash: self._learner.losses(rows)}
        return self._by_hash[state.hash]

    def judge(
        self,
        number: int,
        state: State,
        standings: Standings,
        miners: Sequence[Neuron],
        entries: Mapping[int, Submission | Refusal],
        seed: str,
    ) -> Judgement:
        """Judge round `number`. `entries` has one for each miner's UID."""
        findings = {uid: Finding() for uid in entries}
        submissions = self._screen(state, entries, findings)
        pay = standings.shares(miners)
        norms = {uid: norm for uid, finding in findings.items() if (norm := finding.norm)}
        reference = weighted_median(list(norms.values()), [pay[uid] for uid in norms]) if norms else 0.0
        scales = {uid: reference / norm for uid, norm in norms.items()}
        signals = dict(self._measure(state, submissions, scales, seed, findings))

        evidence = {}
        if signals:
            cohort = Cohort.of(list(signals.values()), [pay[uid] for uid in signals])
            for uid, measured in signals.items():
                evidence[uid] = cohort.relative(measured)
                if cohort.refuses(measured.gain):
                    reason = f"its update raised the loss on fresh rows by {-measured.gain.value:.2g} nats a token"
                    findings[uid].refuse(Verdict.HARMFUL, reason)
        standings = standings.after(number, miners, evidence, self._spec.scoring.window)
        standing = {miner.uid: standings.of(miner) for miner in miners}

        for members in self._rosters(findings, standing):
            total = sum(standing[uid].merge_weight for uid in members)
            roster = {uid: scales[uid] * standing[uid].merge_weight / total for uid in members}
            averaged = [
                state.layout.reduce(index, (submissions[uid].part(index) for uid in roster), list(roster.values()))
                for index in range(len(state.layout))
            ]
            stepped = state.step(averaged, self._spec.outer)
            fall = Estimate.of(improvement(self.validate(state), self.validate(stepped)))
            if fall.finite and fall.value >= -NOISE_ERRORS * fall.error:
                return Judgement(findings, standings, stepped, self.validate(stepped).mean, roster, averaged)
        return Judgement(findings, standings, state.halted(), self.validate(state).mean)

    def _screen(
        self, state: State, entries: Mapping[int, Submission | Refusal], findings: dict[int, Finding]
    ) -> dict[int, Submission]:
        sound = {}
        for uid, entry in sorted(entries.items()):
            try:
                if isinstance(entry, Refusal):
                    raise entry
                parts = map(entry.part, range(len(state.layout)))
                findings[uid].norm, sound[uid] = checked_norm(parts, state.layout, self._spec.inner), entry
            except Refusal as refusal:
                findings[uid].refuse(refusal.verdict, refusal.reason)
        return sound

    def _measure(
        self,
        state: State,
        submissions: Mapping[int, Submission],
        scales: Mapping[int, float],
        seed: str,
        findings: dict[int, Finding],
    ) -> Iterator[tuple[int, Signals]]:
        if not submissions:
            return
        probe = Probe(self._learner, self._dataset, state.weights, seed)
        for uid, submission in submissions.items():
            delta = state.layout.decode_update(map(submission.part, range(len(state.layout))))
            signals = probe.measure(delta.mul_(scales[uid]), submission.claimed)
            if signals.gain.finite and signals.work.finite:
                findings[uid].signals = signals
                yield uid, signals
            else:
                findings[uid].refuse(Verdict.HARMFUL, "its update made the loss overflow")

    @staticmethod
    def _rosters(findings: dict[int, Finding], standing: Mapping[int, Standing]) -> Iterator[list[int]]:
        """The rosters to try, in turn. Asking for the next one marks the members that it drops."""
        members = sorted(uid for uid, finding in findings.items() if finding.verdict is Verdict.MERGED)
        proven = {uid for uid in standing if standing[uid].proven} or set(members)
        for uid in [uid for uid in members if uid not in proven and standing[uid].shows_no_work]:
            findings[uid].refuse(Verdict.NO_WORK, "its updates help its own rows no more than they help any others")
            members.remove(uid)
        while members:
            yield members
            kept = [uid for uid in members if uid in proven] if set(members) - proven else []
            for uid in set(members) - set(kept):
                findings[uid].refuse(Verdict.HELD, "its update passed, but the average with it raised the loss")
            members = kept
