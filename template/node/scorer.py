"""A validator's books: screening a round, and the receipts and standings that come of it."""

import asyncio
import logging
from dataclasses import dataclass

from torch import Tensor

from template import consensus
from template.consensus import Round
from template.errors import BadMessage, Setback, WaggleError
from template.files import write_atomically
from template.incentive.judge import Case, Judge, Judgement
from template.incentive.standings import Standings
from template.node.follower import Follower
from template.node.reveal import Entry, Reveal
from template.protocol import Receipt, Tally
from template.report.journal import SCORES_FILE, append_lines
from template.storage.blobs import PUBLIC, round_shelf

STANDINGS_FILE = "standings.json"
RECEIPT_ROUNDS = 16  # for which a receipt can be asked for by round and UID
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Screening:
    entries: dict[int, Entry]
    judgement: Judgement
    tally: Tally  # unsigned, and with no receipts yet


class Scorer:
    def __init__(self, follower: Follower) -> None:
        self._follower, self._node = follower, follower.node
        self._path = self._node.folder / STANDINGS_FILE
        self.judge = Judge(follower.run.learner, follower.run.dataset)
        self.tally: str | None = None  # the digest of the last round's
        self.standings = Standings(run=follower.run.digest)
        if self._path.exists():
            try:
                self.standings = Standings.decode(self._path.read_bytes())
            except BadMessage as error:
                raise WaggleError(f"{self._path}: {error}. Restore it, or remove it to start afresh.") from error

    async def screen(self, round_: Round, reference: Tensor) -> Screening:
        """Wait for the commit deadline, fetch the updates and judge them. Raises Setback."""
        node, run, state = self._node, self._follower.run, self._follower.state
        if self.standings.run != run.digest:
            self.standings, self.judge = Standings(run=run.digest), Judge(run.learner, run.dataset)
        parts = await asyncio.to_thread(run.layout.encode_update, reference)
        miners = consensus.miners(await node.look(round_.commit))
        if await node.chain.block() >= round_.reveal or self.standings.round >= round_.number:
            raise Setback("this validator came to the round too late, so no miner's standing changes")
        rows_hash, deadline_hash = [await node.chain.block_hash(b) for b in (round_.rows_block, round_.commit)]
        reveal = Reveal(node.swarm, run, state.hash, round_, rows_hash, node.chain.block_time)
        entries = await reveal.collect(miners, self.standings)
        # No miner can know this seed before it reveals, and anyone can check it afterwards.
        seed = node.identity.sign(Tally.seeding(deadline_hash)).hex()
        case = Case(round_.number, state, miners, {uid: entry.outcome for uid, entry in entries.items()}, parts, seed)
        judgement = await asyncio.to_thread(self.judge.judge, case, self.standings)
        kept = await asyncio.to_thread(lambda: tuple(node.blobs.put(p, round_shelf(round_.number)) for p in parts))
        tally = Tally(
            signer=node.wallet.hotkey,
            run=run.digest,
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

    def settle(self, screening: Screening) -> None:
        """Sign, log and serve a receipt for every miner, and keep the new standings."""
        node, standings, number = self._node, screening.judgement.standings, screening.tally.round
        shares = standings.shares([entry.miner for entry in screening.entries.values()])
        receipts = [self._receipt(screening, uid, share).signed(node.wallet.sign) for uid, share in shares.items()]
        lines = [receipt.encode() for receipt in receipts]
        served = {key: line for key, line in node.server.receipts.items() if key[0] > number - RECEIPT_ROUNDS}
        node.server.receipts = served | {(number, r.uid): line for r, line in zip(receipts, lines, strict=True)}
        append_lines(node.folder / SCORES_FILE, lines)
        tally = screening.tally.model_copy(update={"receipts": {receipt.uid: receipt.digest for receipt in receipts}})
        self.tally = node.blobs.put(tally.signed(node.wallet.sign).encode(), PUBLIC)
        write_atomically(self._path, standings.encode())
        self.standings = standings
        for r in receipts:
            log.info("Round %d, UID %d: weight %.3f, %s: %s", number, r.uid, r.weight, r.verdict, r.reason)

    def _receipt(self, screening: Screening, uid: int, share: float) -> Receipt:
        entry, finding = screening.entries[uid], screening.judgement.findings[uid]
        standing, signals = screening.judgement.standings.of(entry.miner), finding.signals
        return Receipt(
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
        )
