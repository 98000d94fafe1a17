"""What the dashboard and `waggle watch` remember of a subnet, in one SQLite file that they share."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import Field

from template.errors import WaggleError
from template.protocol import Count, Message, Receipt, RoundFigures
from template.spec import Digest

FILE = "memory.sqlite"
VERSION = 1
WHOLE_ROUNDS = 100  # whose receipts are kept whole. Of earlier ones, only the weight is.
TABLES = """
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, digest TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS rounds (run, round, figures, PRIMARY KEY (run, round)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS scores (run, round, scores, PRIMARY KEY (run, round)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS receipts (run, round, uid, seat, receipt, PRIMARY KEY (run, round, uid));
CREATE INDEX IF NOT EXISTS receipts_by_seat ON receipts (run, uid, seat, round);
CREATE TABLE IF NOT EXISTS weights (run, uid, seat, round, weight, PRIMARY KEY (run, uid, seat, round)) WITHOUT ROWID;
"""
# The plus drops the id's type. SQLite would use no index to compare that with a column that has none.
_RUN = "+(SELECT id FROM runs WHERE digest = ?)"


class Scores(Message):
    """What `waggle watch` found of one state. In version 1 it always has a loss, on the held-out rows."""

    MAX_BYTES = 1 << 20
    version: Literal[1, 2] = 2  # type: ignore[assignment]
    run: Digest
    round: Count
    state_hash: Digest
    loss: float | None  # None if there were no rows to measure it on
    held_out: bool = True  # whether those were held out, or a sample of the training rows
    tasks: dict[str, dict[str, float]] = Field(default_factory=dict)  # each one's metrics

    @property
    def loss_in_words(self) -> str:
        return "-" if self.loss is None else f"{self.loss:.4f}" + ("" if self.held_out else " on training rows")


def default_folder(netuid: int) -> Path:
    return Path("~/.waggle", str(netuid), "public").expanduser()


class SubnetDatabase:
    """Rounds, receipts and scores, by run. A seat is a UID's block of registration.

    Each call opens the file anew, so any thread or process may make one.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / FILE
        with self._open() as database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise WaggleError(f"{self._path} is of version {version}. Upgrade Waggle, or name another --dir.")
            database.executescript(f"PRAGMA journal_mode = WAL; {TABLES} PRAGMA user_version = {VERSION};")

    @contextmanager
    def _open(self, adding_to: str | None = None) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                if adding_to:
                    database.execute("INSERT OR IGNORE INTO runs (digest) VALUES (?)", [adding_to])
                yield database
        except sqlite3.Error as error:
            raise WaggleError(f"{self._path}: {error}. Check the free space, or remove it to start afresh.") from error

    def add_rounds(self, run: str, rounds: Iterable[RoundFigures]) -> None:
        rows = [(run, each.round, each.model_dump_json()) for each in rounds]
        with self._open(adding_to=run) as database:
            database.executemany(f"INSERT OR REPLACE INTO rounds VALUES ({_RUN}, ?, ?)", rows)

    def rounds(self, run: str) -> list[RoundFigures]:
        with self._open() as database:
            rows = database.execute(f"SELECT figures FROM rounds WHERE run = {_RUN} ORDER BY round", [run])
            return [RoundFigures.model_validate_json(figures) for (figures,) in rows]

    def add_scores(self, scores: Scores) -> None:
        with self._open(adding_to=scores.run) as database:
            row = (scores.run, scores.round, scores.encode())
            database.execute(f"INSERT OR REPLACE INTO scores VALUES ({_RUN}, ?, ?)", row)

    def scores(self, run: str) -> list[Scores]:
        with self._open() as database:
            rows = database.execute(f"SELECT scores FROM scores WHERE run = {_RUN} ORDER BY round", [run])
            return [Scores.decode(scores) for (scores,) in rows]

    def add_receipts(self, receipts: Sequence[Receipt]) -> None:
        """Store one round's receipts, and drop those that have grown too old."""
        if not receipts:
            return
        run = receipts[0].run
        whole = [(run, r.round, r.uid, r.registered_at, r.encode()) for r in receipts]
        self.add_weights(run, ((r.uid, r.registered_at, r.round, r.weight) for r in receipts))
        with self._open(adding_to=run) as database:
            database.executemany(f"INSERT OR REPLACE INTO receipts VALUES ({_RUN}, ?, ?, ?, ?)", whole)
            oldest = receipts[0].round - WHOLE_ROUNDS
            database.execute(f"DELETE FROM receipts WHERE run = {_RUN} AND round <= ?", [run, oldest])

    def add_weights(self, run: str, weights: Iterable[tuple[int, int, int, float]]) -> None:
        """Each is a UID, its seat, a round and a weight."""
        with self._open(adding_to=run) as database:
            (number,) = database.execute(f"SELECT {_RUN}", [run]).fetchone()
            database.executemany(f"INSERT OR REPLACE INTO weights VALUES ({number}, ?, ?, ?, ?)", weights)

    def newest_receipts(self, run: str) -> list[Receipt]:
        """Those of the last round that has any."""
        newest = f"(SELECT max(round) FROM receipts WHERE run = {_RUN})"
        query = f"SELECT receipt FROM receipts WHERE run = {_RUN} AND round = {newest} ORDER BY uid"
        with self._open() as database:
            return [Receipt.decode(receipt) for (receipt,) in database.execute(query, [run, run])]

    def receipts(self, run: str, uid: int, seat: int) -> list[Receipt]:
        """A miner's receipts, oldest first."""
        query = f"SELECT receipt FROM receipts WHERE run = {_RUN} AND uid = ? AND seat = ? ORDER BY round"
        with self._open() as database:
            return [Receipt.decode(receipt) for (receipt,) in database.execute(query, [run, uid, seat])]

    def weights(self, run: str, uid: int, seat: int) -> dict[int, float]:
        """A miner's weight after each round, to a millionth. That is finer than the chain's own, and halves a page."""
        query = f"SELECT round, round(weight * 1e6) / 1e6 FROM weights WHERE run = {_RUN} AND uid = ? AND seat = ?"
        with self._open() as database:
            return dict(database.execute(query, [run, uid, seat]))
