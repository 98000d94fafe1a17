"""Calling on a live subnet's validators, with no wallet."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from template import consensus
from template.chain.client import Chain
from template.chain.keys import verify
from template.consensus import Claim
from template.errors import BadMessage, Setback
from template.metagraph import Metagraph
from template.node.charter import TooOld, checked_charter, signer_of
from template.protocol import (
    RECEIPT_VERSION,
    Charter,
    DataIndex,
    Peer,
    Receipt,
    Report,
    Request,
    Seal,
    Status,
    Survey,
    digest_of,
)
from template.report.delay import delay_notice
from template.swarm.daemon import IPAddress
from template.swarm.identity import Identity
from template.swarm.link import Link

SECONDS = 30  # for each answer
SLOWEST_RATE = 100_000  # bytes a second, at which an answer that is worth waiting for may come
LOOPBACK = ip_address("127.0.0.1")


class Missing(Setback):
    """A validator does not have what was asked for, or does not show it to a stranger."""


class Busy(Setback):
    """A validator has had no time for a stranger."""


@dataclass(frozen=True)
class Visit:
    """A short-lived peer that asks a subnet's validators for public things."""

    netuid: int
    metagraph: Metagraph
    link: Link

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: str, netuid: int, ip: IPAddress = LOOPBACK, port: int = 0) -> AsyncIterator[Self]:
        async with Chain.connect(endpoint, netuid) as chain:
            metagraph = await chain.metagraph()
        async with cls.to(chain, metagraph, ip, port) as visit:
            yield visit

    @classmethod
    @asynccontextmanager
    async def to(
        cls, chain: Chain, metagraph: Metagraph, ip: IPAddress = LOOPBACK, port: int = 0
    ) -> AsyncIterator[Self]:
        """For a caller that has read the metagraph itself. `chain` may be closed by now."""
        with tempfile.TemporaryDirectory() as folder:
            identity = Identity(Path(folder, "peer.key"))
            async with Link.listen(identity, ip, port, private_network=chain.is_local) as link:
                yield cls(chain.netuid, metagraph, link)

    @property
    def claims(self) -> list[Claim]:
        return consensus.claims(self.metagraph)

    async def ask(self, peer: Peer, request: Request, limit: int) -> bytes:
        """Raises Setback or BadMessage."""
        status = Status.BUSY
        body = b""
        heard = False  # that it is busy
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS + limit / SLOWEST_RATE * bool(request.wait)):
                while status is Status.BUSY:  # which the other side holds back, so there is no need to pause
                    status, body = await self.link.ask(peer, request, limit)
                    heard = status is Status.BUSY
        if status is Status.MISSING:
            raise Missing("it does not have that")
        if status is Status.STRANGER:
            raise Missing("that is not public")
        if status is not Status.OK:
            raise (Busy if heard else Setback)(body.decode(errors="replace") or "it gave no answer")
        return body

    async def blob(self, peer: Peer, digest: str, limit: int, wait: float = 0) -> bytes:
        if digest_of(data := await self.ask(peer, Request(blob=digest, wait=wait), limit)) != digest:
            raise BadMessage("it sent the wrong bytes")
        return data

    async def _charter(self, claim: Claim) -> Charter:
        seal = Seal.decode(await self.blob(claim.peer, claim.commitment.digest, Seal.MAX_BYTES))
        signed = await self.blob(claim.peer, seal.charter, Charter.MAX_BYTES)
        return checked_charter(signed, signer_of(signed), self.netuid)  # who may be a former owner

    async def in_force(self) -> Charter | None:
        """The charter of the best-ranked validator that answers."""
        for claim in (claim for claim in self.claims if claim.has_seal):
            with suppress(Setback, BadMessage):
                return await self._charter(claim)
        return None

    async def run(self) -> tuple[Charter, DataIndex]:
        """The charter in force, and its data's index. Raises Setback or TooOld."""
        for claim in (claim for claim in self.claims if claim.has_seal):
            try:
                charter = await self._charter(claim)
                return charter, DataIndex.decode(await self.blob(claim.peer, charter.data, DataIndex.MAX_BYTES))
            except TooOld:
                raise
            except (Setback, BadMessage):
                continue
        raise Setback("No validator showed a run. Check that one is up, or start a run with: waggle run start")

    async def _receipt(self, claim: Claim, number: int, uid: int) -> Receipt | None:
        request = Request(receipt=(number, uid), receipt_version=RECEIPT_VERSION)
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
        """From the best-ranked validator that has any: of round `number`, or else of its newest public round.

        `delay` is the spec's. With none, that is its latest sealed round.
        """
        uids = [m.uid for m in consensus.miners(self.metagraph) if uid in (None, m.uid)]
        failures = []
        for claim in (claim for claim in self.claims if claim.has_seal):
            try:
                if (asked := number) is None:
                    asked = await self._public_round(claim) if delay else claim.commitment.round
                if found := [receipt for each in uids if (receipt := await self._receipt(claim, asked, each))]:
                    return found
                failures.append(f"{claim.peer} has none for round {asked}")
            except (Setback, BadMessage) as error:
                failures.append(f"{claim.peer}: {error}")
        causes = "; ".join(failures) or "no validator has sealed a round"
        cure = delay_notice(delay) if delay else "Check --uid and --round, or try again in the next round."
        raise Setback(f"No receipts were found ({causes}). {cure}")
