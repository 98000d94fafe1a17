"""The scoring of 0.1.0 that changed findings in place, and measured gain and work in one call."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from template.data.dataset import Dataset, RowId
from template.incentive.gauge import Draw, Gauge
from template.incentive.signals import Estimate, Signals
from template.incentive.standings import Evidence, evidence_of
from template.incentive.verdicts import PASSED, Finding, is_convincing, verdict_on_signals
from template.training.learner import Learner


class Probe:
    """A `Gauge` that draws its own rows."""

    def __init__(self, learner: Learner, dataset: Dataset, weights: Tensor, reference: Tensor, seed: str) -> None:
        self._draw = Draw(dataset, learner.spec.scoring, seed)
        self._gauge = Gauge(learner, weights, reference, self._draw.fresh)
        self.precision = self._gauge.precision
        self.reference_gain = self._gauge.reference_gain(self.precision)

    def measure(self, delta: Tensor, claimed: Sequence[RowId], with_work: bool = False) -> Signals:
        reading = self._gauge.gain(delta)
        if with_work or reading.signals.owed:
            reading = self._gauge.work(delta, reading, self._draw.own(claimed))
        return reading.signals


def weigh(findings: Mapping[int, Finding], reference_gain: Estimate, pay: Mapping[int, float]) -> dict[int, Evidence]:
    """Give each finding the verdict of its signals, and return the round's evidence."""
    signals = {uid: finding.signals for uid, finding in findings.items() if finding.signals}
    for uid, measured in signals.items():
        finding = findings[uid]
        finding.signals = measured if measured.finite else None
        finding.convincing = is_convincing(measured, reference_gain)
        if (ruling := verdict_on_signals(measured, finding.cosine, reference_gain)) != PASSED:
            finding.verdict = ruling.verdict
            finding.reason = ruling.reason
    return evidence_of(signals, reference_gain, pay)
