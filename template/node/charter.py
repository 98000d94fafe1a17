"""The subnet owner's part: signing a spec."""

from template.chain.keys import Wallet
from template.protocol import Charter
from template.spec import Spec
from template.training.dataset import Dataset
from template.training.inputs import pin
from template.training.model import build_model


def sign_charter(spec: Spec, dataset: Dataset, owner: Wallet, netuid: int) -> Charter:
    """Raises WaggleError for a spec that nodes could not run on this data."""
    dataset.check_fits(spec)
    build_model(spec := pin(spec, dataset), dataset.index)
    return Charter(signer=owner.hotkey, netuid=netuid, spec=spec.changed(model={"path": None})).signed(owner.sign)
