"""Reading a live subnet with no wallet: the chain's facts, and what its validators show to a stranger."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from template import consensus
from template.chain.client import Chain
from template.chain.keys import verify
from template.consensus import Calendar, Claim
from template.errors import BadMessage, Setback
from template.metagraph import Metagraph
from template.node.charter import TooOld, checked_charter, signer_of
from template.protocol import (
    Charter,
    Chronicle,
    DataIndex,
    Peer,
    Receipt,
    Report,
    Request,
    RoundFigures,
    Seal,
    Status,
    Survey,
    digest_of,
)
from template.report.wording import DAY, delay_notice
from template.swarm.client import reports
from template.swarm.daemon import IPAddress
from template.swarm.identity import Identity
from template.swarm.link import Link

ANSWER_SECONDS = 30
REPORT_SECONDS = 5
SLOWEST_RATE = 100_000  # bytes a second, at which an answer that is worth waiting for may come
ASKED_VALIDATORS = 16  # the best ranked, for a status or a download
MOST_PAGES = 500  # of a chronicle, in one reading
LOOPBACK = ip_address("127.0.0.1")


class Missing(Setback):
    """A validator does not have what was asked for, or does not show it to a stranger."""


class Busy(Setback):
    """A validator has had no time for a stranger."""


class NoRun(Setback):
    """No run can be shown. The message says why."""


@dataclass(frozen=True)
class Hyperparameters:
    """The subnet's rules on chain."""

    block_time: float
    tempo: int
    immunity: int  # blocks

    @property
    def epochs_a_day(self) -> float:
        return DAY / (self.tempo * self.block_time)

    @classmethod
    async def read(cls, chain: Chain) -> Self:
        return cls(chain.block_time, await chain.tempo(), await chain.immunity())


@dataclass(frozen=True)
class SealedRun:
    """A validator's claim on chain, with the seal that it names and that seal's charter."""

    claim: Claim
    seal: Seal
    charter: Charter


@dataclass(frozen=True)
class RunHistory:
    """What a validator's chronicle says: each round's figures, and the charter that waits to take effect."""

    rounds: list[RoundFigures]
    waiting: Charter | None = None
    proposed: tuple[str, float] | None = None  # a state, and its loss


def _why_no_claim(metagraph: Metagraph) -> str:
    if not consensus.claims(metagraph):
        return "No validator runs Waggle yet. The owner, or a hotkey with a permit, starts one with: waggle validator"
    return "A validator has announced itself, and has sealed nothing. The owner starts a run with: waggle run start"


def _winner(sealed: SealedRun, metagraph: Metagraph) -> Claim:
    """The claim that nodes follow. A leader's seal whose deadline has not come yet is all but sure to win."""
    spec = sealed.charter.spec
    calendar = Calendar(spec.timing, sealed.seal.start_block)
    winner = consensus.winner(metagraph, calendar, consensus.least_share(metagraph, spec))
    is_ahead = winner is None or winner.commitment.round < sealed.seal.round
    return sealed.claim if winner is None or (is_ahead and consensus.is_on_time(sealed.claim, calendar)) else winner


