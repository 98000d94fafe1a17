"""Building a seal and committing to it: the genesis seal, and each round's."""

import asyncio
import logging
from collections.abc import Mapping

from template import consensus
from template.averaging.state import State
from template.consensus import Round
from template.errors import BadMessage, Setback, WaggleError
from template.incentive.judge import Judgement
from template.node.follower import Follower
from template.node.node import Node
from template.node.reveal import Entry
from template.node.run import Run, checked_charter, validator_peers
from template.node.states import store_state
from template.protocol import NO_DIGEST, Commitment, Kind, Member, Seal
from template.storage.blobs import PUBLIC, round_shelf
from template.swarm.allreduce import share_parts
from template.swarm.client import together

log = logging.getLogger(__name__)


async def _commit(node: Node, round_number: int, digest: str) -> None:
    await node.chain.commit(node.wallet, Commitment(Kind.SEAL, round_number, node.swarm.peer_id, digest).encode())


async def _publish(node: Node, seal: Seal) -> None:
    """Serve the seal, and only then commit to it."""
    await _commit(node, seal.round, node.blobs.put(seal.signed(node.wallet.sign).encode(), PUBLIC))


async def announce(node: Node) -> None:
    """Put this validator's peer ID on chain, so that miners can call it."""
    mine = [claim.commitment for claim in consensus.claims(node.metagraph) if claim.neuron == node.me]
    if not mine or mine[0].peer_id != node.swarm.peer_id:
        await _commit(node, *((mine[0].round, mine[0].digest) if mine else (0, NO_DIGEST)))


class Founder:
    """Starts the run in a validator's `--neuron.charter`, unless another validator has."""

    def __init__(self, node: Node) -> None:
        self._node, self._since, self._charter = node, node.metagraph.block, None
        if (path := node.settings.charter) is None:
            return
        try:
            self._charter = checked_charter(node, path.read_bytes())
        except (BadMessage, OSError) as error:
            raise WaggleError(f"{path}: {error}. The subnet's owner makes one with: waggle run start") from error
        if node.settings.data is not None and self._charter.data not in node.blobs:
            raise WaggleError(f"{node.settings.data} is not the data that {path} names. Correct --neuron.data.")

    async def found(self) -> None:
        node, charter = self._node, self._charter
        if charter is None:
            return
        share = charter.spec.scoring.min_stake_share
        ranked = consensus.validators(node.metagraph, share)
        if node.me not in ranked or any(claim.has_seal for claim in consensus.claims(node.metagraph, share)):
            return
        if node.metagraph.block < self._since + ranked.index(node.me) * charter.spec.timing.blocks:
            return  # each better-ranked validator gets a round's time to go first
        if charter.data not in node.blobs:
            raise WaggleError("The validator that starts a run must have its data. Pass --neuron.data.")
        run = await Run.open(node, charter, validator_peers(node))
        state = State.at_rest(run.layout, run.learner.weights())
        await asyncio.to_thread(store_state, node.blobs, state, 0)
        seal = Seal(
            signer=node.wallet.hotkey,
            run=node.blobs.put(charter.encode(), PUBLIC),
            start_block=await node.chain.block(),
            round=0,
            steps=0,
            parent=None,
            state_before=state.hash,
            state_after=state.hash,
        )
        await _publish(node, seal)
        log.info("Started run %s: %d weights, from block %d", run.spec.name, run.layout.size, seal.start_block)
        await node.chain.wait_for(await node.chain.block() + consensus.COMMIT_MARGIN)


async def seal_round(
    follower: Follower, round_: Round, entries: Mapping[int, Entry], judgement: Judgement, tally: str | None
) -> None:
    """Raises Setback if the deadline has passed or the chain refuses."""
    node, parent = follower.node, follower.seal
    roster = tuple(
        Member.model_validate({"peer": entries[uid].peer, "manifest": entries[uid].digest, "scale": scale})
        for uid, scale in judgement.roster.items()
    )
    open_ports = await together(node.swarm.link.accepts_calls(member.peer) for member in roster)
    reducers = [member.peer for member, is_open in zip(roster, open_ports, strict=True) if is_open]

    def store() -> tuple[str, ...]:
        store_state(node.blobs, judgement.state, round_.number)
        return tuple(node.blobs.put(part, round_shelf(round_.number)) for part in judgement.averaged)

    parts = await asyncio.to_thread(store)
    seal = Seal(
        signer=node.wallet.hotkey,
        run=parent.run,
        start_block=parent.start_block,
        round=round_.number,
        steps=parent.steps + bool(roster),
        parent=parent.digest,
        state_before=follower.state.hash,
        state_after=judgement.state.hash,
        roster=roster,
        parts=parts,
        reducers=share_parts(reducers, len(parts)),
        tally=tally,
    )
    if await node.chain.block() >= round_.seal:
        raise Setback(f"screening ran past block {round_.seal}; this validator needs a faster device")
    await _publish(node, seal)
