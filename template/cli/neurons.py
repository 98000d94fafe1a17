"""`waggle miner` and `waggle validator`."""

import typer

from template.cli.common import MORE_FLAGS
from template.settings import Settings

OWN_FLAGS = MORE_FLAGS | {"help_option_names": []}


def miner(context: typer.Context) -> None:
    """Run a miner."""
    Settings.parse(context.args, "waggle miner")  # refuse a bad flag before the slow imports

    from neurons.miner import main

    main(context.args)


def validator(context: typer.Context) -> None:
    """Run a validator."""
    Settings.parse(context.args, "waggle validator")

    from neurons.validator import main

    main(context.args)
