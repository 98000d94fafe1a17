"""A validator's books: its standings, and the signed receipts that led to them."""

import asyncio
import logging
from collections.abc import Container, Sequence

from template.errors import BadMessage, WaggleError
from template.files import write_atomically
from template.incentive.judge import Judgement
from template.incentive.standings import Standings
from template.node.node import Node
from template.protocol import RECEIPT_VERSION, Message, Receipt, Tally, Verdict
from template.report.journal import SCORES_FILE, append_lines, last_lines
from template.storage.blobs import PUBLIC
from template.validator.collecting import Entry

STANDINGS_FILE = "standings.json"
RECEIPT_ROUNDS = 16  # for which a receipt can be asked for by round and UID
log = logging.getLogger(__name__)


class Books(Message):
    """The standings with the receipts that led to them. One write counts a round, so no crash can count half of it."""

    MAX_BYTES = Standings.MAX_BYTES
    standings: Standings
    tally: Tally | None = None
    receipts: tuple[Receipt, ...] = ()


def receipt_for(entry: Entry, judgement: Judgement, tally: Tally, share: float) -> Receipt:
    """Not yet signed."""
    finding = judgement.findings[entry.miner.uid]
    standing = judgement.standings.of(entry.miner)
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
        reason=f"{finding.reason[:300]}; {standing.pay_reason}",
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
    )


class Bookkeeper:
    """Keeps the books on disk, and logs and serves their receipts. Raises WaggleError if the file is damaged."""

    def __init__(self, node: Node, run: str) -> None:
        self._node = node
        self._path = node.folder / STANDINGS_FILE
        self.books = Books(standings=Standings(run=run))
        if self._path.exists():
            try:
                self.books = Books.decode(self._path.read_bytes())
            except BadMessage as error:
                raise WaggleError(f"{self._path}: {error}. Restore it, or remove it to start afresh.") from error
            self._show(logged=last_lines(node.folder / SCORES_FILE))

    async def enter(self, entries: Sequence[Entry], judgement: Judgement, tally: Tally) -> None:
        """Count a round. `tally` is unsigned, and has no receipts yet."""
        self.books = await asyncio.to_thread(self._written, entries, judgement, tally)
        self._show(logged=())
        for r in self.books.receipts:
            level = logging.DEBUG if r.verdict is Verdict.SKIPPED else logging.INFO  # there may be hundreds
            log.log(level, "Round %d, UID %d: weight %.3f, %s: %s", r.round, r.uid, r.weight, r.verdict, r.reason)

    def _written(self, entries: Sequence[Entry], judgement: Judgement, tally: Tally) -> Books:
        sign = self._node.wallet.sign
        shares = judgement.standings.shares([entry.miner for entry in entries])
        receipts = [receipt_for(entry, judgement, tally, shares[entry.miner.uid]).signed(sign) for entry in entries]
        tally = tally.model_copy(update={"receipts": {receipt.uid: receipt.digest for receipt in receipts}})
        books = Books(standings=judgement.standings, tally=tally.signed(sign), receipts=receipts)
        write_atomically(self._path, books.encode())
        return books

    def _show(self, logged: Container[bytes]) -> None:
        """Log and serve the books' receipts. After a restart, some or all are `logged` already."""
        node = self._node
        books = self.books
        if books.tally is None:
            return
        node.publish([node.blobs.put(books.tally.encode(), PUBLIC)])
        lines = [receipt.encode() for receipt in books.receipts]
        append_lines(node.folder / SCORES_FILE, [line for line in lines if line not in logged])
        node.server.forget_receipts(up_to=books.tally.round - RECEIPT_ROUNDS)
        for receipt in books.receipts:
            node.server.offer_receipt(receipt, receipt.as_version_1(node.wallet.sign))
