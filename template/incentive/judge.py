"""One round's judgement: from revealed updates to verdicts, standings, a roster and the next state."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from template.averaging.parts import Layout
from template.averaging.state import State
from template.averaging.workspace import CPU
from template.data.dataset import Dataset, RowId
from template.errors import Setback, first_line
from template.incentive.screen import Refusal, checked_norm
from template.incentive.signals import NOISE_ERRORS, Estimate, Probe, improvement
from template.incentive.standings import Standings, evidence_of
from template.incentive.verdicts import Cohort, Finding, held_but, rosters, ruled
from template.metagraph import Neuron
from template.protocol import Manifest, Verdict
from template.training.devices import free_memory
from template.training.learner import Learner, Losses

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


@dataclass(frozen=True)
class Measured:
    """A round's signals, before any verdict but those of the screen."""

    findings: dict[int, Finding]  # by UID, for every miner
    reference_gain: Estimate
    submissions: dict[int, Submission]  # those that are well formed
    scales: dict[int, float]  # that bring each of them to the reference's norm
    precision: str = "fp32"  # the fastest that the round's signals allow


@dataclass(frozen=True)
class Judgement:
    """What a round comes to: verdicts, standings, and the step that is to be sealed."""

    findings: dict[int, Finding]
    reference_gain: Estimate
    standings: Standings
    state: State
    loss: float  # of `state`, on the validation rows
    roster: dict[int, float] = field(default_factory=dict)  # UID to scale, in the order of the sum
    averaged: Sequence[bytes] = ()


def _dot(one: Tensor, other: Tensor, layout: Layout) -> float:
    """Part by part, since a GPU's routine takes at most 2³¹ values."""
    return float(torch.stack([one[part] @ other[part] for part in layout.ranges]).sum())


class Judge:
    """Tests a round's updates on the learner's device, and chooses the step that the round takes."""

    def __init__(self, learner: Learner, dataset: Dataset) -> None:
        self._learner = learner
        self._dataset = dataset
        self._spec = learner.spec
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
        findings = {uid: self._screened(case.layout, entry) for uid, entry in case.entries.items()}
        submissions = {
            uid: entry
            for uid, entry in sorted(case.entries.items())
            if isinstance(entry, Submission) and findings[uid].verdict is Verdict.MERGED
        }
        try:
            norm = checked_norm(case.reference, case.layout, self._spec.inner)
        except Refusal as refusal:  # as when the learning rate has run down to zero
            raise Setback(f"the validator cannot measure against its own training: {refusal.reason}") from refusal
        scales = {uid: norm / finding.norm for uid, finding in findings.items() if finding.norm}
        if not submissions:
            return Measured(findings, Estimate(0.0, 0.0), submissions, scales)

        def measure_on(device: torch.device) -> Measured:
            layout = case.layout
            weights = case.state.in_workspace()[0].to(device)
            reference = layout.decode_update(case.reference, device)
            probe = Probe(self._learner, self._dataset, weights, reference, case.seed)
            delta = torch.empty_like(reference)  # for each update in turn
            probed = {}
            for uid, submission in submissions.items():
                layout.fill_update(delta, map(submission.part, range(len(layout)))).mul_(scales[uid])
                signals = probe.measure(delta, submission.claimed, uid in with_work)
                probed[uid] = replace(findings[uid], signals=signals, cosine=_dot(delta, reference, layout) / norm**2)
            return Measured(findings | probed, probe.reference_gain, submissions, scales, probe.precision)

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
        """Measure, count the round into the standings, give each update its verdict, and choose the step."""
        measured = self.measure(case)
        gain = measured.reference_gain
        signals = {uid: finding.signals for uid, finding in measured.findings.items() if finding.signals}
        evidence = evidence_of(signals, gain, standings.shares(case.miners))
        skipped = {uid for uid, finding in measured.findings.items() if finding.verdict is Verdict.SKIPPED}
        standings = standings.after(case.round, case.miners, evidence, self._spec.scoring.window, skipped)
        standing = {miner.uid: standings.of(miner) for miner in case.miners}
        cohort = Cohort.of(gain, measured.findings.values(), standing.values())
        findings = {uid: ruled(finding, standing[uid], cohort) for uid, finding in measured.findings.items()}

        for members, length in rosters(findings, standing, cohort):
            total = sum(standing[uid].merge_weight for uid in members) / length
            roster = {uid: measured.scales[uid] * standing[uid].merge_weight / total for uid in members}
            averaged = case.layout.reduce_all([measured.submissions[uid].part for uid in roster], list(roster.values()))
            stepped = case.state.step(averaged, self._spec.outer, case.round)
            fall, loss = self._fall(case.state, stepped, measured.precision)
            if fall.finite and fall.value >= -NOISE_ERRORS * fall.error:
                return Judgement(held_but(findings, roster), gain, standings, stepped, loss, roster, averaged)
            del stepped  # before the next attempt takes as much memory again
        return Judgement(held_but(findings, ()), gain, standings, case.state.halted(), self.validate(case.state).mean)

    def _screened(self, layout: Layout, entry: Submission | Refusal) -> Finding:
        if isinstance(entry, Refusal):
            return Finding(entry.verdict, entry.reason)
        try:
            norm = checked_norm(map(entry.part, range(len(layout))), layout, self._spec.inner, entry.norm)
        except Refusal as refusal:
            return Finding(refusal.verdict, refusal.reason)
        return Finding(norm=norm)
