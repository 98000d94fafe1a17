"""The `waggle` command. Each command imports what it needs when it runs, so that light ones start without torch."""

import typer

from template.cli import data, devnet, models, neurons, owner, scores
from template.cli.common import MORE_FLAGS
from template.process import refusals
from template.settings import export_hub_token

app = typer.Typer(
    help="Train one language model with strangers, on Bittensor.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(devnet.devnet)
app.command(context_settings=neurons.OWN_FLAGS)(neurons.miner)
app.command(context_settings=neurons.OWN_FLAGS)(neurons.validator)
app.command(context_settings=MORE_FLAGS, epilog=models.EPILOG)(models.train)
app.command("eval", context_settings=MORE_FLAGS, epilog=models.EPILOG)(models.evaluate)
app.command(context_settings=MORE_FLAGS)(models.export)
app.command()(scores.scores)
app.command()(scores.explain)
app.command(context_settings=MORE_FLAGS)(scores.audit)
app.add_typer(data.app, name="data")
app.add_typer(owner.app, name="run")


def main() -> None:
    with refusals():
        export_hub_token()
        app(prog_name="waggle")
