"""A validator's books: screening a round, and the receipts and standings that come of it."""

import asyncio
import logging
from collections.abc import Container
from dataclasses import dataclass, replace

from torch import Tensor

from template import consensus
from template.consensus import Round
from template.errors import BadMessage, Setback, WaggleError
from template.files import write_atomically
from template.incentive.judge import Case, Judge, Judgement
from template.incentive.reach import Reach, reach
from template.incentive.screen import Refusal
from template.incentive.standings import Standings
from template.node.follower import Follower
from template.node.reveal import Entry, Reveal
from template.node.run import Run
from template.protocol import RECEIPT_VERSION, Message, Receipt, Tally, Verdict
from template.report.journal import SCORES_FILE, append_lines, last_lines
from template.storage.blobs import PUBLIC, round_shelf

STANDINGS_FILE = "standings.json"
RECEIPT_ROUNDS = 16  # for which a receipt can be asked for by round and UID
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Screening:
    entries: dict[int, Entry]
    judgement: Judgement
    tally: Tally  # unsigned, and with no receipts yet


class Books(Message):
    """The standings with the receipts that led to them. One write counts a round, so no crash can count half of it."""

    MAX_BYTES = Standings.MAX_BYTES
    standings: Standings
    tally: Tally | None = None
    receipts: tuple[Receipt, ...] = ()


class Scorer:
    def __init__(self, follower: Follower) -> None:
        self._follower, self._node = follower, follower.node
        self._path = self._node.folder / STANDINGS_FILE
        self._judge: tuple[Run, Judge] | None = None
        self._books = Books(standings=Standings(run=follower.run.digest))
        self._troubled = 0  # rounds in a row
        if self._path.exists():
            try:
                self._books = Books.decode(self._path.read_bytes())
            except BadMessage as error:
                raise WaggleError(f"{self._path}: {error}. Restore it, or remove it to start afresh.") from error
            self._show(logged=last_lines(self._node.folder / SCORES_FILE))

    @property
    def judge(self) -> Judge:
        if self._judge is None or self._judge[0] is not self._follower.run:
            self._judge = (run := self._follower.run), Judge(run.learner, run.dataset)
        return self._judge[1]

    @property
    def standings(self) -> Standings:
        """Each run starts afresh."""
        standings, run = self._books.standings, self._follower.run.digest
        return standings if standings.run == run else Standings(run=run)

    @property
    def tally(self) -> str | None:
        """The digest of the last round's."""
        return self._books.tally.digest if self._books.tally else None

    def _excused(self, entries: dict[int, Entry]) -> dict[int, Entry]:
        """Raises Setback if the fault seems to lie with this validator's own link."""
        proven = {uid for uid, entry in entries.items() if self.standings.of(entry.miner).proven}
        verdicts = {uid: entry.verdict for uid, entry in entries.items()}
        found = reach(verdicts, proven, self._troubled, self._follower.run.spec.scoring.window)
        self._troubled = 0 if found is Reach.GOOD else self._troubled + 1
        if found is Reach.CUT_OFF:
            raise Setback("this validator reached too few miners, so it seals and counts nothing. Check its link")
        excuse = Refusal(Verdict.SKIPPED, "most miners were on another state than the validator")
        forked = [uid for uid in entries if found is Reach.FORKED and verdicts[uid] is Verdict.STALE]
        return entries | {uid: replace(entries[uid], outcome=excuse) for uid in forked}

    async def screen(self, round_: Round, reference: Tensor) -> Screening:
        """Wait for the commit deadline, fetch the updates and judge them. Raises Setback."""
        node, run, state = self._node, self._follower.run, self._follower.state
        late = Setback("this validator came to the round too late, so no miner's standing changes")
        parts = await asyncio.to_thread(run.layout.at(round_.number).encode_update, reference)
        miners = consensus.miners(await node.look(round_.commit))
        if await node.chain.block() >= round_.seal - consensus.COMMIT_MARGIN or self.standings.round >= round_.number:
            raise late
        rows_hash, deadline_hash = [await node.chain.block_hash(b) for b in (round_.rows_block, round_.commit)]
        reveal = Reveal(node.swarm, run, state.hash, round_, rows_hash, node.chain.block_time)
        with node.phases.timing("reveal"):
            entries = self._excused(await reveal.collect(miners, self.standings))
        if await node.chain.block() >= round_.seal:  # it was frozen, and the miners were not slow
            raise late
        # No miner can know this seed before it reveals, and anyone can check it afterwards.
        seed = node.identity.sign(Tally.seeding(deadline_hash)).hex()
        case = Case(round_.number, state, miners, {uid: entry.outcome for uid, entry in entries.items()}, parts, seed)
        with node.phases.timing("screen"):
            judgement = await asyncio.to_thread(self.judge.judge, case, self.standings)
        kept = await asyncio.to_thread(lambda: tuple(node.blobs.put(p, round_shelf(round_.number)) for p in parts))
        tally = Tally(
            signer=node.wallet.hotkey,
            run=run.digest,
            charter=run.charter.digest,
            round=round_.number,
            base=state.hash,
            rows_hash=rows_hash,
            deadline_hash=deadline_hash,
            peer_id=node.swarm.peer_id,
            seed=seed,
            reference=kept,
            reference_gain=(judgement.reference_gain.value, judgement.reference_gain.error),
            receipts={},
        )
        return Screening(entries, judgement, tally)

    async def settle(self, screening: Screening) -> None:
        """Sign, log and serve a receipt for every miner, and keep the new standings."""
        sign, standings = self._node.wallet.sign, screening.judgement.standings
        shares = standings.shares([entry.miner for entry in screening.entries.values()])
        receipts = tuple(self._receipt(screening, uid, share).signed(sign) for uid, share in shares.items())
        tally = screening.tally.model_copy(update={"receipts": {receipt.uid: receipt.digest for receipt in receipts}})
        books = Books(standings=standings, tally=tally.signed(sign), receipts=receipts)
        await asyncio.to_thread(write_atomically, self._path, books.encode())
        self._books = books
        self._show(logged=())
        for r in receipts:
            log.info("Round %d, UID %d: weight %.3f, %s: %s", r.round, r.uid, r.weight, r.verdict, r.reason)

    def _show(self, logged: Container[bytes]) -> None:
        """Log and serve the books' receipts. After a restart, some or all are `logged` already."""
        node, books = self._node, self._books
        if books.tally is not None:
            node.publish([node.blobs.put(books.tally.encode(), PUBLIC)])
            lines = {(receipt.round, receipt.uid): receipt.encode() for receipt in books.receipts}
            append_lines(node.folder / SCORES_FILE, [line for line in lines.values() if line not in logged])
            since, server = books.tally.round - RECEIPT_ROUNDS, node.server
            firsts = {(r.round, r.uid): r.as_version_1(node.wallet.sign).encode() for r in books.receipts}
            server.first_receipts = {
                key: line for key, line in server.first_receipts.items() if key[0] > since
            } | firsts
            server.receipts = {key: line for key, line in server.receipts.items() if key[0] > since} | lines

    def _receipt(self, screening: Screening, uid: int, share: float) -> Receipt:
        entry, finding = screening.entries[uid], screening.judgement.findings[uid]
        standing, signals = screening.judgement.standings.of(entry.miner), finding.signals
        return Receipt(
            version=RECEIPT_VERSION,
            signer=screening.tally.signer,
            run=screening.tally.run,
            round=screening.tally.round,
            uid=uid,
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
