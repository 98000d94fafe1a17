"""Shuffling rows across a whole corpus in bounded memory, and writing them as shards."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from template.errors import WaggleError
from template.files import new_folder
from template.protocol import DataIndex, Shard, digest_of
from template.training.dataset import INDEX_FILE, SHARD_FOLDER
from template.training.shards import Row, encode_shard

SHARD_ROWS = 256
HELD_OUT_SHARE = 0.05
HELD_OUT_ROWS = 2048  # at most
MIN_ROWS = 2


class ShardWriter:
    """Rows wait in a scratch SQLite table, which sorts them by a hash on disk."""

    def __init__(self, folder: Path, table: sqlite3.Connection) -> None:
        self._folder, self._table = folder, table
        self.rows = self.tokens = 0

    @classmethod
    @contextmanager
    def open(cls, out: Path) -> Iterator[Self]:
        with new_folder(out) as folder:
            with closing(sqlite3.connect(folder / "rows.sqlite")) as table:
                table.executescript(
                    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                    "CREATE TABLE rows (key BLOB, tokens BLOB, flags BLOB); CREATE INDEX by_key ON rows (key)"
                )
                (folder / SHARD_FOLDER).mkdir()
                yield cls(folder, table)
            (folder / "rows.sqlite").unlink()

    def add(self, row: Row) -> None:
        key = hashlib.sha256(self.rows.to_bytes(8)).digest()[:12]
        self._table.execute("INSERT INTO rows VALUES (?, ?, ?)", (key, row.tokens.tobytes(), row.flags.tobytes()))
        self.rows += 1
        self.tokens += len(row)

    def finish(self, *, tokenizer: str, vocab_size: int, max_length: int) -> DataIndex:
        if self.rows < MIN_ROWS:
            raise WaggleError(f"The input fills {self.rows} rows of {max_length} tokens, too few to split. Add text.")
        rows = (
            Row(np.frombuffer(tokens, np.int32), np.frombuffer(flags, np.uint8))
            for tokens, flags in self._table.execute("SELECT tokens, flags FROM rows ORDER BY key")
        )
        validation = self._write(islice(rows, min(HELD_OUT_ROWS, max(1, round(self.rows * HELD_OUT_SHARE)))))
        train = self._write(rows)
        index = DataIndex(
            tokenizer=tokenizer, vocab_size=vocab_size, max_length=max_length, train=train, validation=validation
        )
        (self._folder / INDEX_FILE).write_bytes(index.encode())
        return index

    def _write(self, rows: Iterator[Row]) -> tuple[Shard, ...]:
        shards = []
        while batch := list(islice(rows, SHARD_ROWS)):
            data = encode_shard(batch)
            shards.append(Shard(digest=digest_of(data), size=len(data), rows=len(batch)))
            (self._folder / SHARD_FOLDER / shards[-1].digest).write_bytes(data)
        return tuple(shards)
