"""Blobs on disk, named by their SHA-256 and kept on shelves that say who may have them and for how long."""

import shutil
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from template.errors import WaggleError
from template.files import write_atomically
from template.protocol import digest_of

PUBLIC = "public"  # charters, seals and tallies: served to anyone, and kept
KEPT = "kept"  # held-out shards and the tokenizer
DATA = "data"  # training shards that were fetched: a cache, from which the least recently used go first


def round_shelf(number: int) -> str:
    """For a round's updates, averaged parts and state."""
    return f"round-{number:08d}"


class Blobs:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, cache_bytes: int = 1 << 30) -> None:
        self.folder, self._cache_bytes = folder, cache_bytes
        self._lock = threading.Lock()
        self._paths = {path.name: path for path in sorted(folder.glob("*/[0-9a-f]*"), key=self._lifetime)}
        self._cached = OrderedDict((path, path.stat().st_size) for path in (folder / DATA).glob("[0-9a-f]*"))

    @staticmethod
    def _lifetime(path: Path) -> tuple[bool, str]:
        """Orders the copies of a blob by how long they will be kept."""
        return not path.parent.name.startswith("round-"), path.parent.name

    def __contains__(self, digest: str) -> bool:
        return digest in self._paths

    def size(self, digest: str) -> int | None:
        with suppress(KeyError, FileNotFoundError):
            return self._paths[digest].stat().st_size
        return None

    def shelve(self, digest: str, shelf: str) -> bool:
        """Keep a blob that is here for as long as `shelf` too. False if it turns out to be damaged."""
        return (data := self.find(digest)) is not None and bool(self.put(data, shelf))

    def is_public(self, digest: str) -> bool:
        return (self.folder / PUBLIC / digest).exists()

    def include(self, folder: Path) -> None:
        """Also serve the blobs in someone else's folder, which is never changed."""
        self._paths.update({path.name: path for path in folder.iterdir()})

    def put(self, data: bytes, shelf: str) -> str:
        path = self.folder / shelf / digest_of(data)
        if self._paths.get(path.name) != path:
            write_atomically(path, data)
            with self._lock:
                self._paths[path.name] = max(path, self._paths.get(path.name, path), key=self._lifetime)
                if shelf == DATA:
                    self._cache(path, len(data))
        return path.name

    def _cache(self, path: Path, size: int) -> None:
        self._cached[path] = size
        while len(self._cached) > 1 and sum(self._cached.values()) > self._cache_bytes:
            (oldest, _) = self._cached.popitem(last=False)
            oldest.unlink(missing_ok=True)
            if self._paths.get(oldest.name) == oldest:
                del self._paths[oldest.name]

    def find(self, digest: str) -> bytes | None:
        """The blob, or None if it is not here or was damaged on disk."""
        if (path := self._paths.get(digest)) is None:
            return None
        with suppress(FileNotFoundError):
            if digest_of(data := path.read_bytes()) == digest:
                with self._lock, suppress(KeyError):
                    self._cached.move_to_end(path)
                return data
        self._paths.pop(digest, None)
        return None

    def get(self, digest: str) -> bytes:
        if (data := self.find(digest)) is None:
            raise WaggleError(f"The blob {digest} in {self.folder} is missing or damaged. Check the disk and restart.")
        return data

    def drop_rounds_before(self, number: int) -> None:
        old = {shelf for shelf in self.folder.glob("round-*") if shelf.name < round_shelf(max(0, number))}
        with self._lock:
            for digest in [digest for digest, path in self._paths.items() if path.parent in old]:
                del self._paths[digest]
        for shelf in old:
            shutil.rmtree(shelf)
