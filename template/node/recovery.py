"""Finding the newest sealed state that anyone can supply, when the seal that counts leads nowhere."""

import logging
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Self

from template import consensus
from template.errors import BadMessage, Setback
from template.node.anchors import step_rounds
from template.node.catching_up import CatchUp
from template.node.choice import Witnesses
from template.node.head import Head
from template.node.node import Node
from template.node.run import Run, validator_peers
from template.node.seals import Lead, charter_of, check_calendar, has_the_stake, on_trial, read_seal
from template.node.survey import reports
from template.protocol import Charter, Peer, Report, Seal, Survey

MOST_ASKED = 48  # peers beside the validators
MOST_HEADS = 8  # that are read, the most widely held first
log = logging.getLogger(__name__)

OpenRun = Callable[[Charter], Awaitable[Run]]


class Search:
    """One look at what the peers that are up have to offer. Only they are asked, so what no one has fails at once."""

    def __init__(self, node: Node, asked: int, answers: dict[Peer, Report | None]) -> None:
        self._node = node
        self._asked = asked
        self._reports = {peer: report for peer, report in answers.items() if report is not None}
        self._holders = Counter(report.seal for report in self._reports.values() if report.seal)
        self.sources = sorted(answers, key=lambda peer: -report.round if (report := answers[peer]) else 0)

    @classmethod
    async def begin(cls, node: Node) -> Self:
        validators = validator_peers(node)
        others = [peer for peer in node.swarm.peers.listed.values() if peer not in validators]
        peers = [*validators, *random.sample(others, min(MOST_ASKED, len(others)))]
        peers = [peer for peer in peers if peer.peer_id != node.swarm.peer_id]
        return cls(node, len(peers), await reports(node.swarm.link, peers, Survey(), node.chain.block_time))

    def witnesses(self, held: Seal) -> Witnesses:
        ahead = sum(report.round > held.round for report in self._reports.values())
        return Witnesses(self._asked, len(self.sources), len(self._reports), ahead)

    async def leads(self, committed: Iterable[str] | None = None, after: int | None = None) -> list[Lead]:
        """The seals that this node can trust, with their forebears, newest first. All end later than block `after`.

        Beside its own head and its peers', it reads the `committed` seals, which by default are all on the chain.
        """
        node = self._node
        own = [node.bookmark.mark.seal] if node.bookmark.mark else []
        if committed is None:
            committed = [claim.commitment.digest for claim in consensus.claims(node.metagraph) if claim.has_seal]
        held = [digest for digest, _ in self._holders.most_common(MOST_HEADS)]
        followed = {node.wallet.hotkey}  # whose seals this node has taken before
        found: dict[str, Lead] = {}
        for digest in dict.fromkeys([*own, *islice(committed, MOST_HEADS), *held]):
            with suppress(Setback, BadMessage), on_trial(node, digest):
                lead = await self._lead(digest)
                if digest in own:
                    followed.add(lead.seal.signer)
                elif not (lead.seal.signer in followed or self._is_vouched_for(lead, last_resort=not (own or found))):
                    raise BadMessage("no one vouches for that seal")
                with suppress(Setback, BadMessage):
                    await self._add_with_forebears(lead, found, after)
        return sorted(found.values(), key=lambda lead: -lead.ends_at)

    async def _lead(self, digest: str) -> Lead:
        node = self._node
        seal = await read_seal(node, digest, self.sources)
        signer = node.metagraph.find(seal.signer) or node.me
        sealer = next((peer for peer in validator_peers(node) if peer.uid == signer.uid), None)
        charter = await charter_of(node, seal, self.sources)
        lead = Lead(seal, charter, sealer or Peer(uid=signer.uid, peer_id=node.swarm.peer_id))
        return check_calendar(node, lead)

    def _is_vouched_for(self, lead: Lead, *, last_resort: bool) -> bool:
        """By its signer's stake. For a node that has nothing else to go on, most of the subnet's miners will do."""
        node = self._node
        if has_the_stake(node, lead.seal.signer, lead.charter, newcomer=node.wallet.hotkey):
            return True
        miners = min(self._asked, len(consensus.miners(node.metagraph)))
        return last_resort and 2 * self._holders[lead.seal.digest] > miners

    async def _add_with_forebears(self, lead: Lead, found: dict[str, Lead], after: int | None) -> None:
        for _ in range(step_rounds(lead.charter.spec)):
            if lead.seal.digest in found or (after is not None and lead.ends_at <= after):
                return
            found[lead.seal.digest] = lead
            if lead.seal.parent is None:
                return
            lead = await self._lead(lead.seal.parent)

    async def newest(self, leads: Iterable[Lead], open_run: OpenRun, held: Head | None = None) -> Head | None:
        """The first of the `leads` whose state can be had. Raises Setback if its run cannot be opened here."""
        node = self._node
        run = None
        for lead in leads:
            if run is None or run.charter != lead.charter:
                run = await open_run(lead.charter)
            own = held.state if held and held.seal.charter == lead.seal.charter else None
            try:
                state = await CatchUp(node, run, self.sources, own, node.checkpoints).to(lead.seal)
            except (Setback, BadMessage) as error:
                log.debug("%s", error)
            else:
                return Head(run, lead.seal, state, lead.sealer)
        return None
