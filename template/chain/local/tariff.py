"""How many JSON-RPC requests the SDK's transport sends for each call, given what it has cached by then."""

from collections import deque

CACHED_BLOCKS = 512
PAGE = 100  # keys of a storage map


class Tariff:
    """One connection's bill. What the SDK caches for 12 seconds lasts a block here, however short blocks are."""

    def __init__(self) -> None:
        self.total = 0
        self._billed = 0
        self._finalized = -1
        self._runtime_checked_at: int | None = None
        self._finality_checked_at: int | None = None
        self._known_hashes: deque[int] = deque(maxlen=CACHED_BLOCKS)
        self._known_runtimes: deque[str] = deque(maxlen=CACHED_BLOCKS)

    def take(self) -> int:
        """The requests since it was last asked."""
        owed = self.total - self._billed
        self._billed = self.total
        return owed

    def add(self, requests: int) -> None:
        self.total += requests

    def see(self, finalized: int) -> None:
        self._finalized = finalized

    def connect(self) -> None:
        """The runtime's version, the genesis hash and the metadata."""
        self.runtime(None)
        self.add(2)

    def runtime(self, block_hash: str | None) -> None:
        """Before anything is encoded or decoded, the SDK finds out which runtime that block has."""
        if block_hash is None:
            self.add(self._runtime_checked_at != self._finalized)
            self._runtime_checked_at = self._finalized
        elif block_hash not in self._known_runtimes:
            self.add(2)

    def know_runtime(self, block_hash: str | None) -> None:
        """Until an answer has come, each call at that block finds it out for itself."""
        if block_hash is not None and block_hash not in self._known_runtimes:
            self._known_runtimes.append(block_hash)

    def block_hash(self, block: int) -> None:
        """Only final blocks' hashes are cached, so it asks which those are."""
        if block not in self._known_hashes:
            self.add(1 + 2 * (self._finality_checked_at != self._finalized))
            self._finality_checked_at = self._finalized
            if block <= self._finalized:
                self._known_hashes.append(block)

    def finalized_number(self) -> None:
        """Its hash, and the header of a hash that is new."""
        self.add(1)
        if self._finalized not in self._known_hashes:
            self.add(1)
            self._known_hashes.append(self._finalized)

    def pages(self, rows: int, at_the_head: bool) -> None:
        """Keys and then values, until a page is not full. With no block named, each later page asks for the head."""
        self.add((2 + at_the_head) * (rows // PAGE) + (2 if rows % PAGE else 1))

    def outcome(self, block_hash: str) -> None:
        """The block that holds an extrinsic, and its events."""
        self.runtime(block_hash)
        self.know_runtime(block_hash)
        self.add(2)
