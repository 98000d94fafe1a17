"""A peer's Ed25519 key, and bindings between peer keys and hotkeys."""

from pathlib import Path

import base58
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from template.chain.keys import Wallet, verify
from template.errors import BadMessage, WaggleError
from template.files import write_atomically
from template.protocol import PEER_ID_PREFIX, Binding

KEY_FILE_PREFIX = bytes.fromhex("08011240")  # libp2p's PrivateKey message: Ed25519, then the seed and the public key


class Identity:
    """Kept in a file, so that the peer ID survives restarts. An Ed25519 peer ID holds its own public key."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            new = Ed25519PrivateKey.generate()
            content = KEY_FILE_PREFIX + new.private_bytes_raw() + new.public_key().public_bytes_raw()
            write_atomically(path, content, mode=0o600)
        stored = path.read_bytes().removeprefix(KEY_FILE_PREFIX)
        if len(stored) != 64:
            raise WaggleError(f"{path} is not a peer key. Remove it, and a new one is made.")
        self.path = path
        self._key = Ed25519PrivateKey.from_private_bytes(stored[:32])
        self.peer_id = base58.b58encode(PEER_ID_PREFIX + self._key.public_key().public_bytes_raw()).decode()

    def sign(self, data: bytes) -> bytes:
        """The same bytes every time, unlike a hotkey's signature."""
        return self._key.sign(data)

    def bind(self, wallet: Wallet, netuid: int, bucket: str | None = None) -> Binding:
        vouching = self.sign(_vouched(netuid, wallet.hotkey)).hex()
        binding = Binding(
            signer=wallet.hotkey, netuid=netuid, peer_id=self.peer_id, peer_signature=vouching, bucket=bucket
        )
        return binding.signed(wallet.sign)


def _vouched(netuid: int, hotkey: str) -> bytes:
    return f"waggle/peer/{netuid}/{hotkey}".encode()


def signed_by_peer(peer_id: str, data: bytes, signature: bytes) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(base58.b58decode(peer_id).removeprefix(PEER_ID_PREFIX))
        key.verify(signature, data)
    except (InvalidSignature, ValueError):
        return False
    return True


def check_binding(binding: Binding, netuid: int, peer_id: str) -> None:
    """Raises BadMessage unless both keys signed it, and it came from the peer that it names."""
    binding.verified(verify, binding.signer)
    if (binding.netuid, binding.peer_id) != (netuid, peer_id):
        raise BadMessage("the binding is for another subnet or another peer")
    if not signed_by_peer(peer_id, _vouched(netuid, binding.signer), bytes.fromhex(binding.peer_signature)):
        raise BadMessage("the binding is not signed by its peer key")
