"""Measuring a round's updates: checking each one's norm, decoding it on a rank's device, and taking its signals."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import torch
from torch import Tensor

from template.averaging.parts import Layout
from template.averaging.state import State
from template.averaging.workspace import CPU
from template.data.dataset import Dataset, RowId
from template.data.shards import Row
from template.errors import BadMessage, Setback, first_line
from template.metagraph import Neuron
from template.protocol import Manifest, Verdict
from template.scoring.signals import ClaimedRows, Estimate, Evaluator, Reading, ScoringRows, Signals, Stop, never
from template.scoring.standings import Standing, Standings
from template.scoring.yardstick import CLEAR_ERRORS
from template.spec import Inner
from template.training.devices import free_memory
from template.training.learner import Learner
from template.training.parallel.lanes import open_lanes

MAX_TRAVEL = 20  # the largest RMS of an update, in units of the spec's steps × learning rate
PASS_BYTES = 3 << 30  # of a device's memory, for a forward pass and its logits
T = TypeVar("T")
log = logging.getLogger(__name__)


class Refusal(Exception):
    """A verdict against one miner for one round, with the reason that goes on its receipt."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.reason = reason


def checked_norm(parts: Iterable[bytes], layout: Layout, inner: Inner, known: float | None = None) -> float:
    """The update's L2 norm, found one part at a time unless it is `known`.

    Muon and AdamW move a weight by about the learning rate in a step at most. That bounds an honest update without
    reference to the other miners, who might all be lying.
    """
    try:
        norm = layout.update_norm(parts) if known is None else known
    except BadMessage as error:
        raise Refusal(Verdict.INVALID, str(error)) from error
    honest_limit = inner.steps * inner.lr * math.sqrt(layout.size)
    if norm > MAX_TRAVEL * honest_limit:
        raise Refusal(Verdict.INVALID, f"its update is huge: {norm / honest_limit:.3g} times what training can move")
    if norm < 1e-9 * honest_limit:
        raise Refusal(Verdict.INVALID, "its update is all but zero")
    return norm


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
class RoundInputs:
    """All that a round is judged on, apart from the miners' updates."""

    round: int
    state: State
    miners: Sequence[Neuron]
    reference: Sequence[bytes]  # the encoded update that the validator trained itself
    seed: str
    standings: Standings  # from before the round

    @property
    def layout(self) -> Layout:
        return self.state.layout.at(self.round)


@dataclass(frozen=True)
class Finding:
    """What a validator has found out about one miner's update in one round."""

    verdict: Verdict = Verdict.MERGED
    reason: str = "its update passed the screen"
    norm: float | None = None
    signals: Signals | None = None
    convincing: bool = False  # it lowered the loss by at least half as much as the reference
    cosine: float = 0.0  # with the reference


@dataclass(frozen=True)
class Packed:
    """An update as it came, and the scale that brings it to the reference's norm."""

    part: Callable[[int], bytes]
    scale: float


def _screening_device(learner: Learner, weights: Tensor | None) -> torch.device:
    """The learner's, if the weights, the reference and one update fit there once it has forgotten its training."""
    if learner.device.type == "cpu":
        return CPU
    learner.free_memory()
    vectors = 3 if weights is None or weights.device == CPU else 2
    needed = vectors * learner.size * torch.float32.itemsize + PASS_BYTES
    return learner.device if free_memory(learner.device) >= needed else CPU


@torch.no_grad()
def _held_weights(learner: Learner, device: torch.device) -> Tensor:
    """As `learner.weights()`, but straight to `device`. The learner must hold its whole model."""
    weights = torch.empty(learner.size, device=device)
    for name, values in learner.named(weights).items():
        values.copy_(learner.parameters[name])
    return weights


class _Vectors:
    """The weights, the reference and one update, decoded on one device."""

    def __init__(
        self, learner: Learner, layout: Layout, weights: Tensor, reference: Sequence[bytes], fresh: Sequence[Row]
    ) -> None:
        self._layout = layout
        self.evaluator = Evaluator(learner, weights, layout.decode_update(reference, weights.device), fresh)
        self._delta = torch.empty_like(weights)  # for each update in turn
        self._held: Packed | None = None

    def delta(self, update: Packed) -> Tensor:
        if update is not self._held:
            self._held = None
            self._layout.fill_update(self._delta, map(update.part, range(len(self._layout)))).mul_(update.scale)
            self._held = update
        return self._delta