@dataclass(frozen=True)
class SubnetReader:
    """A peer that asks validators for public things. It reads the chain once, so it may last a whole download."""

    netuid: int
    metagraph: Metagraph
    hyperparameters: Hyperparameters
    link: Link

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: str, netuid: int, ip: IPAddress = LOOPBACK, port: int = 0) -> AsyncIterator[Self]:
        async with Chain.connect(endpoint, netuid) as chain:
            metagraph = await chain.metagraph()
            hyperparameters = await Hyperparameters.read(chain)
            is_private = await chain.is_private()
        with tempfile.TemporaryDirectory() as folder:
            identity = Identity(Path(folder, "peer.key"))
            async with Link.listen(identity, ip, port, private_network=is_private) as link:
                yield cls(netuid, metagraph, hyperparameters, link)

    @property
    def claims(self) -> list[Claim]:
        """Every validator's claim, in order of rank."""
        return consensus.claims(self.metagraph)

    @property
    def best_claims(self) -> list[Claim]:
        return self.claims[:ASKED_VALIDATORS]

    async def ask(self, peer: Peer, request: Request, limit: int) -> bytes:
        """A peer's answer, of at most `limit` bytes. Raises Setback or BadMessage."""
        status = Status.BUSY
        body = b""
        said_busy = False
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS + limit / SLOWEST_RATE * bool(request.wait)):
                while status is Status.BUSY:  # which the other side holds back, so there is no need to pause
                    status, body = await self.link.ask(peer, request, limit)
                    said_busy = status is Status.BUSY
        if status is Status.MISSING:
            raise Missing("it does not have that")
        if status is Status.STRANGER:
            raise Missing("that is not public")
        if status is not Status.OK:
            raise (Busy if said_busy else Setback)(body.decode(errors="replace") or "it gave no answer")
        return body

    async def blob(self, peer: Peer, digest: str, limit: int, wait: float = 0) -> bytes:
        if digest_of(data := await self.ask(peer, Request(blob=digest, wait=wait), limit)) != digest:
            raise BadMessage("it sent the wrong bytes")
        return data

    async def survey(self, peers: Iterable[Peer], survey: Survey, seconds: float) -> dict[Peer, Report]:
        """The reports of those peers that answer in time."""
        return await reports(self.link, peers, survey, seconds)

    async def reports(self) -> dict[int, Report]:
        """Where each of the best-ranked validators stands, by UID. Those that do not answer are left out."""
        found = await self.survey((claim.peer for claim in self.best_claims), Survey(), REPORT_SECONDS)
        return {peer.uid: report for peer, report in found.items()}

    async def _sealed_by(self, claim: Claim) -> SealedRun:
        encoded = await self.blob(claim.peer, claim.commitment.digest, Seal.MAX_BYTES)
        seal = Seal.decode(encoded).verified(verify, claim.neuron.hotkey)
        signed = await self.blob(claim.peer, seal.charter, Charter.MAX_BYTES)
        charter = checked_charter(signed, signer_of(signed), self.netuid)  # who may be a former owner
        if (seal.round, seal.run) != (claim.commitment.round, charter.run):
            raise BadMessage("its seal is not the one that it committed to")
        return SealedRun(claim, seal, charter)

    async def sealed_run(self) -> SealedRun:
        """The newest seal that counts, or that will once its deadline has passed. Raises NoRun."""
        failures = []
        for claim in (claim for claim in self.best_claims if claim.has_seal):
            try:
                sealed = await self._sealed_by(claim)
            except TooOld as error:
                raise NoRun(str(error)) from error
            except (Setback, BadMessage) as error:
                failures.append(f"{claim.peer}: {error}")
                continue
            if (winner := _winner(sealed, self.metagraph)) != claim:
                with suppress(Setback, BadMessage):
                    return await self._sealed_by(winner)
            return sealed
        if failures:
            raise NoRun(f"No validator shows the seal that it has on chain ({'; '.join(failures)}). They may be down.")
        raise NoRun(_why_no_claim(self.metagraph))

    async def charter(self) -> Charter | None:
        """The charter of the best-ranked validator that answers."""
        for claim in (claim for claim in self.claims if claim.has_seal):
            with suppress(Setback, BadMessage):
                return (await self._sealed_by(claim)).charter
        return None

    async def charter_and_data(self) -> tuple[Charter, DataIndex]:
        """The charter and the data's index, from the best-ranked validator that shows both. Raises Setback."""
        for claim in (claim for claim in self.claims if claim.has_seal):
            try:
                charter = (await self._sealed_by(claim)).charter
                return charter, DataIndex.decode(await self.blob(claim.peer, charter.data, DataIndex.MAX_BYTES))
            except TooOld:
                raise
            except (Setback, BadMessage):
                continue
        raise Setback("No validator showed a run. Check that one is up, or start a run with: waggle run start")

    async def chronicle(self, claim: Claim, first: int) -> Chronicle:
        """One page of a validator's chronicle, from round `first` on."""
        return Chronicle.decode(await self.ask(claim.peer, Request(chronicle=first, wait=10), Chronicle.MAX_BYTES))

    def _waiting(self, chronicle: Chronicle) -> Charter | None:
        with suppress(BadMessage, TooOld):
            return checked_charter((chronicle.waiting or "").encode(), self.metagraph.owner, self.netuid)
        return None

    async def history(self, sealed: SealedRun, first: int = 0) -> RunHistory:
        """As much as the sealer shows of the run's history, from round `first` on."""
        history = RunHistory([])
        with suppress(Setback, BadMessage):
            for _ in range(MOST_PAGES):
                chronicle = await self.chronicle(sealed.claim, first)
                rounds = [each for each in chronicle.rounds if each.round >= first and chronicle.run == sealed.seal.run]
                history = RunHistory(history.rounds + rounds, self._waiting(chronicle), chronicle.proposed)
                if len(rounds) < Chronicle.MOST_ROUNDS:
                    break
                first = max(each.round for each in rounds) + 1
        return history

    async def sealer_receipts(self, sealed: SealedRun, number: int) -> list[Receipt]:
        """All the sealer's receipts of one round. Empty if it does not show them."""
        claim = sealed.claim
        limit = len(self.metagraph.neurons) * (Receipt.MAX_BYTES + 1)
        receipts = []
        with suppress(Setback, BadMessage):
            try:
                lines = await self.ask(claim.peer, Request(receipts=number, wait=10), limit)
                receipts = [Receipt.decode(line).verified(verify, claim.neuron.hotkey) for line in lines.split(b"\n")]
            except Busy:  # a single receipt does not wait for a turn
                receipts = await self.receipts(None, number)
        return [receipt for receipt in receipts if (receipt.run, receipt.round) == (sealed.seal.run, number)]

    async def public_receipts(self, sealed: SealedRun, report: Report | None) -> list[Receipt]:
        """Those of the newest round that is public, as the sealer's `report` names it."""
        number = report.public_round if report else sealed.seal.round
        return [] if number is None or sealed.charter.ends else await self.sealer_receipts(sealed, number)

    async def _receipt(self, claim: Claim, number: int, uid: int) -> Receipt | None:
        request = Request(receipt=(number, uid))
        try:
            body = await self.ask(claim.peer, request, Receipt.MAX_BYTES)
        except Missing:
            return None
        receipt = Receipt.decode(body).verified(verify, claim.neuron.hotkey)
        if (receipt.round, receipt.uid) != (number, uid):
            raise BadMessage("it sent another receipt than the one asked for")
        return receipt

    async def _public_round(self, claim: Claim) -> int:
        report = Report.decode(await self.ask(claim.peer, Request(survey=Survey()), Report.MAX_BYTES))
        if report.public_round is None:
            raise Missing("it has made no round public yet")
        return report.public_round

    async def receipts(self, uid: int | None, number: int | None, delay: int = 0) -> list[Receipt]:
        """One UID's receipt, or every miner's, from the best-ranked validator that has any. Raises Setback.

        They are of round `number`, or else of the newest public round. `delay` is the spec's `receipt_delay`.
        """
        uids = [m.uid for m in consensus.miners(self.metagraph) if uid in (None, m.uid)]
        failures = []
        for claim in (claim for claim in self.claims if claim.has_seal):
            try:
                asked = await self._public_round(claim) if number is None else number
                if found := [receipt for each in uids if (receipt := await self._receipt(claim, asked, each))]:
                    return found
                failures.append(f"{claim.peer} has none for round {asked}")
            except (Setback, BadMessage) as error:
                failures.append(f"{claim.peer}: {error}")
        causes = "; ".join(failures) or "no validator has sealed a round"
        raise Setback(f"No receipts were found ({causes}). Check --uid and --round. {delay_notice(delay)}")
