"""The scoring of 0.1.0 that changed findings in place."""

from collections.abc import Mapping

from template.incentive.signals import Estimate
from template.incentive.standings import Evidence, evidence_of
from template.incentive.verdicts import PASSED, Finding, is_convincing, verdict_on_signals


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
