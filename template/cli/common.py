"""The options and the console that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

RunOption = Annotated[str, typer.Option(metavar="SPEC", help="A TOML file, or the name of a shipped run.")]
DataOption = Annotated[Path | None, typer.Option(help="Prepared shards, in place of the spec's data.")]
RoundsOption = Annotated[int | None, typer.Option(min=1, help="Rounds to run; the spec's length if unset.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def console(*, stderr: bool = False) -> Console:
    """One that takes all text as text."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)
