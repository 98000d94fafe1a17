"""One round's judgement: from revealed updates to verdicts, standings, a roster and the next state."""

import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from template.averaging.parts import Layout
from template.averaging.state import State
from template.averaging.workspace import CPU
from template.errors import Setback, first_line
from template.incentive.screen import Refusal, checked_norm
from template.incentive.signals import NOISE_ERRORS, Estimate, Probe, Signals, improvement
from template.incentive.standings import Evidence, Standing, Standings, Yardstick
from template.metagraph import Neuron
from template.protocol import Manifest, Verdict
from template.training.dataset import Dataset, RowId
from template.training.devices import free_memory
from template.training.learner import Learner, Losses

LEAST_COSINE = -0.1  # with the reference, of an update that is merged
PASS_BYTES = 3 << 30  # of a device's memory, for a forward pass and its logits
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    """A revealed update. Its parts are read as they are needed, so that only one update is in memory."""

    claimed: Sequence[RowId]
    part: Callable[[int], bytes]
    norm: float | None = None  # if it was found as the parts arrived

    @classmethod
    def of(cls, manifest: Manifest, stream: Sequence[RowId], read: Callable[[str], bytes]) -> Self:
        return cls(stream[: manifest.rows], lambda index: read(manifest.parts[index]))


@dataclass(frozen=True)
class Case:
    """All that a round is judged on."""

    round: int
    state: State
    miners: Sequence[Neuron]
    entries: Mapping[int, Submission | Refusal]  # by UID, one for each miner
    reference: Sequence[bytes]  # the encoded update that the validator trained itself
    seed: str

    @property
    def layout(self) -> Layout:
        return self.state.layout.at(self.round)


@dataclass
class Finding:
    verdict: Verdict = Verdict.MERGED
    reason: str = "its update passed the screen"
    norm: float | None = None
    signals: Signals | None = None
    convincing: bool = False  # it lowered the loss by at least half as much as the reference
    cosine: float = 0.0  # with the reference

    def refuse(self, verdict: Verdict, reason: str) -> None:
        self.verdict, self.reason = verdict, reason


@dataclass(frozen=True)
class Measured:
    findings: dict[int, Finding]  # by UID, for every miner
    reference_gain: Estimate
    submissions: dict[int, Submission]  # those that are well formed
    scales: dict[int, float]  # that bring each of them to the reference's norm
    precision: str = "fp32"  # the fastest that the round's signals allow


@dataclass(frozen=True)
class Judgement:
    findings: dict[int, Finding]
    reference_gain: Estimate
    standings: Standings
    state: State
    loss: float  # of `state`, on the validation rows
    roster: dict[int, float] = field(default_factory=dict)  # UID to scale, in the order of the sum
    averaged: Sequence[bytes] = ()


def weigh(findings: Mapping[int, Finding], reference_gain: Estimate, pay: Mapping[int, float]) -> dict[int, Evidence]:
    """Hold each miner's signals against the round's yardstick, and refuse the updates that gain too little."""
    for finding in findings.values():
        if finding.signals and not all(e.finite for e in (finding.signals.gain, finding.signals.work) if e):
            finding.signals = None
            finding.refuse(Verdict.HARMFUL, "its update made the loss overflow")
    signals = {uid: finding.signals for uid, finding in findings.items() if finding.signals}
    works = {uid: measured.work for uid, measured in signals.items() if measured.work and measured.work.error}
    yardstick = Yardstick.of(reference_gain, list(works.values()), [pay[uid] for uid in works])
    for uid, measured in signals.items():
        gain = measured.gain.value
        findings[uid].convincing = gain >= reference_gain.value / 2 > 0
        if measured.work is None and gain < 0:
            findings[uid].refuse(Verdict.HARMFUL, f"its update raised the loss on fresh rows by {-gain:.2g}")
        elif measured.work is None:
            reason = f"its update lowered the loss by {gain:.2g}, and an honest one by {reference_gain.value:.2g}"
            findings[uid].refuse(Verdict.NO_GAIN, reason)
        elif findings[uid].cosine < LEAST_COSINE:
            # Random weights are all but symmetric: an update reversed lowers their loss too, and cancels honest ones.
            findings[uid].refuse(Verdict.HELD, "its update points against an honest one")
        elif gain < min(0, reference_gain.value) - 2 * measured.gain.error:
            # Of many hotkeys that send one harmful update, some will show work by chance.
            findings[uid].refuse(Verdict.HELD, "its update raised the loss, and by more than an honest one")
        elif gain < 2 * measured.gain.error and measured.work.value <= NOISE_ERRORS * measured.work.error:
            # Late in a run gain cannot tell a harmful update from a good one, and a standing vouches only for the past.
            findings[uid].refuse(Verdict.HELD, "its update shows neither clear gain nor clear work in this round")
    return {uid: yardstick.relative(measured) for uid, measured in signals.items()}


