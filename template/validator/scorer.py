"""Scoring a round: collecting its updates, having them judged, and entering the outcome in the books."""

import asyncio
from dataclasses import dataclass, replace

from torch import Tensor

from template import consensus
from template.consensus import Round
from template.errors import Setback
from template.incentive.judge import Case, Judge, Judgement
from template.incentive.reach import Reach, reach
from template.incentive.screen import Refusal
from template.incentive.standings import Standings
from template.node.follower import Follower
from template.node.run import Run
from template.protocol import Tally, Verdict
from template.storage.blobs import round_shelf
from template.validator.books import Bookkeeper
from template.validator.collecting import Collector, Entry


@dataclass(frozen=True)
class Screening:
    """A round that has been judged, and is not yet in the books."""

    entries: dict[int, Entry]
    judgement: Judgement
    tally: Tally  # unsigned, and with no receipts yet


class Scorer:
    """All that a validator does to a round's updates between the commit deadline and its seal."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._node = follower.node
        self._bookkeeper = Bookkeeper(follower.node, follower.head.run.digest)
        self._judge: tuple[Run, Judge] | None = None
        self._troubled = 0  # rounds in a row

    @property
    def judge(self) -> Judge:
        """That of the run in force."""
        run = self._follower.head.run
        if self._judge is None or self._judge[0] is not run:
            self._judge = run, Judge(run.learner, run.dataset)
        return self._judge[1]

    @property
    def standings(self) -> Standings:
        """Each run starts afresh."""
        standings = self._bookkeeper.books.standings
        run = self._follower.head.run.digest
        return standings if standings.run == run else Standings(run=run)

    @property
    def tally(self) -> str | None:
        """The digest of the last round's."""
        tally = self._bookkeeper.books.tally
        return tally.digest if tally else None

    def _excused(self, entries: dict[int, Entry]) -> dict[int, Entry]:
        """Raises Setback if the fault seems to lie with this validator's own link."""
        proven = {uid for uid, entry in entries.items() if self.standings.of(entry.miner).proven}
        verdicts = {uid: entry.verdict for uid, entry in entries.items()}
        found = reach(verdicts, proven, self._troubled, self._follower.head.run.spec.scoring.window)
        self._troubled = 0 if found is Reach.GOOD else self._troubled + 1
        if found is Reach.CUT_OFF:
            raise Setback("this validator reached too few miners, so it seals and counts nothing. Check its link")
        excuse = Refusal(Verdict.SKIPPED, "most miners were on another state than the validator")
        forked = [uid for uid in entries if found is Reach.FORKED and verdicts[uid] is Verdict.STALE]
        return entries | {uid: replace(entries[uid], outcome=excuse) for uid in forked}

    async def screen(self, round_: Round, reference: Tensor) -> Screening:
        """Wait for the commit deadline, fetch the updates and judge them. Raises Setback."""
        node = self._node
        run = self._follower.head.run
        state = self._follower.head.state
        late = Setback("this validator came to the round too late, so no miner's standing changes")
        parts = await asyncio.to_thread(run.layout.at(round_.number).encode_update, reference)
        miners = consensus.miners(await node.look(round_.commit))
        if await node.chain.block() >= round_.seal - consensus.COMMIT_MARGIN or self.standings.round >= round_.number:
            raise late
        rows_hash, deadline_hash = [await node.chain.block_hash(b) for b in (round_.rows_block, round_.commit)]
        collector = Collector(node.swarm, run, state.hash, round_, rows_hash, node.chain.block_time)
        with node.phases.timing("reveal"):
            entries = self._excused(await collector.collect(miners, self.standings))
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
        await self._bookkeeper.enter(list(screening.entries.values()), screening.judgement, screening.tally)
