"""The owner's latest charter, as a validator takes it, keeps it, and passes it on."""

import asyncio
import logging
from contextlib import suppress

from template import consensus
from template.errors import BadMessage, Setback, WaggleError
from template.files import write_atomically
from template.metagraph import Metagraph
from template.node.charter import TooOld, checked_charter, signer_of
from template.node.node import Node, surviving
from template.node.obstacles import Cause
from template.node.run import validator_peers
from template.protocol import Charter, Peer, Request
from template.storage.blobs import PUBLIC
from template.tasks import together

OFFER_FILE = "offered-charter.json"
LOOK_BLOCKS = 5  # between two looks at who owns the subnet, which any stranger can ask for
log = logging.getLogger(__name__)


class Offers:
    """Holds the latest charter that the subnet's owner has signed. Raises WaggleError for a bad --neuron.charter."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._path = node.folder / OFFER_FILE
        self._charter: Charter | None = None
        self._looked = node.metagraph
        self._may_look_at = 0.0  # by the event loop's clock
        self._passing_on: asyncio.Task[None] | None = None
        self._too_old: set[str] = set()  # the peer IDs that cannot read it
        self.since = node.metagraph.block  # when the charter came
        if self._path.exists():
            with surviving(f"take up {self._path}"):
                self._take(self._path.read_bytes())
        self._take_from_the_operator()
        node.server.accept_charters(self._take_from_a_peer)

    @property
    def _metagraph(self) -> Metagraph:
        return max(self._node.metagraph, self._looked, key=lambda metagraph: metagraph.block)

    @property
    def latest(self) -> Charter | None:
        """One that has yet to come into force lapses when the subnet changes hands."""
        return self._charter if self._charter and self._charter.signer == self._metagraph.owner else None

    def _take_from_the_operator(self) -> None:
        if (path := self._node.settings.charter) is None:
            return
        try:
            data = path.read_bytes()
            if signer_of(data) != self._metagraph.owner and consensus.has_had_a_run(self._metagraph):
                log.warning("%s is passed over, as its signer does not own the subnet now", path)
            else:
                self._take(data)
        except (BadMessage, OSError) as error:
            raise WaggleError(f"{path}: {error}. The subnet's owner makes one with: waggle run start") from error

    def _take(self, data: bytes) -> bool:
        charter = checked_charter(data, self._metagraph.owner, self._node.chain.netuid)
        self.note(charter)
        return charter == self._charter

    def note(self, charter: Charter) -> None:
        """Keep it, if it is the latest. One that is in force is kept too, in case its seal is rolled back."""
        node = self._node
        if self._charter is None or charter.supersedes(self._charter, self._metagraph.owner):
            self._charter = charter
            self.since = self._metagraph.block
            self._too_old.clear()
            node.obstacles.clear(Cause.RELEASE)
            log.info("The owner's latest charter is %s, from round %d", charter.digest[:12], charter.from_round)
            with surviving("store that charter"):
                write_atomically(self._path, charter.encode())
                node.blobs.put(charter.encode(), PUBLIC)

    async def _take_from_a_peer(self, data: bytes) -> None:
        node = self._node
        now = asyncio.get_running_loop().time()
        if signer_of(data) != self._metagraph.owner and now >= self._may_look_at:
            self._may_look_at = now + LOOK_BLOCKS * node.chain.block_time
            with suppress(Setback):
                self._looked = await node.chain.metagraph()
        try:
            if not self._take(data):
                raise BadMessage("it holds a charter that was signed later")
        except TooOld as error:
            node.obstacles.note(Cause.RELEASE, str(error))
            raise BadMessage(str(error)) from error

    def pass_on(self) -> None:
        """Offer it to every other validator, in the background. The leader may have been down when the owner called."""
        if (charter := self.latest) and (self._passing_on is None or self._passing_on.done()):
            self._passing_on = self._node.in_background(self._offer_to_all(charter))

    async def _offer_to_all(self, charter: Charter) -> None:
        node = self._node
        request = Request(charter=charter.encode().decode())

        async def offer(peer: Peer) -> None:
            with suppress(Setback, BadMessage, TimeoutError):
                async with asyncio.timeout(2 * node.chain.block_time):
                    _, refusal = await node.swarm.link.ask(peer, request, 0)
                if b"too old" in refusal:  # it would log that again at every offer
                    self._too_old.add(peer.peer_id)

        await together(
            offer(peer) for peer in validator_peers(node) if peer.peer_id not in {node.swarm.peer_id, *self._too_old}
        )
