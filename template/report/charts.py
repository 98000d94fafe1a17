"""What the charts of the report and the dashboard show. `charts.js` draws them in the browser, with Plotly."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from markupsafe import Markup
from pydantic_core import to_json

from template.protocol import Receipt

MOST_LINES = 12
Line = Mapping[int, float]  # by round


@dataclass(frozen=True)
class Chart:
    """Lines over rounds. One breaks wherever more than `stride` rounds pass with no value."""

    title: str
    meaning: str
    lines: Mapping[str, Line]
    unit: str = ""
    from_zero: bool = True
    stacked: bool = False
    stride: int | None = 1

    def __bool__(self) -> bool:
        return any(self.lines.values())

    @property
    def json(self) -> Markup:
        """For a script element, which no text in it can end."""
        fields = {name: value for name, value in vars(self).items() if name not in ("title", "meaning")}
        return Markup(to_json(fields, inf_nan_mode="null").decode().replace("<", "\\u003c"))


def scripts() -> dict[str, bytes]:
    """By name, in the order in which they must run."""
    paths = files("plotly") / "package_data" / "plotly.min.js", files("template.report") / "charts.js"
    return {path.name: path.read_bytes() for path in paths}


def _fields(events: Sequence[Mapping[str, Any]], labels: Mapping[str, str]) -> dict[str, Line]:
    found = {name: {e["round"]: e[key] for e in events if e.get(key) is not None} for key, name in labels.items()}
    return {name: line for name, line in found.items() if line}


def _best_paid(receipts: Iterable[Receipt]) -> dict[str, Line]:
    weights: dict[str, dict[int, float]] = defaultdict(dict)
    for receipt in receipts:
        weights[f"UID {receipt.uid}"][receipt.round] = receipt.weight
    best = sorted(weights, key=lambda name: -weights[name][max(weights[name])])
    return {name: weights[name] for name in best[:MOST_LINES]}


def charts_of_a_node(events: Sequence[Mapping[str, Any]], receipts: Iterable[Receipt], stride: int) -> list[Chart]:
    """Less those with nothing to show. The events are `stride` rounds apart, and the receipts in any order."""
    timed = [event for event in events if "phases" in event]
    names = sorted({name for event in timed for name in event["phases"]}, key=lambda name: (name == "wait", name))
    phases = {name: {event["round"]: event["phases"].get(name, 0) for event in timed} for name in names}
    losses = _fields(events, {"loss": "held out", "train_loss": "training"})
    traffic = _fields(events, {"bytes_sent": "sent", "bytes_received": "received"})
    charts = [
        Chart("Loss", "In nats a token. Lower is better.", losses, from_zero=False, stride=stride),
        Chart(
            "Weights", f"Each miner's share of the pay, for up to {MOST_LINES} of the best paid.", _best_paid(receipts)
        ),
        Chart("Traffic", "Bytes that this node sent and received in a round.", traffic, "B", stride=stride),
        Chart("Time in each phase", "Seconds of a round.", phases, "s", stacked=True, stride=stride),
    ]
    return list(filter(None, charts))
