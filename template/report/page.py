"""`waggle report`: one HTML page that needs no network and runs no script."""

from collections import defaultdict, deque
from importlib.resources import files
from pathlib import Path

import jinja2

from template.errors import WaggleError
from template.files import write_atomically
from template.protocol import Receipt
from template.report.charts import charts
from template.report.journal import EVENTS_FILE, SCORES_FILE, node_folder, read_events, read_receipts
from template.report.logs import as_text

GRID_ROUNDS = 60
MOST_RECEIPTS = 250_000  # the latest


def write_page(folder: Path, out: Path) -> None:
    node = node_folder(folder)
    if not (events := read_events(node, "round")):
        raise WaggleError(f"{folder} has no round in an {EVENTS_FILE}. Name a devnet's or a neuron's folder.")
    receipts = deque(read_receipts(node) if (node / SCORES_FILE).exists() else (), MOST_RECEIPTS)
    rounds = sorted({receipt.round for receipt in receipts})[-GRID_ROUNDS:]
    grid: defaultdict[int, dict[int, Receipt]] = defaultdict(dict)
    for receipt in (receipt for receipt in receipts if receipt.round >= rounds[0]):
        grid[receipt.uid][receipt.round] = receipt
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["text"] = as_text
    page = environment.from_string((files("template.report") / "page.html").read_text(encoding="utf-8")).render(
        name=node.resolve().name,
        last=events[-1],
        charts=charts(events, receipts),
        rounds=rounds,
        grid=dict(sorted(grid.items())),
        verdicts=sorted({receipt.verdict for row in grid.values() for receipt in row.values()}),
    )
    write_atomically(out, page.encode())
