"""`waggle scores`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import JsonOption, console
from template.protocol import Receipt
from template.report.journal import read_receipts
from template.report.scores import receipts_table


def scores(
    folder: Annotated[Path, typer.Argument(help="A devnet's or a neuron's folder.")],
    uid: Annotated[int | None, typer.Option(help="Every round of this UID.")] = None,
    round: Annotated[int | None, typer.Option(help="This round.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show receipts: the latest round's, unless a UID or a round is named."""
    receipts: list[Receipt] = []
    for receipt in read_receipts(folder):
        if uid is None and round is None and receipts and receipt.round != receipts[-1].round:
            receipts.clear()
        if uid in (None, receipt.uid) and round in (None, receipt.round):
            receipts.append(receipt)
    if as_json:
        print(json.dumps([receipt.model_dump(mode="json") for receipt in receipts]))
    else:
        console().print(receipts_table(receipts) if receipts else "No receipt matches.")
