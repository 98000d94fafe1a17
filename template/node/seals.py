"""Getting a seal that a validator has committed to, and the run that it names."""

import random

from template import consensus
from template.chain.keys import verify
from template.consensus import Claim
from template.errors import BadMessage
from template.node.charter import checked_charter
from template.node.node import Node
from template.node.run import FETCH_BLOCKS, Run, validator_peers
from template.protocol import Charter, Peer, Seal
from template.storage.blobs import PUBLIC

SEAL_BLOCKS = 2  # for fetching one


def holders(node: Node, claim: Claim, seal: Seal | None = None) -> list[Peer]:
    """Who may have a seal or its state, the likeliest first. When its validator is gone, any miner may."""
    known = [claim.peer, *validator_peers(node), *(reducer.peer for reducer in (seal.reducers if seal else ()))]
    others = [peer for peer in node.swarm.peers.listed.values() if peer.address]
    by_uid: dict[int, Peer] = {}
    for peer in [*known, *([] if seal and seal.reducers else random.sample(others, len(others)))]:
        by_uid.setdefault(peer.uid, peer)
    return list(by_uid.values())


async def fetch_seal(node: Node, claim: Claim) -> Seal:
    digest = claim.commitment.digest
    seconds = SEAL_BLOCKS * node.chain.block_time
    await node.swarm.fetch(digest, Seal.MAX_BYTES, holders(node, claim), seconds, PUBLIC)
    seal = Seal.decode(node.blobs.get(digest)).verified(verify, claim.neuron.hotkey)
    if seal.round != claim.commitment.round:
        raise BadMessage(f"{claim.peer} committed to round {claim.commitment.round} a seal of round {seal.round}")
    return seal


async def fetch_charter(node: Node, claim: Claim, seal: Seal) -> Charter:
    """The one that the seal names. Raises Setback, BadMessage or TooOld."""
    seconds = FETCH_BLOCKS * node.chain.block_time
    await node.swarm.fetch(seal.charter, Charter.MAX_BYTES, holders(node, claim), seconds, PUBLIC)
    charter = checked_charter(node.blobs.get(seal.charter), node.metagraph.owner, node.chain.netuid)
    if (charter.run, charter.digest) != (seal.run, seal.charter):
        raise BadMessage(f"{claim.peer} sealed one run under the charter of another")
    if claim not in consensus.claims(node.metagraph, charter.spec.scoring.min_stake_share):
        raise BadMessage(f"{claim.peer} has too little stake to seal")
    return charter


async def open_run(node: Node, claim: Claim, seal: Seal) -> Run:
    return await Run.open(node, await fetch_charter(node, claim, seal))
