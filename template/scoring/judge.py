"""From signals to verdicts. `decide` chooses the roster before the seal, and `settle` counts the round after it.

All else here is pure.
"""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from template.averaging.state import State
from template.data.dataset import Dataset
from template.protocol import Verdict
from template.scoring.measure import Finding, Measured, RoundInputs, gains_clearly, is_convincing
from template.scoring.signals import NOISE_ERRORS, Estimate, Signals, improvement
from template.scoring.standings import Standing, Standings
from template.spec import Spec
from template.training.learner import Learner, Losses

LEAST_COSINE = -0.1  # with the reference, of an update that is merged
STEP_LENGTHS = (1.0, 0.5, 0.25)  # the mean of a few updates is noisy, and a full step along it can overshoot
MOST_SHARE = 0.25  # of one member, in a roster that is large enough
MOST_OVER_EQUAL = 1.5  # in a smaller one, times an equal share


@dataclass(frozen=True)
class Ruling:
    """A verdict, with the reason that goes on the miner's receipt."""

    verdict: Verdict
    reason: str


PASSED = Ruling(Finding.verdict, Finding.reason)
RAISED = "its update passed, but the average with it raised the loss"
NO_STAKE = "it passed, and this validator lacks the stake to seal"
LATE = "its update passed, but was tested after the seal"


def verdict_on_signals(signals: Signals, cosine: float, reference_gain: Estimate) -> Ruling:
    """On this round's measurements alone."""
    gain = signals.gain.value
    if not signals.finite:
        return Ruling(Verdict.HARMFUL, "its update made the loss overflow")
    too_little = signals.work is None and not signals.work_pending
    if too_little and gain < 0:
        return Ruling(Verdict.HARMFUL, f"its update raised the loss on fresh rows by {-gain:.2g}")
    if too_little:
        reason = f"its update lowered the loss by {gain:.2g}, and an honest one by {reference_gain.value:.2g}"
        return Ruling(Verdict.NO_GAIN, reason)
    if cosine < LEAST_COSINE:
        # Random weights are all but symmetric: an update reversed lowers their loss too, and cancels honest ones.
        return Ruling(Verdict.HELD, "its update points against an honest one")
    if gain < min(0, reference_gain.value) - 2 * signals.gain.error:
        # Of many hotkeys that send one harmful update, some will show work by chance.
        return Ruling(Verdict.HELD, "its update raised the loss, and by more than an honest one")
    clear_work = signals.work is not None and signals.work.value > NOISE_ERRORS * signals.work.error
    if not (gains_clearly(signals) or clear_work):
        # Late in a run gain cannot tell a harmful update from a good one, and a standing vouches only for the past.
        return Ruling(Verdict.HELD, "its update shows neither clear gain nor clear work in this round")
    return PASSED


@dataclass(frozen=True)
class Cohort:
    """What one update's verdict needs to know of the rest of the round."""

    reference_gain: Estimate
    anyone_proven: bool
    anyone_convincing: bool  # of those whose signals pass

    @classmethod
    def of(cls, reference_gain: Estimate, findings: Iterable[Finding], standings: Collection[Standing]) -> Self:
        passing = (
            finding.signals
            for finding in findings
            if finding.signals and verdict_on_signals(finding.signals, finding.cosine, reference_gain) == PASSED
        )
        anyone_convincing = any(is_convincing(signals, reference_gain) for signals in passing)
        return cls(reference_gain, any(standing.proven for standing in standings), anyone_convincing)

    def trusts(self, standing: Standing, convincing: bool) -> bool:
        """The proven miners. While there are none, the convincing updates. While there are none of those, all."""
        if self.anyone_proven:
            return standing.proven
        return convincing or not self.anyone_convincing

    def weight_of(self, standing: Standing, claim: float) -> float:
        """In the average: its claim, as far as its standing bears that out. While no one is proven, claims are all."""
        return min(claim, standing.merge_weight) if self.anyone_proven else claim