class RankEvaluator:
    """Decodes and measures updates on one rank: each time, the one that it was last given.

    If its device fails at decoding, the CPU takes that over.
    With no `weights`, the round's are those that the learner holds.
    """

    def __init__(
        self, learner: Learner, weights: Tensor | None, number: int, reference: Sequence[bytes], fresh: Sequence[Row]
    ) -> None:
        self._learner = learner
        self._layout = Layout(learner.spec.codec, learner.size).at(number)
        self._reference = reference
        self._fresh = fresh
        self._device = _screening_device(learner, weights)
        self._weights = _held_weights(learner, self._device) if weights is None else weights
        self._vectors: _Vectors | None = None

    def _attempt(self, work: Callable[[_Vectors], T]) -> T:
        while True:
            try:
                if self._vectors is None:
                    weights = self._weights.to(self._device)
                    self._vectors = _Vectors(self._learner, self._layout, weights, self._reference, self._fresh)
                return work(self._vectors)
            except RuntimeError as error:
                if self._device == CPU:
                    raise
                cause = first_line(error)
                log.warning("Decoding this round's updates on the CPU, as %s failed: %s", self._device, cause)
                self._device = CPU
                self._vectors = None
                self._weights = self._weights.to(CPU)  # which frees a copy of its own on the device

    def open(self) -> str:
        """Measure the reference. Returns the fastest precision that the round's signals allow."""
        return self._attempt(lambda vectors: vectors.evaluator.precision)

    def take(self, update: Packed) -> None:
        self._update = update

    def gain(self, stop: Stop, size: float = 1.0) -> Reading:
        return self._attempt(lambda on: on.evaluator.gain(on.delta(self._update), stop, size))

    def work(self, gained: Reading, own: ClaimedRows, stop: Stop) -> Reading:
        return self._attempt(lambda on: on.evaluator.work(on.delta(self._update), gained, own, stop))


def is_convincing(signals: Signals, reference_gain: Estimate) -> bool:
    return signals.finite and signals.gain.value >= reference_gain.value / 2 > 0


def gains_clearly(signals: Signals) -> bool:
    return signals.gain.value >= 2 * signals.gain.error


def work_can_wait(signals: Signals, reference_gain: Estimate, standing: Standing) -> bool:
    """Whether the gain alone shows that the update is safe to merge. Then its work only sets pay."""
    clear_yardstick = reference_gain.value >= CLEAR_ERRORS * reference_gain.error
    vouched_for = standing.proven or (clear_yardstick and is_convincing(signals, reference_gain))
    return gains_clearly(signals) and vouched_for


@dataclass(frozen=True)
class Measured:
    """A round's signals, before any verdict but those of the screen."""

    findings: dict[int, Finding]  # by UID, for every miner
    reference_gain: Estimate
    submissions: dict[int, Submission]  # those that are well formed
    scales: dict[int, float]  # that bring each of them to the reference's norm
    precision: str = "fp32"  # the fastest that the round's signals allow


