"""Where a finished round is reported: the event log, the readable log, Prometheus and the trackers."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, start_http_server
from rich.filesize import decimal

from template.report.archive import archiving
from template.report.journal import write_event
from template.report.subnet_metrics import SubnetMetrics
from template.report.trackers import Tracker, start_trackers
from template.settings import Monitoring

GAUGES = {
    "round": "The last round that was finished",
    "time": "When it was finished, in seconds since 1970",
    "sealed": "1 if it had a seal that counts, and otherwise 0",
    "run_ended": "1 from when the owner ends the run until another starts, and otherwise 0",
    "loss": "The held-out loss, on a validator",
    "train_loss": "The mean loss of the round's training, on a miner",
    "tokens_per_second": "While training",
    "weight": "This miner's share, from the validator that sealed",
    "offered": "Updates that were committed in the last round, on a validator",
    "tested": "Of those, the ones that it tested before its seal",
    "capacity": "Updates that a validator can test in a round",
}
IN_A_RUN = ("train_loss", "tokens_per_second", "offered", "tested")  # gauges that mean nothing once it has ended
COUNTERS = {
    "tokens": "Tokens trained",
    "bytes_sent": "To peers",
    "bytes_received": "From peers",
    "merged_tokens": "Tokens in the updates that were merged, on a validator",
    "repairs": "Parts that came from another peer than the one that owed them",
}
log = logging.getLogger(__name__)


def round_line(event: Mapping[str, Any]) -> str:
    losses = {"held-out loss": event.get("loss"), "loss": event.get("train_loss")}
    work = [f"{name} {loss:.4f}" for name, loss in losses.items() if loss is not None]
    work += [f"{event['tokens_per_second']:,.0f} tokens/s", f"state {event['state_hash'][:12]}"]
    if event.get("run_ended"):
        outcome = "the run has ended, and no miner has a share until the owner starts another"
    elif "verdict" in event:
        outcome = f"weight {event['weight']:.3f}, {event['verdict']}: {event['reason']}"
        if (scored := event.get("receipt_round", event["round"])) != event["round"]:
            outcome = f"in round {scored}, {outcome}"
    else:
        outcome = f"roster {event['roster']}" if "roster" in event else "no receipt"
    phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in event["phases"].items())
    traffic = f"sent {decimal(event['bytes_sent'])}, received {decimal(event['bytes_received'])}"
    return f"Round {event['round']}: {', '.join(work)} | {phases} s | {traffic} | {outcome}"


class Telemetry:
    """Reports each finished round, to all who listen."""

    def __init__(self, folder: Path, trackers: Sequence[Tracker] = ()) -> None:
        self._folder = folder
        self._registry = CollectorRegistry()
        self._trackers = trackers
        shared: dict[str, Any] = {"namespace": "waggle", "registry": self._registry}
        # A figure that a node never has must not show as 0, and a metric with a label appears only once it is set.
        self._gauges = {name: Gauge(name, text, ["role"], **shared) for name, text in GAUGES.items()}
        self._counters = {name: Counter(name, text, **shared) for name, text in COUNTERS.items()}
        self._seconds = Counter("phase_seconds", "Time in each phase", ["phase"], **shared)
        self._verdicts = Counter("verdicts", "This miner's rounds, by verdict", ["verdict"], **shared)
        self._limits = Gauge("capacity_by_limit", "Updates that each thing allows in a round", ["limit"], **shared)
        self._stuck = Gauge("stuck", "1 while that cause keeps this node from making progress", ["cause"], **shared)
        self.subnet = SubnetMetrics(self._registry)
        ProcessCollector(registry=self._registry)

    @classmethod
    @contextmanager
    def running(cls, folder: Path, settings: Monitoring) -> Iterator[Self]:
        with ExitStack() as stack:
            telemetry = cls(folder, stack.enter_context(start_trackers(folder, settings)))
            stack.enter_context(archiving(folder, settings.keep_logs_mb << 20))
            if not settings.metrics_off:
                telemetry._serve(settings, stack)
            yield telemetry

    def _serve(self, settings: Monitoring, stack: ExitStack) -> None:
        try:
            server, _ = start_http_server(settings.metrics_port, str(settings.metrics_ip), self._registry)
        except OSError as error:
            log.warning("No metrics on port %d: %s. Set --metrics.port.", settings.metrics_port, error.strerror)
            return
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        log.info("Metrics are at http://%s:%d/metrics", settings.metrics_ip, server.server_port)

    def report_stuck(self, cause: str, stuck: bool) -> None:
        self._stuck.labels(cause).set(stuck)

    def _without_the_run(self, figures: Mapping[str, Any], is_miner: bool) -> dict[str, Any]:
        """A gauge would otherwise show the run's last round for ever."""
        for name in IN_A_RUN:
            self._gauges[name].clear()
        left = {name: value for name, value in figures.items() if name not in IN_A_RUN}
        return left | {"weight": 0.0} if is_miner else left

    def report_round(self, **event: Any) -> None:
        write_event(self._folder, "round", **event)
        log.info("%s", round_line(event))
        figures = {name: event[name] for name in GAUGES | COUNTERS if event.get(name) is not None}
        if event.get("run_ended"):
            figures = self._without_the_run(figures, is_miner="roster" not in event)
        for name, value in figures.items():
            if name in GAUGES:
                self._gauges[name].labels("validator" if "roster" in event else "miner").set(value)
            else:
                self._counters[name].inc(value)
        figures.pop("time", None)  # trackers keep their own
        for phase, seconds in event["phases"].items():
            self._seconds.labels(phase).inc(seconds)
            figures[f"seconds/{phase}"] = seconds
        for limit, updates in event.get("capacity_by_limit", {}).items():
            self._limits.labels(limit).set(updates)
        if "verdict" in event:
            self._verdicts.labels(event["verdict"]).inc()
        for tracker in self._trackers:
            tracker.send(event["round"], figures)
