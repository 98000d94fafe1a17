"""One look at a subnet: the chain's facts, and the run as its leading validator shows it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self

from template import consensus
from template.chain.client import Chain
from template.chain.keys import verify
from template.consensus import Calendar, Claim
from template.errors import BadMessage, Setback
from template.metagraph import Metagraph
from template.node.charter import TooOld, checked_charter, signer_of
from template.operator.enquiry import Missing, Visit
from template.protocol import Charter, Chronicle, Receipt, Report, Request, RoundFigures, Seal, Survey
from template.settings import Onlooking
from template.tasks import together

ASKED_VALIDATORS = 16  # the best ranked
REPORT_SECONDS = 5
MOST_PAGES = 500  # of a chronicle, in one look


class NoRun(Setback):
    """No run can be shown. The message says why."""


@dataclass(frozen=True)
class Terms:
    """The subnet's rules on chain."""

    block_time: float
    tempo: int
    immunity: int  # blocks
    seats: int


@dataclass(frozen=True)
class Sealed:
    """The newest seal that counts, or will once its deadline has passed."""

    claim: Claim
    seal: Seal
    charter: Charter


@dataclass(frozen=True)
class Told:
    """What a validator's chronicle adds."""

    rounds: list[RoundFigures]
    waiting: Charter | None = None


def _why_no_claim(metagraph: Metagraph) -> str:
    if not consensus.validators(metagraph):
        return "No neuron has a validator permit. A validator needs stake, and then the next epoch."
    if not consensus.claims(metagraph):
        return "No validator runs Waggle yet. One that has a permit starts with: waggle validator"
    return "A validator has announced itself, and has sealed nothing. The owner starts a run with: waggle run start"


class Lookout:
    """It holds no connection to the chain, so it may last as long as a download takes."""

    def __init__(self, visit: Visit, terms: Terms) -> None:
        self.visit = visit
        self.metagraph = visit.metagraph
        self.terms = terms

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Onlooking) -> AsyncIterator[Self]:
        async with Chain.connect(settings.endpoint, settings.netuid) as chain:
            terms = Terms(chain.block_time, await chain.tempo(), await chain.immunity(), await chain.seats())
            metagraph = await chain.metagraph()
        async with Visit.to(chain, metagraph) as visit:
            yield cls(visit, terms)

    @property
    def claims(self) -> list[Claim]:
        return self.visit.claims[:ASKED_VALIDATORS]

    async def _sealed_by(self, claim: Claim) -> Sealed:
        encoded = await self.visit.blob(claim.peer, claim.commitment.digest, Seal.MAX_BYTES)
        seal = Seal.decode(encoded).verified(verify, claim.neuron.hotkey)
        signed = await self.visit.blob(claim.peer, seal.charter, Charter.MAX_BYTES)
        charter = checked_charter(signed, signer_of(signed), self.visit.netuid)  # who may be a former owner
        if (seal.round, seal.run) != (claim.commitment.round, charter.run):
            raise BadMessage("its seal is not the one that it committed to")
        return Sealed(claim, seal, charter)

    def _counts(self, sealed: Sealed) -> Claim:
        """By the rule that nodes follow. A leader's seal whose deadline has not come yet is all but sure to."""
        spec = sealed.charter.spec
        calendar = Calendar(spec.timing, sealed.seal.start_block)
        winner = consensus.winner(self.metagraph, calendar, consensus.least_share(self.metagraph, spec))
        is_ahead = winner is None or winner.commitment.round < sealed.seal.round
        return sealed.claim if winner is None or (is_ahead and consensus.is_on_time(sealed.claim, calendar)) else winner

    async def sealed(self) -> Sealed:
        """Raises NoRun."""
        failures = []
        for claim in (claim for claim in self.claims if claim.has_seal):
            try:
                sealed = await self._sealed_by(claim)
            except TooOld as error:
                raise NoRun(str(error)) from error
            except (Setback, BadMessage) as error:
                failures.append(f"{claim.peer}: {error}")
                continue
            if (winner := self._counts(sealed)) != claim:
                with suppress(Setback, BadMessage):
                    return await self._sealed_by(winner)
            return sealed
        if failures:
            raise NoRun(f"No validator shows the seal that it has on chain ({'; '.join(failures)}). They may be down.")
        raise NoRun(_why_no_claim(self.metagraph))

    async def reports(self) -> dict[int, Report]:
        """Where each validator that answers stands, by UID."""
        found = {}

        async def ask(claim: Claim) -> None:
            with suppress(Setback, BadMessage, TimeoutError):
                async with asyncio.timeout(REPORT_SECONDS):
                    answer = await self.visit.ask(claim.peer, Request(survey=Survey()), Report.MAX_BYTES)
                found[claim.neuron.uid] = Report.decode(answer)

        await together(map(ask, self.claims))
        return found

    async def chronicle(self, claim: Claim, first: int) -> Chronicle:
        request = Request(chronicle=first, wait=10)
        return Chronicle.decode(await self.visit.ask(claim.peer, request, Chronicle.MAX_BYTES))

    def _waiting(self, chronicle: Chronicle) -> Charter | None:
        with suppress(BadMessage, TooOld):
            return checked_charter((chronicle.waiting or "").encode(), self.metagraph.owner, self.visit.netuid)
        return None

    async def told(self, sealed: Sealed, first: int = 0) -> Told:
        """From round `first` on. A validator of an earlier release tells nothing."""
        told = Told([])
        with suppress(Setback, BadMessage):
            for _ in range(MOST_PAGES):
                chronicle = await self.chronicle(sealed.claim, first)
                rounds = [each for each in chronicle.rounds if each.round >= first and chronicle.run == sealed.seal.run]
                told = Told(told.rounds + rounds, self._waiting(chronicle))
                if len(rounds) < Chronicle.MOST_ROUNDS:
                    break
                first = max(each.round for each in rounds) + 1
        return told

    async def receipts(self, sealed: Sealed, number: int) -> list[Receipt]:
        """The sealer's, of one round. Empty if it does not show them."""
        claim = sealed.claim
        try:
            request = Request(receipts=number, wait=10)
            lines = await self.visit.ask(claim.peer, request, len(self.metagraph.neurons) * (Receipt.MAX_BYTES + 1))
        except Missing:
            return []
        except (Setback, BadMessage):  # a release that sends one at a time
            with suppress(Setback):
                return [r for r in await self.visit.receipts(None, number) if r.run == sealed.seal.run]
            return []
        with suppress(BadMessage):
            receipts = [Receipt.decode(line).verified(verify, claim.neuron.hotkey) for line in lines.split(b"\n")]
            return [receipt for receipt in receipts if (receipt.run, receipt.round) == (sealed.seal.run, number)]
        return []
