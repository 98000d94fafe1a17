"""A neuron's start-up and shutdown: its wallet, folder, chain and place in the swarm."""

import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from template.chain.client import Chain
from template.chain.keys import Wallet, open_wallet
from template.data.dataset import SHARD_FOLDER, Dataset
from template.errors import BadMessage, Setback, WaggleError
from template.files import sole_holder, sole_use
from template.metagraph import Metagraph, Neuron
from template.process import refusals, run_until_stopped, share_one_heap, staying_down_under_pm2
from template.report.logs import describe_machine, start_logging
from template.report.phases import Phases
from template.report.telemetry import Telemetry
from template.settings import Settings, export_tokens
from template.storage.blobs import PUBLIC, Blobs
from template.storage.bucket import Bucket
from template.storage.mirror import Mirror
from template.storage.web import Web
from template.swarm.client import Swarm
from template.swarm.daemon import join_address, parse_peers
from template.swarm.identity import Identity
from template.swarm.link import Link
from template.swarm.peers import PeerMap
from template.swarm.server import Server
from template.training.devices import device_name, pick_device
from template.training.leader import leading
from template.training.ownership import LearnerOwner

log = logging.getLogger(__name__)


@contextmanager
def surviving(what: str) -> Iterator[None]:
    """Log a failure of the chain or of a peer, and go on."""
    try:
        yield
    except (Setback, BadMessage) as error:
        log.warning("Could not %s: %s", what, error)


@dataclass
class Node:
    """All that a running neuron has, whatever its role and whichever run is in force."""

    settings: Settings
    folder: Path
    wallet: Wallet
    identity: Identity
    chain: Chain
    swarm: Swarm
    server: Server
    metagraph: Metagraph  # the last one looked at
    telemetry: Telemetry
    mirror: Mirror | None = None
    phases: Phases = field(default_factory=Phases)
    stopping: threading.Event = field(default_factory=threading.Event)

    @cached_property
    def learners(self) -> LearnerOwner:
        return LearnerOwner(self.settings, self.stopping)

    @property
    def blobs(self) -> Blobs:
        return self.swarm.blobs

    @property
    def me(self) -> Neuron:
        """Raises Setback once the hotkey has lost its UID."""
        if (neuron := self.metagraph.find(self.wallet.hotkey)) is None:
            raise Setback(f"the hotkey is no longer registered on subnet {self.chain.netuid}; register it again")
        return neuron

    def publish(self, digests: Iterable[str]) -> None:
        """Copy blobs that this node serves to its bucket, if it has one."""
        if self.mirror is not None:
            self.mirror.publish(digests)

    async def look(self, block: int | None = None) -> Metagraph:
        """Wait for `block`, and read the metagraph as it stood then. With no block, as it stands now."""
        if block is not None:
            await self.chain.wait_for(block)
        self.metagraph = await self.chain.metagraph(block)
        self.swarm.peers.update(self.metagraph)
        return self.metagraph

    async def publish_address(self) -> bool:
        """Put this node's address on the metagraph. False if it has none that others can call."""
        ip = self.settings.external_ip or await self.swarm.link.public_ip()
        if ip is None:
            return False
        port = self.settings.external_port or self.settings.port
        with surviving("publish this node's address"):
            if self.me.address != join_address(ip, port):
                await self.chain.publish_address(self.wallet, str(ip), port)
        return True


def _open_blobs(folder: Path, settings: Settings) -> Blobs:
    blobs = Blobs(folder / "blobs", cache_bytes=settings.cache_mb << 20)
    if (data := settings.data) is not None:
        blobs.put(Dataset.open(data).index.encode(), PUBLIC)
        blobs.include(data / SHARD_FOLDER)
    return blobs


@asynccontextmanager
async def start_node(settings: Settings) -> AsyncIterator[Node]:
    """Settings are checked before anything is logged, so that a refusal stands alone. Raises WaggleError."""
    endpoint = settings.endpoint
    wallet = open_wallet(settings)
    device = pick_device(settings.device)
    overrides = parse_peers(settings.initial_peers) if settings.initial_peers else {}
    folder = settings.folder(wallet.hotkey)
    async with AsyncExitStack() as stack:
        stack.enter_context(sole_holder(f"waggle/{settings.netuid}/{wallet.hotkey}", f"the hotkey {wallet.hotkey}"))
        stack.enter_context(sole_use(folder))
        start_logging(folder, debug=settings.debug, trace=settings.trace)
        identity = Identity(folder / "peer.key")
        blobs = _open_blobs(folder, settings)
        chain = await stack.enter_async_context(Chain.connect(endpoint, settings.netuid, wallet.hotkey))
        if (me := (metagraph := await chain.metagraph()).find(wallet.hotkey)) is None:
            raise WaggleError(f"The hotkey {wallet.hotkey} has no UID. Run `waggle register` with the same wallet.")
        log.info("%s", describe_machine())
        log.info("Settings: %s", settings.shown())
        telemetry = stack.enter_context(Telemetry.running(folder, settings))
        mirror = None
        if settings.bucket_name is not None:
            bucket = await stack.enter_async_context(Bucket.open(settings, f"waggle/{settings.netuid}/{wallet.hotkey}"))
            mirror = await stack.enter_async_context(Mirror.running(bucket, blobs))
        web = await stack.enter_async_context(Web.open(settings.private_buckets))
        is_private = chain.is_local or (settings.external_ip is not None and not settings.external_ip.is_global)
        link = await stack.enter_async_context(
            Link.listen(identity, settings.ip, settings.port, overrides=overrides, private_network=is_private)
        )
        binding = identity.bind(wallet, settings.netuid, mirror.url if mirror else None)
        peers = PeerMap(settings.netuid, metagraph)
        server = Server(binding, peers, blobs)
        swarm = Swarm(link, binding, peers, blobs, web)
        await link.serve(server.answer, server.gate)
        log.info("UID %d, peer %s, on %s, in %s", me.uid, swarm.peer_id, device_name(device), folder)
        node = Node(settings, folder, wallet, identity, chain, swarm, server, metagraph, telemetry, mirror)
        try:
            yield node
        finally:
            node.stopping.set()
            log.info("Stopping")


def launch(role: str, life: Callable[[Node], Awaitable[None]], argv: Sequence[str]) -> None:
    """Run a neuron as this process, until it ends or is told to stop."""

    async def live(settings: Settings) -> None:
        async with start_node(settings) as node:
            await life(node)

    with staying_down_under_pm2(), refusals():
        settings = Settings.parse(argv, role)
        export_tokens()
        share_one_heap()
        with leading(settings):
            run_until_stopped(live(settings))
