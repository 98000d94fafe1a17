"""`waggle data`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from template.cli.common import MORE_FLAGS, JsonOption, console, print_figures, settings_of
from template.process import run_until_stopped
from template.settings import Storage

app = typer.Typer(help="Turn files into training data.", no_args_is_help=True)


@app.command()
def prepare(
    files: Annotated[
        list[str], typer.Argument(help="Text, JSONL, JSON or Parquet: files, folders or hf://datasets/….")
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the shards.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a model on the Hub (NAME[@REVISION]) or a folder.")] = "bytes",
    template: Annotated[str | None, typer.Option(help="A string or file with {field} and {nested.field}.")] = None,
    answer: Annotated[str | None, typer.Option(metavar="FIELD", help="What is trained, after the template.")] = None,
    max_length: Annotated[
        int | None, typer.Option(min=8, max=131_072, help="Tokens in a row; 128 for bytes, else 512.")
    ] = None,
    min_length: Annotated[int, typer.Option(min=1, max=65_536, help="Drop documents of fewer characters.")] = 1,
    paragraphs: Annotated[bool, typer.Option("--paragraphs", help="Each paragraph of text is a document.")] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip and count broken records.")] = False,
    held_out: Annotated[float, typer.Option(min=0, max=0.5, help="The share of rows for validation.")] = 0.05,
    validation: Annotated[list[str] | None, typer.Option(metavar="FILE", help="In place of that share.")] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="FILE", help="For `waggle eval --test`.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenize text or records, shuffle them and write them as shards."""
    from template.data.prepare import pipeline

    recipe = pipeline.Recipe(tokenizer, template, answer, max_length, min_length, paragraphs, skip_bad, held_out)
    with Progress(console=(err := console(stderr=True)), transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task("Reading", total=None)
        index, counts = pipeline.prepare(
            files,
            out,
            recipe,
            validation=validation or (),
            test=test or (),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    print_figures({**asdict(counts), "digest": index.digest}, as_json)


@app.command(context_settings=MORE_FLAGS)
def publish(context: typer.Context, folder: Annotated[Path, typer.Argument(help="Prepared shards.")]) -> None:
    """Upload shards to your bucket. Takes the --bucket flags and keys of a neuron. It is safe to repeat."""
    storage = settings_of(context, Storage)
    err = console(stderr=True)

    from template.storage.inputs import publish_data

    with Progress(console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task("Uploading", total=None)
        url = run_until_stopped(publish_data(folder, storage, lambda n, of: bar.update(task, completed=n, total=of)))
    if url is None:
        raise typer.Exit(130)
    print(f"Published. Start the run with: --data {folder} --data-url {url}")
