"""A validator's books: its standings, and the signed receipts that led to them."""

import asyncio
import logging
from collections.abc import Container, Sequence
from pathlib import Path

from pydantic import Field

from template.chain.keys import Wallet
from template.errors import BadMessage, Setback, WaggleError
from template.files import write_atomically
from template.protocol import RECEIPT_VERSION, Message, Receipt, Tally, Verdict
from template.report.journal import OPENINGS_FILE, SCORES_FILE, last_lines
from template.report.segments import Log
from template.scoring.judge import Settlement
from template.scoring.standings import Opening, Standings
from template.storage.blobs import Blobs
from template.storage.delayed import DelayedRound, write_delayed
from template.swarm.server import Server
from template.validator.disclosure import Disclosure, Publish
from template.validator.fetch import Entry

STANDINGS_FILE = "standings.json"
OPENING_ROUNDS = 100
log = logging.getLogger(__name__)


class Books(Message):
    """The standings with the receipts that led to them. One write counts a round, so no crash can count half of it."""

    MAX_BYTES = Standings.MAX_BYTES
    standings: Standings
    tally: Tally | None = None
    receipts: tuple[Receipt, ...] = ()
    delay: int = Field(0, ge=0, exclude_if=lambda delay: not delay)  # the fewest rounds before those are public

    @property
    def delayed(self) -> DelayedRound | None:
        if self.tally is None:
            return None
        return DelayedRound(delay=self.delay, tally=self.tally, receipts=self.receipts)


def receipt_for(entry: Entry, settlement: Settlement, tally: Tally, share: float) -> Receipt:
    """Not yet signed."""
    finding = settlement.findings[entry.miner.uid]
    standing = settlement.standings.of(entry.miner)
    signals = finding.signals
    return Receipt(
        version=RECEIPT_VERSION,
        signer=tally.signer,
        run=tally.run,
        round=tally.round,
        uid=entry.miner.uid,
        registered_at=entry.miner.registered_at,
        hotkey=entry.miner.hotkey,
        peer_id=entry.peer.peer_id if entry.peer else None,
        verdict=finding.verdict,
        reason=f"{finding.reason[:280]}; {standing.pay_reason}",
        manifest=entry.digest,
        rows=entry.manifest.rows if entry.manifest else None,
        norm=finding.norm,
        gain=signals.gain.value if signals else None,
        gain_error=signals.gain.error if signals else None,
        work=signals.work.value if signals and signals.work else None,
        work_error=signals.work.error if signals and signals.work else None,
        mean_gain=standing.gain,
        mean_work=standing.work,
        proven=standing.proven,
        weight=share,
        precision=signals.precision if signals else None,
        likeness=signals.likeness if signals else None,
    )


class Bookkeeper:
    """Keeps the books on disk, and logs and serves their receipts. Raises WaggleError if the file is damaged.

    A round is counted only once the one before it is in the logs. So no crash or full disk leaves a gap there.
    """

    def __init__(self, folder: Path, wallet: Wallet, blobs: Blobs, server: Server, publish: Publish, run: str) -> None:
        self._folder = folder
        self._sign = wallet.sign
        self._path = folder / STANDINGS_FILE
        self._scores = Log(folder / SCORES_FILE)
        self._unlogged = False  # whether the logs may lack some of the books' round
        self._opened = False
        self.disclosure = Disclosure(folder, blobs, server, publish)
        self.books = Books(standings=Standings(run=run))
        if self._path.exists():
            try:
                self.books = Books.decode(self._path.read_bytes())
            except BadMessage as error:
                cure = "Restore it, or remove it to start afresh. An audit shows either as a fresh start."
                raise WaggleError(f"{self._path}: {error}. {cure}") from error
            self._try_to_log(logged=last_lines(self._scores.path))
            self._serve()

    def standings(self, run: str) -> Standings:
        """The standings in that run. Each run starts afresh."""
        return self.books.standings.migrated() if self.books.standings.run == run else Standings(run=run)

    async def enter(self, entries: Sequence[Entry], settlement: Settlement, tally: Tally, delay: int = 0) -> None:
        """Count a round. `tally` is unsigned, and has no outcome yet. Raises Setback if it cannot be written."""
        try:
            await asyncio.to_thread(self._count, entries, settlement, tally, delay)
        except OSError as error:
            raise Setback(f"{self._folder} cannot be written to: {error.strerror}. Free some space") from error
        self._serve()
        for r in self.books.receipts:
            level = logging.DEBUG if r.verdict is Verdict.SKIPPED else logging.INFO  # there may be hundreds
            log.log(level, "Round %d, UID %d: weight %.3f, %s: %s", r.round, r.uid, r.weight, r.verdict, r.reason)

    def _count(self, entries: Sequence[Entry], settlement: Settlement, tally: Tally, delay: int) -> None:
        if self._unlogged:
            self._log(logged=last_lines(self._scores.path))
        sign = self._sign
        shares = settlement.standings.shares([entry.miner for entry in entries])
        receipts = [receipt_for(entry, settlement, tally, shares[entry.miner.uid]).signed(sign) for entry in entries]
        gain = settlement.reference_gain
        outcome = {"reference_gain": (gain.value, gain.error), "receipts": {r.uid: r.digest for r in receipts}}
        tally = tally.model_copy(update=outcome).signed(sign)
        books = Books(standings=settlement.standings, tally=tally, receipts=receipts, delay=delay)
        self._sign_opening(tally)
        write_atomically(self._path, books.encode())
        self.books = books
        self._opened = True
        self._try_to_log(logged=())

    def _sign_opening(self, tally: Tally) -> None:
        """After each start, as the file may have been removed or restored. And now and then, for when logs are cut."""
        standings = self.standings(tally.run)
        if not self._opened or not standings.counted % OPENING_ROUNDS:
            opening = Opening(signer=tally.signer, round=tally.round, tally=tally.digest, standings=standings)
            line = opening.signed(self._sign).encode()
            Log(self._folder / OPENINGS_FILE).append([line], durably=True)

    def _log(self, logged: Container[bytes]) -> None:
        """Keep the books' tally and receipts, of which some or all may be `logged` already. Raises OSError."""
        if delayed := self.books.delayed:
            write_delayed(self._folder, delayed)
            lines = (receipt.encode() for receipt in self.books.receipts)
            self._scores.append([line for line in lines if line not in logged], durably=True)
        self._unlogged = False

    def _try_to_log(self, logged: Container[bytes]) -> None:
        try:
            self._log(logged)
        except OSError as error:
            self._unlogged = True
            log.warning("Could not write to %s: %s. It is tried again next round.", self._scores.path, error.strerror)

    def _serve(self) -> None:
        if delayed := self.books.delayed:
            self.disclosure.hold(delayed)