def verdict_of(signals: Signals, cosine: float, standing: Standing, cohort: Cohort) -> Ruling:
    """The verdict on a measured update. `standing` is its miner's, with this round counted unless work is pending."""
    ruling = verdict_on_signals(signals, cosine, cohort.reference_gain)
    convincing = is_convincing(signals, cohort.reference_gain)
    if ruling != PASSED or cohort.trusts(standing, convincing):
        return ruling
    if standing.error and standing.shows_no_work:
        return Ruling(Verdict.NO_WORK, "its updates help its own rows no more than they help any others")
    if not convincing and standing.significance < 2:
        return Ruling(Verdict.HELD, "its update passed, but shows neither clear gain nor work yet")
    return PASSED


def ruled(finding: Finding, standing: Standing, cohort: Cohort) -> Finding:
    """The finding with its verdict. One that was never measured has its verdict already."""
    if (signals := finding.signals) is None:
        return finding
    ruling = verdict_of(signals, finding.cosine, standing, cohort)
    return replace(
        finding,
        verdict=ruling.verdict,
        reason=ruling.reason,
        signals=signals if signals.finite else None,
        convincing=is_convincing(signals, cohort.reference_gain),
    )


def rosters(
    findings: Mapping[int, Finding], standings: Mapping[int, Standing], cohort: Cohort
) -> list[tuple[list[int], float]]:
    """The UIDs to try in turn, each list with the length of its step: all that passed, and then only the trusted."""
    passed = sorted(uid for uid, finding in findings.items() if finding.verdict is Verdict.MERGED)
    trusted = [uid for uid in passed if cohort.trusts(standings[uid], findings[uid].convincing)]
    everyone = [(passed, 1.0)] if passed != trusted else []
    return everyone + [(trusted, length) for length in STEP_LENGTHS if trusted]


def held_but(findings: Mapping[int, Finding], roster: Container[int], reason: str = RAISED) -> dict[int, Finding]:
    """The findings once the step has been taken with `roster` alone."""
    left_out = [uid for uid, finding in findings.items() if finding.verdict is Verdict.MERGED and uid not in roster]
    return dict(findings) | {uid: replace(findings[uid], verdict=Verdict.HELD, reason=reason) for uid in left_out}


def capped(weights: Mapping[int, float]) -> dict[int, float]:
    """Cut the heaviest down until none can steer the step. Only a member that is alone has over half."""
    most = min(0.5, max(MOST_SHARE, MOST_OVER_EQUAL / len(weights)))
    ordered = sorted(weights.values(), reverse=True)
    for cut in range(len(ordered)):
        if (room := 1 - cut * most) <= 0:
            break
        ceiling = most * sum(ordered[cut:]) / room
        if ordered[cut] <= ceiling:
            return {uid: min(weight, ceiling) for uid, weight in weights.items()}
    return dict.fromkeys(weights, 1.0)


class HeldOut:
    """The loss of a state on the validation rows, by which a step is checked. It remembers the last few."""

    def __init__(self, learner: Learner, dataset: Dataset) -> None:
        self._learner = learner
        self._dataset = dataset
        self._known: dict[tuple[str, str], Losses] = {}  # by state hash and precision

    def losses(self, state: State, precision: str = "fp32") -> Losses:
        if (key := (state.hash, precision)) not in self._known:
            learner = self._learner
            learner.load(state.in_workspace()[0])
            rows = self._dataset.held_out(self._dataset.index.validation, learner.spec.scoring.validation_rows)
            self._known = dict(list(self._known.items())[-5:]) | {key: learner.losses(rows, precision)}
        return self._known[key]

    def fall(self, before: State, after: State, precision: str) -> tuple[Estimate, float]:
        """The fall in loss, and the loss after it. An overflow in 16 bits is not held against the step."""
        losses = self.losses(before, precision), self.losses(after, precision)
        fall = Estimate.of(improvement(*losses))
        return (fall, losses[1].mean) if fall.finite or precision == "fp32" else self.fall(before, after, "fp32")