class Measurer:
    """Tests one round's updates as they come, and holds what it has measured. Each lane may have its own thread.

    Raises Setback if there is no sound reference, which leaves the state and standings as they are.
    """

    def __init__(self, learner: Learner, dataset: Dataset, inputs: RoundInputs) -> None:
        self._layout = inputs.layout
        self._inner = learner.spec.inner
        try:
            self.reference_norm = checked_norm(inputs.reference, inputs.layout, self._inner)
        except Refusal as refusal:  # as when the learning rate has run down to zero
            raise Setback(f"the validator cannot measure against its own training: {refusal.reason}") from refusal
        self._rows = ScoringRows(dataset, learner.spec.scoring, inputs.seed)
        weights = inputs.state.in_workspace()[0]
        make = partial(RankEvaluator, number=inputs.round, reference=inputs.reference, fresh=self._rows.fresh)
        self._lanes = open_lanes(learner, weights, make)
        self.lanes = len(self._lanes)
        self._precisions: dict[int, str] = {}  # of each lane that is open
        self._reference_gains: dict[str, Estimate] = {}  # by precision
        self._submissions: dict[int, Submission] = {}
        self._scales: dict[int, float] = {}
        self._first: dict[int, Finding] = {}  # as each update's test left it
        self._pending: dict[int, Reading] = {}
        self._finished: dict[int, Finding] = {}  # once the work that was pending has been measured

    @property
    def pending(self) -> list[int]:
        """The UIDs whose work is yet to be measured."""
        return list(self._pending)

    def open(self, lane: int = 0) -> None:
        """Measure the reference there, which the lane's first test would do otherwise."""
        if lane not in self._precisions:
            self._precisions[lane] = self._lanes[lane].run(RankEvaluator.open)

    def close(self) -> None:
        """Give back the lanes' memory."""
        for lane in self._lanes:
            lane.close()

    def test(
        self,
        uid: int,
        submission: Submission,
        lane: int = 0,
        stop: Stop = never,
        *,
        standing: Standing | None = None,
        with_work: bool = False,
        size: float | None = None,
    ) -> None:
        """Measure an update's gain and, if that is enough, its work. Raises Interrupted, and then keeps nothing.

        Given the miner's `standing`, work that only sets pay is left pending. An audit asks for what a receipt states:
        `with_work` however little it gains, and at that `size` in place of its claim's.
        """
        parts = map(submission.part, range(len(self._layout)))
        try:
            norm = checked_norm(parts, self._layout, self._inner, submission.norm)
        except Refusal as refusal:
            self._first[uid] = Finding(refusal.verdict, refusal.reason)
            return
        scale = self.reference_norm / norm
        self._hand_over(submission, scale, lane)
        reading = self._lanes[lane].run(RankEvaluator.gain, stop, size or self._inner.size_of(len(submission.claimed)))
        waits = standing is not None and work_can_wait(reading.signals, reading.reference_gain, standing)
        if with_work or (reading.signals.work_pending and not waits):
            reading = self._lanes[lane].run(RankEvaluator.work, reading, self._rows.own(submission.claimed), stop)
        self._submissions[uid] = submission
        self._scales[uid] = scale
        self._reference_gains.setdefault(reading.signals.precision, reading.reference_gain)
        self._first[uid] = Finding(norm=norm, signals=reading.signals, cosine=reading.cosine)
        if reading.signals.work_pending:
            self._pending[uid] = reading

    def measure_work(self, uid: int, lane: int = 0, stop: Stop = never) -> None:
        """Measure work that is pending. Raises Interrupted, and then it still is."""
        submission = self._submissions[uid]
        self._hand_over(submission, self._scales[uid], lane)
        reading = self._lanes[lane].run(
            RankEvaluator.work, self._pending[uid], self._rows.own(submission.claimed), stop
        )
        self._reference_gains.setdefault(reading.signals.precision, reading.reference_gain)
        self._finished[uid] = replace(self._first[uid], signals=reading.signals)
        del self._pending[uid]

    def _hand_over(self, submission: Submission, scale: float, lane: int) -> None:
        self.open(lane)
        part = submission.part
        if self._lanes[lane].remote:  # another process, which has no blobs
            part = [part(index) for index in range(len(self._layout))].__getitem__
        self._lanes[lane].run(RankEvaluator.take, Packed(part, scale))

    def deciding(self, entries: Mapping[int, Submission | Refusal]) -> Measured:
        """What the roster is chosen on. Work that could wait is left out, so spare time changes no verdict."""
        return self._gathered(entries, self._first)

    def measured(self, entries: Mapping[int, Submission | Refusal]) -> Measured:
        """All that is known. Each Submission among `entries` must have been tested."""
        return self._gathered(entries, self._first | self._finished)

    def _gathered(self, entries: Mapping[int, Submission | Refusal], tested: Mapping[int, Finding]) -> Measured:
        findings = {
            uid: Finding(entry.verdict, entry.reason) if isinstance(entry, Refusal) else tested[uid]
            for uid, entry in entries.items()
        }
        signals = {uid: finding.signals for uid, finding in sorted(findings.items()) if finding.signals}
        if not signals:
            return Measured(findings, Estimate(0.0, 0.0), {}, {})
        gain = self._reference_gains[_finest({each.precision for each in signals.values()})]
        submissions = {uid: self._submissions[uid] for uid in signals}
        scales = {uid: self._scales[uid] for uid in signals}
        return Measured(findings, gain, submissions, scales, _finest(set(self._precisions.values())))


def _finest(precisions: set[str]) -> str:
    return min(precisions, key=("fp32", "fp16", "bf16").index)
