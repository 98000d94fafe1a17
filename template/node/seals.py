"""Getting a seal that a validator has committed to, and the run that it names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from template import consensus
from template.chain.keys import verify
from template.consensus import SHORT_ROUND, Calendar, Claim
from template.errors import BadMessage
from template.node.charter import checked_charter, signer_of
from template.node.node import Node
from template.node.run import FETCH_BLOCKS, Run, callable_peers, validator_peers
from template.protocol import Charter, Peer, Seal
from template.spec import LONGEST_ROUND, Scoring, Timing
from template.storage.blobs import PUBLIC

SEAL_BLOCKS = 2  # for fetching one


@dataclass(frozen=True)
class Lead:
    """A seal with the charter that it names: all of a head but its state."""

    seal: Seal
    charter: Charter
    sealer: Peer

    @property
    def ends_at(self) -> int:
        """The block at which its round ends. It orders seals even across calendars."""
        return Calendar(self.charter.spec.timing, self.seal.start_block).round(self.seal.round).end


def _longest_timing(node: Node, charter: Charter) -> Timing:
    """The default, unless that charter or the one that this node last followed has long rounds."""
    timings = [charter.spec.timing]
    if (mark := node.bookmark.mark) is not None and (held := node.blobs.find(mark.charter)) is not None:
        with suppress(BadMessage):
            timings.append(Charter.decode(held).spec.timing)
    return max(filter(consensus.is_long, timings), key=lambda timing: timing.blocks, default=Timing())


def check_calendar(node: Node, lead: Lead) -> Lead:
    """Raises BadMessage if a node that followed it would wait for a round that is far off, or run out of numbers.

    A seal that brings in shorter rounds is itself of a round under the old timing.
    """
    block = node.metagraph.block
    ahead = max(SHORT_ROUND, _longest_timing(node, lead.charter).blocks)
    if (mark := node.bookmark.mark) is not None and mark.seal == lead.seal.digest:
        ahead = LONGEST_ROUND  # it passed before, under a timing that this node may have let go since
    if not 0 <= lead.ends_at <= block + ahead or lead.seal.round > block + 1:
        raise BadMessage(f"its seal puts the end of round {lead.seal.round} at block {lead.ends_at}")
    return lead


@contextmanager
def on_trial(node: Node, digest: str) -> Iterator[None]:
    """A blob that the block fetches as public, and then finds to be bad, is not kept."""
    was_public = node.blobs.is_public(digest)
    try:
        yield
    except BadMessage:
        if not was_public:
            node.blobs.remove(node.blobs.folder / PUBLIC / digest)
        raise


def holders(node: Node, claim: Claim, seal: Seal | None = None) -> list[Peer]:
    """Who may have a seal or its state, the likeliest first. When its validator is gone, any miner may."""
    validators = validator_peers(node)
    sealer = next((peer for peer in validators if peer.uid == claim.peer.uid), claim.peer)  # as it is called now
    reducers = [reducer.peer for reducer in seal.reducers] if seal else []
    by_uid: dict[int, Peer] = {}
    for peer in [sealer, *validators, *(reducers or callable_peers(node))]:
        by_uid.setdefault(peer.uid, peer)
    return list(by_uid.values())


async def read_seal(node: Node, digest: str, sources: Sequence[Peer]) -> Seal:
    """With a sound signature, by whoever it names. Raises Setback or BadMessage."""
    with on_trial(node, digest):
        await node.swarm.fetch(digest, Seal.MAX_BYTES, sources, SEAL_BLOCKS * node.chain.block_time, PUBLIC)
        seal = Seal.decode(node.blobs.get(digest))
        return seal.verified(verify, seal.signer)


async def fetch_seal(node: Node, claim: Claim) -> Seal:
    seal = await read_seal(node, claim.commitment.digest, holders(node, claim))
    if seal.signer != claim.neuron.hotkey:
        raise BadMessage(f"the seal is not signed by hotkey {claim.neuron.hotkey}")
    if seal.round != claim.commitment.round:
        raise BadMessage(f"{claim.peer} committed to round {claim.commitment.round} a seal of round {seal.round}")
    return seal


async def read_charter(node: Node, digest: str, sources: Sequence[Peer]) -> Charter:
    """With a sound signature, by whoever it names. Raises Setback, BadMessage or TooOld."""
    with on_trial(node, digest):
        await node.swarm.fetch(digest, Charter.MAX_BYTES, sources, FETCH_BLOCKS * node.chain.block_time, PUBLIC)
        data = node.blobs.get(digest)
        charter = checked_charter(data, signer_of(data), node.chain.netuid)
    if charter.digest != digest:
        raise BadMessage("the charter is not in its one encoding")
    return charter


async def charter_of(node: Node, seal: Seal, sources: Sequence[Peer]) -> Charter:
    """The one that the seal names, unless this node has reason to doubt that an owner signed it."""
    charter = await read_charter(node, seal.charter, sources)
    if charter.run != seal.run:
        raise BadMessage("it sealed one run under the charter of another")
    if not _may_have_owned_the_subnet(node, charter, seal.signer):
        raise BadMessage(f"the charter is not signed by hotkey {node.metagraph.owner}")
    return charter


def _may_have_owned_the_subnet(node: Node, charter: Charter, sealer: str) -> bool:
    """The chain does not say who owned it before.

    A node that holds a charter of today's owner has missed no former one. A node that holds an older charter takes the
    word of the validator with the most stake. A newcomer can only go by the stake of whoever sealed.
    """
    owner = node.metagraph.owner
    mark = node.bookmark.mark
    if mark is None or charter.signer in (owner, mark.owner):
        return True
    active = [claim.neuron.hotkey for claim in consensus.active(node.metagraph, _longest_timing(node, charter))]
    return mark.owner != owner and sealer in active[:1]


def has_the_stake(node: Node, hotkey: str, charter: Charter, newcomer: str | None = None) -> bool:
    """Whether `hotkey` may seal under the charter. One by an unknown signer cannot lower the usual bar."""
    metagraph = node.metagraph
    mark = node.bookmark.mark
    specs = [charter.spec]
    if charter.signer not in (metagraph.owner, mark and mark.owner):
        specs.append(charter.spec.changed(scoring=Scoring(), timing=_longest_timing(node, charter)))
    return all(consensus.may_seal(metagraph, spec, hotkey, newcomer) for spec in specs)


async def fetch_charter(node: Node, claim: Claim, seal: Seal) -> Charter:
    """The one that the seal names. Raises Setback, BadMessage or TooOld."""
    charter = await charter_of(node, seal, holders(node, claim))
    if not has_the_stake(node, claim.neuron.hotkey, charter):
        raise BadMessage(f"{claim.peer} has too little stake to seal")
    return charter


async def fetch_lead(node: Node, claim: Claim) -> Lead:
    with on_trial(node, claim.commitment.digest):
        seal = await fetch_seal(node, claim)
        return check_calendar(node, Lead(seal, await fetch_charter(node, claim, seal), claim.peer))


async def open_run(node: Node, claim: Claim, seal: Seal) -> Run:
    return await Run.open(node, await fetch_charter(node, claim, seal))
