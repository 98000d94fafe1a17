"""A validator's folder, written by the product's own bookkeeper from made-up measurements. No one trains."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import base58

from template.chain.keys import Wallet
from template.chain.limits import WeightRules
from template.metagraph import Metagraph, Neuron
from template.protocol import PEER_ID_PREFIX, Charter, DataIndex, Manifest, Member, Peer, Seal, Tally, Verdict
from template.report.journal import write_event
from template.report.telemetry import Telemetry
from template.scoring.judge import Settlement
from template.scoring.measure import Finding, Submission
from template.scoring.signals import Estimate, Signals
from template.storage.blobs import PUBLIC, Blobs
from template.swarm.identity import Identity
from template.swarm.peers import PeerMap
from template.swarm.server import Server
from template.validator.books import Bookkeeper
from template.validator.disclosure import Moment
from template.validator.fetch import Entry

REFERENCE_GAIN = Estimate(0.04, 0.004)
NO_COMMIT_REVEAL = Moment(0, 0, WeightRules(100, 360, reveal_epochs=0), 0, 0)
TURNOVER_ROUNDS = 10  # in which one UID goes to a new hotkey


class Scribe:
    """A validator that has just started in `folder`. It tests and merges every miner in every round."""

    def __init__(
        self, folder: Path, wallet: Wallet, charter: Charter, data: DataIndex, miners: int, head: Seal | None = None
    ) -> None:
        """`head` is the last seal that it made before, which it would fetch from its peers."""
        self.folder = folder
        self._wallet = wallet
        self._charter = charter
        self._identity = Identity(folder / "peer.key")
        self._blobs = Blobs(folder / "blobs")
        self.server = Server(self._identity.bind(wallet, 1), PeerMap(1, Metagraph(0, "", ())), self._blobs)
        self._random = random.Random(0)
        self._entries = [self._newcomer(uid, 0) for uid in range(1, miners + 1)]
        for message in (charter, data):
            self._blobs.put(message.encode(), PUBLIC)
        self.head = head or self._seal(0, None)
        self._blobs.put(self.head.encode(), PUBLIC)
        self.keeper = self.open_books()
        self.telemetry = Telemetry(folder)
        write_event(folder, "join", run=charter.run, data=None, model=None, hotkey=wallet.hotkey)

    def open_books(self) -> Bookkeeper:
        return Bookkeeper(self.folder, self._wallet, self._blobs, self.server, lambda digests: None, self._charter.run)

    def _digest(self) -> str:
        return self._random.randbytes(32).hex()

    def _newcomer(self, uid: int, block: int) -> Entry:
        hotkey = base58.b58encode(b"\x2a" + self._random.randbytes(34)).decode()
        peer = Peer(uid=uid, peer_id=base58.b58encode(PEER_ID_PREFIX + self._random.randbytes(32)).decode())
        return Entry(Neuron(uid, hotkey, block), Submission((), lambda _: b""), peer)

    def _seal(self, number: int, parent: Seal | None, **fields: Any) -> Seal:
        state = self._digest()
        return Seal(
            signer=self._wallet.hotkey,
            run=self._charter.run,
            charter=self._charter.digest,
            start_block=0,
            round=number,
            steps=number,
            parent=parent.digest if parent else None,
            state_before=parent.state_after if parent else state,
            state_after=state,
            **fields,
        ).signed(self._wallet.sign)

    def _blank_tally(self, number: int) -> Tally:
        deadline_hash = self._digest()
        return Tally(
            signer=self._wallet.hotkey,
            run=self._charter.run,
            charter=self._charter.digest,
            round=number,
            base=self.head.state_after,
            rows_hash=self._digest(),
            deadline_hash=deadline_hash,
            peer_id=self._identity.peer_id,
            seed=self._identity.sign(Tally.seeding(deadline_hash)).hex(),
            reference=(self._digest(),),
            reference_gain=(REFERENCE_GAIN.value, REFERENCE_GAIN.error),
            receipts={},
        )

    def _settlement(self, number: int) -> Settlement:
        """Gains are under the usual one, so that every test in a standing moves its weight."""
        draw = self._random.uniform
        miners = [entry.miner for entry in self._entries]
        signals = {
            miner.uid: Signals(Estimate(draw(0.02, 0.035), draw(0.003, 0.005)), Estimate(draw(4, 9), draw(0.9, 1.1)))
            for miner in miners
        }
        before = self.keeper.books.standings
        verdicts = dict.fromkeys(signals, Verdict.MERGED)
        standings = before.after(number, miners, verdicts, signals, REFERENCE_GAIN, self._charter.spec)
        findings = {uid: Finding(norm=draw(5, 6), signals=measured) for uid, measured in signals.items()}
        return Settlement(findings, REFERENCE_GAIN, standings)

    async def play(self) -> None:
        """Seal, count and report the next round. Raises Setback if it cannot be counted."""
        number = self.head.round + 1
        self._random.seed(number)
        if not number % TURNOVER_ROUNDS:
            place = number // TURNOVER_ROUNDS % len(self._entries)
            self._entries[place] = self._newcomer(place + 1, number)
        inner = self._charter.spec.inner
        stock = Manifest.model_construct(rows=inner.steps * inner.batch)  # type: ignore[call-arg]
        entries = [replace(entry, manifest=stock, digest=self._digest()) for entry in self._entries]
        roster = [Member(peer=entry.peer, manifest=str(entry.digest), scale=1 / len(entries)) for entry in entries]
        tally = self._blank_tally(number)
        last = self.keeper.books.tally
        self.head = self._seal(number, self.head, roster=roster, tally=last.digest if last else None)
        seal = self._blobs.put(self.head.encode(), PUBLIC)
        await self.keeper.enter(entries, self._settlement(number), tally)
        await self.keeper.disclosure.open_what_is_due(NO_COMMIT_REVEAL)
        write_event(self.folder, "weights", weights={r.uid: r.weight for r in self.keeper.books.receipts})
        self.telemetry.report_round(
            round=number,
            seal=seal,
            state_hash=self.head.state_after,
            loss=1 + 4 / number**0.5,
            roster=[entry.miner.uid for entry in entries],
            phases={phase: self._random.uniform(1, 60) for phase in ("train", "reveal", "screen", "seal", "wait")},
            **{name: self._random.randrange(10**6) for name in ("tokens_per_second", "bytes_sent", "bytes_received")},
        )