def _attempts(findings: Mapping[int, Finding], standing: Mapping[int, Standing]) -> Iterator[tuple[list[int], float]]:
    """The rosters to try in turn, each with the length of its step."""
    passed = sorted(uid for uid, finding in findings.items() if finding.verdict is Verdict.MERGED)
    convincing = {uid for uid in passed if findings[uid].convincing}
    proven = {uid for uid in standing if standing[uid].proven} or convincing or set(passed)  # or the next best
    for uid in set(passed) - proven:
        if standing[uid].shows_no_work:
            findings[uid].refuse(Verdict.NO_WORK, "its updates help its own rows no more than they help any others")
        elif uid not in convincing and standing[uid].significance < 2:
            findings[uid].refuse(Verdict.HELD, "its update passed, but shows neither clear gain nor work yet")
    members = [uid for uid in passed if findings[uid].verdict is Verdict.MERGED]
    trusted = [uid for uid in members if uid in proven]
    if members != trusted:
        yield members, 1.0
    if trusted:
        # The mean of a few updates is noisy, and a full step along it can overshoot in every round.
        yield from ((trusted, length) for length in (1.0, 0.5, 0.25))


def _hold(findings: Mapping[int, Finding], but: Container[int]) -> None:
    for uid, finding in findings.items():
        if finding.verdict is Verdict.MERGED and uid not in but:
            finding.refuse(Verdict.HELD, "its update passed, but the average with it raised the loss")


def _dot(one: Tensor, other: Tensor, layout: Layout) -> float:
    """Part by part, since a GPU's routine takes at most 2³¹ values."""
    return float(torch.stack([one[part] @ other[part] for part in layout.ranges]).sum())


