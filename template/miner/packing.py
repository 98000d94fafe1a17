"""An update as the blobs that its miner serves."""

from collections.abc import Sequence

from template.averaging.parts import Layout, across
from template.chain.keys import Wallet
from template.protocol import Manifest, digest_of
from template.storage.blobs import Blobs, round_shelf
from template.training.job import Update


def pack_update(
    update: Update, layout: Layout, wallet: Wallet, *, run: str, number: int, peer_id: str, base: str
) -> list[bytes]:
    """Its signed manifest, then its parts."""
    parts = layout.at(number).encode_update(update.delta)
    digests = tuple(across(digest_of, parts, hashing=True))
    manifest = Manifest(
        signer=wallet.hotkey, run=run, round=number, peer_id=peer_id, base=base, rows=update.rows, parts=digests
    )
    return [manifest.signed(wallet.sign).encode(), *parts]


def shelve_update(blobs: Blobs, packed: Sequence[bytes], number: int) -> list[str]:
    """Serve it, and return the digests. The manifest goes last, so that the wait for it is no part of a bandwidth."""
    manifest, *parts = packed
    shelf = round_shelf(number)
    digests = Manifest.decode(manifest).parts
    return [
        *(blobs.put(part, shelf, digest) for part, digest in zip(parts, digests, strict=True)),
        blobs.put(manifest, shelf),
    ]
