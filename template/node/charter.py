"""Which charters a node takes."""

from template import __version__
from template.chain.keys import verify
from template.errors import BadMessage, WaggleError
from template.protocol import Charter


class TooOld(WaggleError):
    """The owner has signed what this release cannot read."""


def checked_charter(data: bytes, owner: str, netuid: int) -> Charter:
    """Raises BadMessage unless this subnet's owner signed it for this subnet, and TooOld."""
    try:
        charter = Charter.decode(data).verified(verify, owner)
    except BadMessage as error:
        if Charter.vouched(data, verify, owner):
            raise TooOld(f"Waggle {__version__} is too old for the owner's spec. Upgrade it. ({error})") from error
        raise
    if charter.netuid != netuid:
        raise BadMessage(f"the charter is for subnet {charter.netuid}")
    return charter
