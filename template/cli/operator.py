"""The commands of a neuron's operator: `miner`, `validator`, `doctor`, `register`, `report` and `upgrade`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from template import __version__
from template.cli.common import MORE_FLAGS, JsonOption, settings_of
from template.errors import WaggleError
from template.metagraph import Metagraph, Neuron
from template.process import run_until_stopped
from template.report.logs import as_text
from template.settings import Account, Settings, host_of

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


def doctor(
    context: typer.Context,
    validator: Annotated[bool, typer.Option("--validator", help="Check for a validator, not a miner.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check this machine against the subnet's run, before any money is spent. Takes a neuron's flags."""
    settings = settings_of(context, Settings)

    from template.operator.doctor import Check, Doctor

    def tell(check: Check) -> None:
        detail = f"\n{'':20}".join(map(as_text, check.detail.split("\n") if check.name == "pay" else [check.detail]))
        line = f"{check.outcome:<5} {check.name:<13} {detail}"
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    examining = Doctor(settings, validator)
    if (checks := run_until_stopped(examining.examine(tell))) is None:
        raise typer.Exit(130)
    healthy = all(check.outcome != "fail" for check in checks)
    if as_json:
        estimate = examining.estimate and asdict(examining.estimate)
        print(json.dumps({"version": 1, "ok": healthy, "checks": list(map(asdict, checks)), "estimate": estimate}))
    raise typer.Exit(int(not healthy))


def register(
    context: typer.Context, yes: Annotated[bool, typer.Option("--yes", help="Pay without asking.")] = False
) -> None:
    """Buy a UID for a hotkey, unless it has one. Takes --netuid and the --wallet and --subtensor flags of a neuron."""
    account = settings_of(context, Account)

    from template.chain.client import Chain
    from template.chain.keys import open_wallet

    async def look() -> tuple[Neuron | None, float]:
        async with Chain.connect(endpoint, account.netuid) as chain:
            return (await chain.metagraph()).find(wallet.hotkey), await chain.registration_cost()

    async def pay(most: float) -> Metagraph:
        """It has a connection of its own, as none is held while someone thinks or types."""
        async with Chain.connect(endpoint, account.netuid) as chain:
            await chain.register(wallet, most)
            return await chain.metagraph()

    endpoint = account.endpoint
    wallet = open_wallet(account)
    if (found := run_until_stopped(look())) is None:
        raise typer.Exit(130)
    me, cost = found
    if me is not None:
        print(f"The hotkey is already registered, so nothing was paid. UID {me.uid}")
        return
    print(
        f"Registering {wallet.hotkey} on subnet {account.netuid} of {host_of(endpoint)} costs {cost:g} TAO, for good."
    )
    if not yes:
        typer.confirm("Pay it?", abort=True)
    wallet.unlock_coldkey()
    if (metagraph := run_until_stopped(pay(cost))) is None:
        raise typer.Exit(130)
    if (me := metagraph.find(wallet.hotkey)) is None:
        raise WaggleError("The chain took the registration, and shows no UID for the hotkey. Run this again to check.")
    print(f"Registered. UID {me.uid}")


def report(
    folder: Annotated[Path, typer.Argument(help="The folder of a devnet, a neuron or `waggle train`.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Write one self-contained page: loss, weights, verdicts with their reasons, traffic and phase times."""
    from template.report.page import write_page

    write_page(folder, out)
    print(f"The report is in {out}")


def upgrade(check: Annotated[bool, typer.Option("--check", help="Only say whether there is one.")] = False) -> None:
    """Move this checkout to its remote's newest release, and install that beside the environment in use."""
    from template.node.upgrade import Checkout

    checkout = Checkout.of_this_program()
    if (release := checkout.newer_release()) is None:
        print(f"This is Waggle {__version__}, and the remote has no later release.")
        return
    if check:
        print(f"This is Waggle {__version__}, and the remote has {release.tag}. Take it with: waggle upgrade")
        return
    print(f"Installing {release.tag} beside {__version__}. It takes a few minutes.", file=sys.stderr)
    try:
        checkout.stage(release)
        checkout.switch(release)
    except WaggleError as error:
        raise type(error)(f"{error} Waggle stays at {__version__}.") from error
    print(f"Upgraded to {release.tag}. Start your neurons again, as with: pm2 restart all")
