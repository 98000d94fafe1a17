"""The validators' claims that do not count by a node's own calendar and charter, and why none may count."""

import logging
from dataclasses import dataclass
from typing import Self

from template import consensus
from template.consensus import Claim, Round
from template.errors import BadMessage, Setback
from template.metagraph import Metagraph
from template.node.choice import Rival, is_of, rival_claims
from template.node.head import Head
from template.node.node import Node
from template.node.seals import Lead, fetch_lead
from template.spec import Spec
from template.tasks import together

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rivals:
    """Those of one round. `unread` is one that this node may be far behind, if it could not be read."""

    found: list[Rival]
    unread: Claim | None

    @classmethod
    async def read(cls, node: Node, head: Head, share: float, round_: Round) -> Self:
        metagraph = node.metagraph
        claims = [claim for claim in rival_claims(metagraph, head.calendar, share, round_) if _is_news(claim, head)]
        leads = await together(_lead(node, claim) for claim in claims)
        sealed = is_of(consensus.winner(metagraph, head.calendar, share), round_)
        with_stake = consensus.claims(metagraph, share)
        found = []
        unread = []
        for claim, lead in zip(claims, leads, strict=True):
            if lead is None:
                unread += [claim] if claim in with_stake and _may_be_far_ahead(claim, head) else []
            elif claim.neuron.committed_at <= lead.ends_at:  # and not an old seal, repeated with a new peer ID
                owners = lead.charter.signer == metagraph.owner
                later = not sealed and owners and lead.charter.supersedes(head.run.charter, metagraph.owner)
                found.append(Rival(claim, lead.seal, claim in with_stake, later))
        return cls(found, None if sealed else next(iter(unread), None))


def _is_news(claim: Claim, head: Head) -> bool:
    """A validator that was left behind in an earlier round leads nowhere."""
    since = head.calendar.round(head.seal.round).start if head.seal.parent else 0
    return claim.commitment.digest != head.seal.digest and claim.neuron.committed_at >= since


def _may_be_far_ahead(claim: Claim, head: Head) -> bool:
    """Unless it is the next round's, and came in that round."""
    round_ = head.calendar.round(claim.commitment.round)
    is_next = round_.number == head.seal.round + 1 and round_.start <= claim.neuron.committed_at <= round_.end
    return round_.number > head.seal.round and not is_next


async def _lead(node: Node, claim: Claim) -> Lead | None:
    try:
        return await fetch_lead(node, claim)
    except (Setback, BadMessage) as error:
        log.debug("Could not read the seal of %s: %s", claim.peer, error)
        return None


def why_no_seal(metagraph: Metagraph, spec: Spec) -> str:
    """What the chain shows of it, with the cure."""
    share = consensus.least_share(metagraph, spec)
    active = consensus.active(metagraph, spec.timing)
    able = consensus.claims(metagraph, share)
    small = [claim for claim in consensus.claims(metagraph) if claim not in able]
    if not able and not small:
        return "No validator that runs Waggle has a permit. One needs more stake"
    if active and small:
        until = active[0].neuron.committed_at + consensus.IDLE_ROUNDS * spec.timing.blocks
        return (
            f"{small[0].peer} has under {spec.scoring.min_stake_share:.0%} of the active stake, so it cannot stand in "
            f"for {active[0].peer} before block {until}. The owner can amend scoring.min_stake_share"
        )
    return f"The log of {(able or small)[0].peer}, the validator with the most stake, says why. It may be down"
