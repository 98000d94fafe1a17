"""The `waggle` command. Each command imports what it needs when it runs, so that light ones start without torch."""

from typing import Annotated

import typer

from template import __version__
from template.cli import data, devnet, models, operator, owner, plan, public, scores, trial
from template.cli.common import MORE_FLAGS
from template.process import refusals, staying_down_under_pm2
from template.settings import Fetching, Training, take_up_secrets

app = typer.Typer(
    help="Train one language model with strangers, on Bittensor.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(devnet.devnet)
app.command(context_settings=MORE_FLAGS)(operator.doctor)
app.command(context_settings=MORE_FLAGS)(operator.register)
app.command(context_settings=operator.OWN_FLAGS)(operator.miner)
app.command(context_settings=operator.OWN_FLAGS)(operator.validator)
app.command(context_settings=MORE_FLAGS, epilog=models.epilog(Training))(models.train)
app.command("eval", context_settings=MORE_FLAGS, epilog=models.EPILOG)(models.evaluate)
app.command(context_settings=MORE_FLAGS, epilog=public.EPILOG)(models.export)
app.command(context_settings=MORE_FLAGS, epilog=public.EPILOG)(public.status)
app.command(context_settings=MORE_FLAGS, epilog=public.EPILOG)(public.dashboard)
app.command(context_settings=MORE_FLAGS, epilog=models.epilog(Fetching))(public.watch)
app.command(context_settings=MORE_FLAGS, epilog=models.EPILOG)(plan.plan)
app.command(context_settings=MORE_FLAGS, epilog=models.EPILOG)(trial.trial)
app.command()(operator.upgrade)
app.command()(scores.scores)
app.command()(scores.explain)
app.command(context_settings=MORE_FLAGS)(scores.audit)
app.command()(operator.report)
app.add_typer(data.app, name="data")
app.add_typer(owner.app, name="run")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"waggle {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    with staying_down_under_pm2(), refusals():
        take_up_secrets()
        app(prog_name="waggle")
