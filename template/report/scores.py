"""Receipts as a table, and as CSV."""

import csv
from collections.abc import Iterable
from typing import TextIO

from rich import box
from rich.table import Column, Table
from rich.text import Text

from template.protocol import Receipt
from template.report.logs import as_text


def receipts_table(receipts: Iterable[Receipt]) -> Table:
    """Fits 80 columns: only the reason wraps. Gain and work are recent means, where an honest miner's are 1."""
    table = Table(
        *(Column(name, justify="right", no_wrap=True) for name in ("round", "UID", "weight", "gain", "work")),
        Column("verdict", no_wrap=True),
        Column("reason", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for r in receipts:
        figures = (str(r.round), str(r.uid), f"{r.weight:.3f}", f"{r.mean_gain:.2f}", f"{r.mean_work:.2f}")
        table.add_row(*figures, r.verdict, Text(as_text(r.reason)))
    return table


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + as_text(value)


def write_csv(receipts: Iterable[Receipt], out: TextIO, *, header: bool) -> None:
    writer = csv.writer(out)
    if header:
        writer.writerow(Receipt.model_fields)
    for fields in (receipt.model_dump(mode="json") for receipt in receipts):
        writer.writerow(_cell(fields.get(name)) for name in Receipt.model_fields)
