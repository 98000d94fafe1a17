"""`waggle report`: one HTML page that needs no network."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from template.errors import WaggleError
from template.files import write_atomically
from template.protocol import Receipt
from template.report.charts import charts_of_a_node, scripts
from template.report.journal import EVENTS_FILE, SCORES_FILE, ScoreLog, each_event, last_charter, node_folder
from template.report.logs import as_text
from template.report.segments import Log
from template.report.wording import ended

GRID_ROUNDS = 60
MOST_RECEIPTS = 250_000  # the latest
MOST_POINTS = 2000  # on a line of the other charts


def page_environment(package: str, folder: str) -> jinja2.Environment:
    """A Jinja environment that escapes all text, with the templates in a package's folder and the report's."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package, folder), jinja2.PackageLoader("template", "report")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["text"] = as_text
    return environment


def _thinned(events: Iterable[dict[str, Any]]) -> tuple[list[dict[str, Any]], int]:
    """At most MOST_POINTS of the events, evenly spaced, and the last. Also how far apart they are."""
    kept = []
    stride = 1
    last = None
    for place, last in enumerate(events):
        if not place % stride:
            kept.append(last)
        if len(kept) > MOST_POINTS:
            del kept[1::2]
            stride *= 2
    return (kept if last is None or kept[-1] is last else [*kept, last]), stride


def _latest(node: Path) -> Iterator[Receipt]:
    """The last MOST_RECEIPTS receipts in a neuron's folder, newest first."""
    return islice(ScoreLog(node).newest_first(), MOST_RECEIPTS) if Log(node / SCORES_FILE).exists() else iter(())


def _grid(newest_first: Iterable[Receipt]) -> tuple[list[int], dict[int, dict[int, Receipt]]]:
    """The last rounds, and their receipts by UID and round."""
    rounds: set[int] = set()
    grid: defaultdict[int, dict[int, Receipt]] = defaultdict(dict)
    for receipt in newest_first:
        if len(rounds) == GRID_ROUNDS and receipt.round not in rounds:
            break
        rounds.add(receipt.round)
        grid[receipt.uid].setdefault(receipt.round, receipt)
    return sorted(rounds), dict(sorted(grid.items()))


def write_page(folder: Path, out: Path) -> None:
    node = node_folder(folder)
    events, stride = _thinned(each_event(node, "round"))
    if not events:
        raise WaggleError(f"{folder} has no round in an {EVENTS_FILE}. Name a devnet's or a neuron's folder.")
    rounds, grid = _grid(_latest(node))
    charter = last_charter(node)
    code = scripts().values()
    page = (
        page_environment("template", "report")
        .get_template("page.html")
        .render(
            name=node.resolve().name,
            last=events[-1],
            charts=charts_of_a_node(events, _latest(node), stride),
            scripts=[each.decode() for each in code],
            script_hashes=[b64encode(sha256(each).digest()).decode() for each in code],
            rounds=rounds,
            grid=grid,
            ending=ended(charter) if charter and charter.ends else None,
            verdicts=sorted({receipt.verdict for row in grid.values() for receipt in row.values()}),
        )
    )
    write_atomically(out, page.encode())
