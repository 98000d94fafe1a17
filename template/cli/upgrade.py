"""`waggle upgrade`."""

import sys
from typing import Annotated

import typer

from template import __version__
from template.errors import WaggleError


def upgrade(check: Annotated[bool, typer.Option("--check", help="Only say whether there is one.")] = False) -> None:
    """Move this checkout to its remote's newest release, and install that beside the environment in use."""
    from template.node.checkout import Checkout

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
