"""The shuffle of 0.1.0, which takes one row at a time."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from template.data.dataset import INDEX_FILE, SHARD_FOLDER
from template.data.shards import HELD_OUT_ROWS as HELD_OUT_ROWS
from template.data.shards import SHARD_ROWS as SHARD_ROWS
from template.data.shards import SHARD_TOKENS as SHARD_TOKENS
from template.data.shards import Row, encode_shard
from template.files import new_folder
from template.protocol import Blob, DataIndex, Shard, digest_of


class ShardWriter:
    """Rows wait in a scratch SQLite table, which sorts them by a hash on disk."""

    def __init__(self, folder: Path, table: sqlite3.Connection) -> None:
        self._folder = folder
        self._table = table
        self.rows: Counter[str] = Counter()  # by split

    @classmethod
    @contextmanager
    def open(cls, out: Path) -> Iterator[Self]:
        with new_folder(out) as folder:
            with closing(sqlite3.connect(folder / "rows.sqlite")) as table:
                table.executescript(
                    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                    "CREATE TABLE rows (split TEXT, key BLOB, tokens BLOB, flags BLOB);"
                    "CREATE INDEX by_key ON rows (split, key)"
                )
                (folder / SHARD_FOLDER).mkdir()
                yield cls(folder, table)
            (folder / "rows.sqlite").unlink()

    def add(self, split: str, row: Row) -> None:
        key = hashlib.sha256(self.rows[split].to_bytes(8)).digest()[:12]
        values = (split, key, row.tokens.tobytes(), row.flags.tobytes())
        self._table.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", values)
        self.rows[split] += 1

    def put(self, data: bytes) -> Blob:
        blob = Blob(digest=digest_of(data), size=len(data))
        (self._folder / SHARD_FOLDER / blob.digest).write_bytes(data)
        return blob

    def write_shards(self, held_out: float, length: int) -> dict[str, Any]:
        """Each split's shards. With no validation rows of its own, that share of the training rows is set aside."""
        rows = {split: self._shuffled(split) for split in ("validation", "train", "test")}
        if not self.rows["validation"]:
            rows["validation"] = islice(rows["train"], min(HELD_OUT_ROWS, max(1, int(self.rows["train"] * held_out))))
        size = max(1, min(SHARD_ROWS, SHARD_TOKENS // length))
        return {split: tuple(self._shards(some, size)) for split, some in rows.items()}

    def write_index(self, index: DataIndex) -> None:
        (self._folder / INDEX_FILE).write_bytes(index.encode())

    def _shuffled(self, split: str) -> Iterator[Row]:
        for tokens, flags in self._table.execute(
            "SELECT tokens, flags FROM rows WHERE split = ? ORDER BY key", [split]
        ):
            yield Row(np.frombuffer(tokens, np.int32), np.frombuffer(flags, np.uint8))

    def _shards(self, rows: Iterator[Row], size: int) -> Iterator[Shard]:
        while batch := list(islice(rows, size)):
            yield Shard(**self.put(encode_shard(batch)).model_dump(), rows=len(batch))