class Judge:
    """Tests a round's updates on the learner's device, and chooses the step that the round takes."""

    def __init__(self, learner: Learner, dataset: Dataset) -> None:
        self._learner, self._dataset, self._spec = learner, dataset, learner.spec
        self._validated: dict[tuple[str, str], Losses] = {}  # the latest, by state hash and precision

    def validate(self, state: State, precision: str = "fp32") -> Losses:
        """The state's losses on the validation rows."""
        if (key := (state.hash, precision)) not in self._validated:
            self._learner.load(state.in_workspace()[0])
            rows = self._dataset.held_out(self._dataset.index.validation, self._spec.scoring.validation_rows)
            self._validated = dict(list(self._validated.items())[-5:]) | {key: self._learner.losses(rows, precision)}
        return self._validated[key]

    def measure(self, case: Case, with_work: Container[int] = ()) -> Measured:
        """Raises Setback if there is no sound reference, which leaves the state and standings as they are.

        The UIDs `with_work` have theirs measured even if they gain too little.
        """
        findings = {uid: Finding() for uid in case.entries}
        submissions = self._screen(case.layout, case.entries, findings)
        try:
            norm = checked_norm(case.reference, case.layout, self._spec.inner)
        except Refusal as refusal:  # as when the learning rate has run down to zero
            raise Setback(f"the validator cannot measure against its own training: {refusal.reason}") from refusal
        scales = {uid: norm / finding.norm for uid, finding in findings.items() if finding.norm}
        if not submissions:
            return Measured(findings, Estimate(0.0, 0.0), submissions, scales)

        def measure_on(device: torch.device) -> Measured:
            layout, weights = case.layout, case.state.in_workspace()[0].to(device)
            reference = layout.decode_update(case.reference, device)
            probe = Probe(self._learner, self._dataset, weights, reference, case.seed)
            delta = torch.empty_like(reference)  # for each update in turn
            for uid, submission in submissions.items():
                layout.fill_update(delta, map(submission.part, range(len(layout)))).mul_(scales[uid])
                findings[uid].signals = probe.measure(delta, submission.claimed, uid in with_work)
                findings[uid].cosine = _dot(delta, reference, layout) / norm**2
            return Measured(findings, probe.reference_gain, submissions, scales, probe.precision)

        if (device := self._screening_device(case.state)) != CPU:
            try:
                return measure_on(device)
            except RuntimeError as error:
                log.warning("Decoding this round's updates on the CPU, as %s failed: %s", device, first_line(error))
        return measure_on(CPU)

    def _screening_device(self, state: State) -> torch.device:
        """The learner's, if the weights, the reference and one update fit there once it has forgotten its training."""
        learner = self._learner
        if learner.device.type == "cpu":
            return CPU
        learner.rest()
        vectors = 3 if state.layout.workspace.device == CPU else 2
        fits = free_memory(learner.device) >= vectors * state.weights.nbytes + PASS_BYTES
        return learner.device if fits else CPU

    def _fall(self, before: State, after: State, precision: str) -> tuple[Estimate, float]:
        """The fall in held-out loss, and the loss after it. An overflow in 16 bits is not held against the step."""
        losses = self.validate(before, precision), self.validate(after, precision)
        fall = Estimate.of(improvement(*losses))
        return (fall, losses[1].mean) if fall.finite or precision == "fp32" else self._fall(before, after, "fp32")

    def judge(self, case: Case, standings: Standings) -> Judgement:
        state, measured = case.state, self.measure(case)
        findings, gain = measured.findings, measured.reference_gain
        submissions, scales = measured.submissions, measured.scales
        evidence = weigh(findings, gain, standings.shares(case.miners))
        skipped = {uid for uid, finding in findings.items() if finding.verdict is Verdict.SKIPPED}
        standings = standings.after(case.round, case.miners, evidence, self._spec.scoring.window, skipped)
        standing = {miner.uid: standings.of(miner) for miner in case.miners}

        for members, length in _attempts(findings, standing):
            total = sum(standing[uid].merge_weight for uid in members) / length
            roster = {uid: scales[uid] * standing[uid].merge_weight / total for uid in members}
            averaged = case.layout.reduce_all([submissions[uid].part for uid in roster], list(roster.values()))
            stepped = state.step(averaged, self._spec.outer, case.round)
            fall, loss = self._fall(state, stepped, measured.precision)
            if fall.finite and fall.value >= -NOISE_ERRORS * fall.error:
                _hold(findings, but=roster)
                return Judgement(findings, gain, standings, stepped, loss, roster, averaged)
            del stepped  # before the next attempt takes as much memory again
        _hold(findings, but=())
        return Judgement(findings, gain, standings, state.halted(), self.validate(state).mean)

    def _screen(
        self, layout: Layout, entries: Mapping[int, Submission | Refusal], findings: dict[int, Finding]
    ) -> dict[int, Submission]:
        sound = {}
        for uid, entry in sorted(entries.items()):
            try:
                if isinstance(entry, Refusal):
                    raise entry
                parts = map(entry.part, range(len(layout)))
                findings[uid].norm, sound[uid] = checked_norm(parts, layout, self._spec.inner, entry.norm), entry
            except Refusal as refusal:
                findings[uid].refuse(refusal.verdict, refusal.reason)
        return sound
