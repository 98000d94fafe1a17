"""`waggle data`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import JsonOption

app = typer.Typer(help="Turn files into training data.", no_args_is_help=True)


@app.command()
def prepare(
    files: Annotated[list[Path], typer.Argument(help="UTF-8 text files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="A new folder for the shards.")],
    max_length: Annotated[int, typer.Option(min=8, max=32768, help="Tokens in a row.")] = 128,
    as_json: JsonOption = False,
) -> None:
    """Tokenize text, shuffle it and write it as shards."""
    from template.training.prepare.text import prepare_text

    done = prepare_text(files, out, max_length)
    figures = {"records": done.records, "dropped": done.dropped, "tokens": done.tokens, "digest": done.index.digest}
    print(json.dumps(figures) if as_json else "\n".join(f"{name}: {value}" for name, value in figures.items()))
