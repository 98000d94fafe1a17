"""Which charters a node takes."""

from pydantic import ConfigDict

from template import __version__
from template.chain.keys import verify
from template.errors import BadMessage, Setback
from template.protocol import Charter, Hotkey, Message


class _Signer(Message):
    model_config = ConfigDict(extra="ignore")
    MAX_BYTES = Charter.MAX_BYTES
    version: int = 1  # type: ignore[assignment]
    signer: Hotkey


class TooOld(Setback):
    """The owner has signed what this release cannot read. An upgrade cures it, and so may the owner's next charter."""


def signer_of(data: bytes) -> str:
    """Whom a charter names as its signer, even if it is from a later release. Raises BadMessage."""
    return _Signer.decode(data).signer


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