@dataclass(frozen=True)
class Decision:
    """The step that is to be sealed, and the verdicts behind it."""

    findings: dict[int, Finding]
    state: State  # after the step
    loss: float  # of that state, on the validation rows
    roster: dict[int, float] = field(default_factory=dict)  # UID to scale, in the order of the sum
    averaged: Sequence[bytes] = ()


@dataclass(frozen=True)
class Settlement:
    """What a round comes to once all is measured: every miner's verdict and signals, and the new standings."""

    findings: dict[int, Finding]
    reference_gain: Estimate
    standings: Standings


def _counted(inputs: RoundInputs, measured: Measured, spec: Spec) -> Standings:
    """The standings with this round in them. An update whose work is pending counts as one that was skipped."""
    findings = measured.findings
    signals = {uid: finding.signals for uid, finding in findings.items() if finding.signals}
    pending = {uid: Verdict.SKIPPED for uid in signals if signals[uid].work_pending}
    verdicts = {uid: finding.verdict for uid, finding in findings.items()} | pending
    whole = {uid: signals[uid] for uid in signals if uid not in pending}
    return inputs.standings.after(inputs.round, inputs.miners, verdicts, whole, measured.reference_gain, spec)


def _ruled(measured: Measured, standing: Mapping[int, Standing]) -> tuple[dict[int, Finding], Cohort]:
    """Every finding with its verdict, and the cohort that they were held against."""
    cohort = Cohort.of(measured.reference_gain, measured.findings.values(), standing.values())
    return {uid: ruled(finding, standing[uid], cohort) for uid, finding in measured.findings.items()}, cohort


def _roster(measured: Measured, members: Mapping[int, float], length: float) -> dict[int, float]:
    """Each member's scale in the average, from its weight."""
    weights = capped(members)
    total = sum(weights.values()) / length
    return {uid: measured.scales[uid] * weights[uid] / total for uid in members}


def decide(
    inputs: RoundInputs, measured: Measured, spec: Spec, held_out: HeldOut, may_retry: Callable[[], bool] = lambda: True
) -> Decision:
    """Give each update its verdict, and choose the first roster whose step does not raise the held-out loss."""
    standings = _counted(inputs, measured, spec)
    standing = {miner.uid: standings.of(miner) for miner in inputs.miners}
    findings, cohort = _ruled(measured, standing)
    claims = {uid: spec.inner.size_of(len(submission.claimed)) for uid, submission in measured.submissions.items()}
    for members, length in rosters(findings, standing, cohort):
        roster = _roster(measured, {uid: cohort.weight_of(standing[uid], claims[uid]) for uid in members}, length)
        averaged = inputs.layout.reduce_all([measured.submissions[uid].part for uid in roster], list(roster.values()))
        state = inputs.state.step(averaged, spec.outer, inputs.round)
        fall, loss = held_out.fall(inputs.state, state, measured.precision)
        if fall.finite and fall.value >= -NOISE_ERRORS * fall.error:
            return Decision(held_but(findings, roster), state, loss, roster, averaged)
        del averaged, state  # before the next attempt takes as much memory again
        if not may_retry():
            break
    return Decision(held_but(findings, ()), inputs.state.halted(), held_out.losses(inputs.state).mean)


def settle(
    inputs: RoundInputs, measured: Measured, spec: Spec, decision: Decision, *, may_seal: bool = True
) -> Settlement:
    """Count the round. A verdict from before the seal stands, but a validator that may not seal has merged nothing."""
    standings = _counted(inputs, measured, spec)
    findings, _ = _ruled(measured, {miner.uid: standings.of(miner) for miner in inputs.miners})
    findings = held_but(findings, decision.roster, LATE)
    for uid, before in decision.findings.items():
        if before.verdict is not Verdict.SKIPPED:
            findings[uid] = replace(before, signals=findings[uid].signals)
    return Settlement(findings if may_seal else held_but(findings, (), NO_STAKE), measured.reference_gain, standings)
