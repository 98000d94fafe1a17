"""The dashboard's looks at a subnet, and what it remembers of them across failures and restarts."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from template.consensus import claims
from template.errors import BadMessage, Setback, WaggleError
from template.files import write_atomically
from template.metagraph import Metagraph
from template.operator.subnet_reader import Hyperparameters, SealedRun, SubnetReader
from template.protocol import Charter, DataIndex, Message, Receipt, RoundFigures, Seal
from template.public.database import SubnetDatabase
from template.public.status import Snapshot, SubnetStatus, read_snapshot, status_of

MEMORY_FILE = "last-look.json"
EARLIER_ROUNDS = 16  # whose receipts a validator still serves
STALE_LOOKS = 3  # and blocks, in which the chain has not been seen to move
STALE_BLOCKS = 5


class DataSummary(BaseModel, frozen=True):
    """What a run's data is, as its index says."""

    digest: str
    tokenizer: str
    rows: int
    max_length: int
    answers: bool

    @classmethod
    def of(cls, index: DataIndex) -> "DataSummary":
        rows = sum(each.rows for each in index.train) + sum(each.rows for each in index.sets)
        about = index.model_dump(include={"tokenizer", "max_length", "answers"})
        return cls(digest=index.digest, rows=rows, **about)


class LastLook(Message):
    """The last status that was read, and the seal and the charter behind it."""

    MAX_BYTES = 1 << 25
    status: SubnetStatus
    seal: Seal | None = None
    charter: Charter | None = None
    data: DataSummary | None = None


class Lookout:
    """Looks at a subnet. Whatever no validator shows any more, it fills in from its folder."""

    def __init__(self, folder: Path, netuid: int, seconds: float) -> None:
        """`seconds` pass between two looks."""
        self.database = SubnetDatabase(folder)
        self.seconds = seconds
        self._netuid = netuid
        self._file = folder / MEMORY_FILE
        self._last = self._remembered()
        self._is_current = False  # whether the last try worked
        self._rounds = {each.round: each for each in self.database.rounds(self._run)}
        self._receipts = self.database.newest_receipts(self._run)
        self._read_from: tuple[str, str] | None = None  # the run and the sealer, whose chronicle has been read

    def _remembered(self) -> LastLook | None:
        try:
            last = LastLook.decode(self._file.read_bytes())
        except FileNotFoundError:
            return None
        except BadMessage as error:
            raise WaggleError(f"{self._file}: {error}. Remove that file; the history is in another.") from error
        return last if last.status.netuid == self._netuid else None

    @property
    def _run(self) -> str:
        return (self._last and self._last.status.run) or ""

    @property
    def stale_after(self) -> float:
        """In seconds."""
        return STALE_LOOKS * self.seconds + STALE_BLOCKS * (self._last.status.block_time if self._last else 0)

    @property
    def status(self) -> SubnetStatus | None:
        if self._last is None:
            return None
        status = self._last.status
        return replace(status, stale=not self._is_current or time.time() > (status.as_of or 0) + self.stale_after)

    @property
    def data(self) -> DataSummary | None:
        return self._last.data if self._last else None

    @property
    def rounds(self) -> list[RoundFigures]:
        return [self._rounds[number] for number in sorted(self._rounds)]

    def _first_unread(self, sealed: SealedRun) -> int:
        """Each sealer's whole chronicle is read once, which fills any gaps that another has left."""
        return max(self._rounds, default=-1) + 1 if self._read_from == (sealed.seal.run, sealed.seal.signer) else 0

    def _remembered_run(self, metagraph: Metagraph) -> SealedRun | None:
        """Unless its sealer is no validator on this chain, as when a folder has served another devnet."""
        if self._last is None or (seal := self._last.seal) is None or (charter := self._last.charter) is None:
            return None
        sealers = (claim for claim in claims(metagraph) if claim.neuron.hotkey == seal.signer)
        return next((SealedRun(claim, seal, charter) for claim in sealers), None)

    def _filled_in(self, snapshot: Snapshot, metagraph: Metagraph) -> Snapshot:
        """Store what is new in it, and return it with all that is known of its run."""
        if (sealed := snapshot.sealed or self._remembered_run(metagraph)) is None:
            return snapshot
        if (run := sealed.seal.run) != self._run:
            self._rounds = {each.round: each for each in self.database.rounds(run)}
            self._receipts = self.database.newest_receipts(run)
        news = [each for each in snapshot.history.rounds if self._rounds.get(each.round) != each]
        self.database.add_rounds(run, news)
        self._rounds |= {each.round: each for each in news}
        if snapshot.history.rounds:
            self._read_from = run, sealed.seal.signer
        if snapshot.receipts and snapshot.receipts != self._receipts:
            self.database.add_receipts(snapshot.receipts)
            self._receipts = list(snapshot.receipts)
        history = replace(snapshot.history, rounds=self.rounds)
        return replace(snapshot, sealed=sealed, history=history, receipts=[] if sealed.charter.ends else self._receipts)

    def take(
        self, metagraph: Metagraph, hyperparameters: Hyperparameters, snapshot: Snapshot, data: DataSummary | None
    ) -> None:
        """Take in one look. This writes to disk."""
        snapshot = self._filled_in(snapshot, metagraph)
        before = self._last.status if self._last else None
        as_of = before.as_of if before and before.block == metagraph.block else time.time()
        status = replace(status_of(self._netuid, metagraph, hyperparameters, snapshot), as_of=as_of)
        sealed = snapshot.sealed
        self._last = LastLook(status=status, seal=sealed and sealed.seal, charter=sealed and sealed.charter, data=data)
        self._is_current = True
        write_atomically(self._file, self._last.encode())

    async def _catch_up_on_receipts(self, reader: SubnetReader, sealed: SealedRun, newest: Receipt) -> None:
        had = max((each.round for each in self._receipts[:1] if each.run == newest.run), default=0)
        for number in range(max(had + 1, newest.round - EARLIER_ROUNDS + 1), newest.round):
            await asyncio.to_thread(self.database.add_receipts, await reader.sealer_receipts(sealed, number))

    async def _data_of(self, reader: SubnetReader, sealed: SealedRun) -> DataSummary | None:
        if self.data and self.data.digest == sealed.charter.data:
            return self.data
        with suppress(Setback, BadMessage):
            encoded = await reader.blob(sealed.claim.peer, sealed.charter.data, DataIndex.MAX_BYTES)
            return DataSummary.of(DataIndex.decode(encoded))
        return None

    async def look(self, endpoint: str) -> None:
        """Raises WaggleError or OSError, and what it has is then stale."""
        try:
            async with SubnetReader.open(endpoint, self._netuid) as reader:
                snapshot = await read_snapshot(reader, self._first_unread)
                data = await self._data_of(reader, snapshot.sealed) if snapshot.sealed else self.data
                if snapshot.sealed and snapshot.receipts:
                    await self._catch_up_on_receipts(reader, snapshot.sealed, snapshot.receipts[0])
            await asyncio.to_thread(self.take, reader.metagraph, reader.hyperparameters, snapshot, data)
        except (WaggleError, OSError):
            self._is_current = False
            raise
