"""The commands that act for a hotkey, and so take a neuron's flags."""

from pathlib import Path
from typing import Annotated

import typer

from template.cli.common import MORE_FLAGS, DataOption, settings_of
from template.errors import WaggleError
from template.files import write_atomically
from template.settings import Account, Settings
from template.spec import load_spec

OWN_FLAGS = MORE_FLAGS | {"help_option_names": []}
run_app = typer.Typer(help="For the subnet's owner.", no_args_is_help=True)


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


@run_app.command(context_settings=MORE_FLAGS)
def start(
    context: typer.Context,
    spec: Annotated[str, typer.Argument(help="A TOML file, or the name of a shipped run.")],
    data: DataOption = None,
    out: Annotated[Path, typer.Option(help="Where the signed spec goes.")] = Path("charter.json"),
) -> None:
    """Sign a spec with the owner's hotkey. Takes --netuid and the --wallet flags, as a neuron does."""
    account, loaded = settings_of(context, Account), load_spec(spec)
    if data is None and loaded.data.path is None:
        raise WaggleError("Validators need the very shards that the run names. Prepare them, and pass --data.")

    from template.chain.keys import open_wallet
    from template.node.charter import sign_charter
    from template.training.dataset import Dataset

    data = data or Path(str(loaded.data.path))
    charter = sign_charter(loaded, Dataset.open(data), open_wallet(account), account.netuid)
    write_atomically(out, charter.encode())
    print(f"Signed run {charter.digest}. Start a validator with: --neuron.charter {out} --neuron.data {data}")
