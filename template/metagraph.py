"""The subnet at one block, as plain values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Neuron:
    """One UID on the subnet."""

    uid: int
    hotkey: str
    registered_at: int = 0
    stake: float = 0.0
    permit: bool = False  # the subnet's owner always has one
    address: str | None = None  # "ip:port", as published on chain
    weights_set_at: int = 0
    commitment: bytes | None = None  # whatever its hotkey last committed; anyone's bytes, so not yet parsed
    committed_at: int = 0
    served_at: int = 0  # the block in which its address was last published, if ever
    incentive: float = 0.0  # its share of what miners got in the last epoch
    emission: float = 0.0  # what it got in the last epoch, in the subnet's token
    vtrust: float = 0.0  # the share of its weights that the last epoch's consensus did not clip


@dataclass(frozen=True)
class Metagraph:
    """The subnet's neurons at one block."""

    block: int
    owner: str  # the subnet owner's hotkey
    neurons: tuple[Neuron, ...]
    price: float | None = None  # of the subnet's token, in TAO
    seats: int = 256  # the most UIDs that it may have

    @property
    def miners_emission(self) -> float:
        """What an epoch gives all miners, before any burn. Validators get as much."""
        return sum(neuron.emission for neuron in self.neurons) / 2

    def find(self, hotkey: str) -> Neuron | None:
        return next((neuron for neuron in self.neurons if neuron.hotkey == hotkey), None)
