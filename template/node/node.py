"""A neuron's start-up and shutdown: its wallet, folder, chain and place in the swarm."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from template.chain.client import Chain
from template.chain.keys import Wallet, open_wallet
from template.data.dataset import SHARD_FOLDER, Dataset
from template.errors import WaggleError
from template.files import remove_leftovers, sole_holder, sole_use
from template.node.address import Address
from template.node.health import Health
from template.node.loader import RunLoader
from template.node.progress import Saving
from template.node.recovery import Holdings, Recovery
from template.node.retention import Bookmark
from template.node.seals import SealReader
from template.node.upgrade import AutoUpdater, Checkout
from template.node.view import ChainView
from template.process import refusals, run_until_stopped, share_one_heap, staying_down_under_pm2
from template.report.logs import describe_machine, start_logging
from template.report.telemetry import Phases, Telemetry
from template.settings import Settings, take_up_secrets
from template.storage.blobs import PUBLIC, Blobs
from template.storage.bucket import Bucket
from template.storage.checkpoints import Checkpoints
from template.storage.mirror import Mirror
from template.storage.web import Web
from template.swarm.client import Swarm
from template.swarm.daemon import parse_peers
from template.swarm.identity import Identity
from template.swarm.link import Link
from template.swarm.peers import PeerMap
from template.swarm.server import Server
from template.training.devices import device_name, pick_device
from template.training.parallel.leader import LearnerOwner, leading

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Node:
    """All that a running neuron has, whatever its role and whichever run is in force.

    Only the neurons and their coordinators hold it. They hand each part what that needs.
    """

    settings: Settings
    folder: Path
    wallet: Wallet
    identity: Identity
    view: ChainView
    swarm: Swarm
    server: Server
    health: Health
    telemetry: Telemetry
    mirror: Mirror | None = None
    phases: Phases = field(default_factory=Phases)
    stopping: threading.Event = field(default_factory=threading.Event)
    round_ended: asyncio.Event = field(default_factory=asyncio.Event)  # set after each, for whoever clears it
    _background: set[asyncio.Task[Any]] = field(default_factory=set, init=False)

    @property
    def chain(self) -> Chain:
        return self.view.chain

    @cached_property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.folder)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, self.settings.checkpoints)

    @cached_property
    def learners(self) -> LearnerOwner:
        return LearnerOwner(self.settings, self.stopping)

    @cached_property
    def runs(self) -> RunLoader:
        return RunLoader(self.view, self.swarm, self.learners, self.settings, self.stopping)

    @cached_property
    def seals(self) -> SealReader:
        return SealReader(self.view, self.swarm, self.bookmark)

    @cached_property
    def recovery(self) -> Recovery:
        return Recovery(self.view, self.swarm, self.seals, self.bookmark, self.checkpoints)

    @property
    def saving(self) -> Saving:
        return Saving(self.folder, self.settings.progress_seconds)

    @property
    def blobs(self) -> Blobs:
        return self.swarm.blobs

    def publish(self, digests: Iterable[str]) -> None:
        """Copy blobs that this node serves to its bucket, if it has one."""
        if self.mirror is not None:
            self.mirror.publish(digests)

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that is cancelled when the node stops."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def stop(self) -> None:
        self.stopping.set()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    @cached_property
    def _address(self) -> Address:
        return Address(self.wallet, self.chain, self.health, self.in_background)

    async def publish_address(self) -> bool:
        """Put this node's address on the metagraph, if that lacks it. False if it has none that others can call."""
        settings = self.settings
        if (ip := settings.external_ip or await self.swarm.link.public_ip()) is not None:
            await self._address.publish(self.view.metagraph, ip, settings.external_port or settings.port)
        return ip is not None


def _open_blobs(folder: Path, settings: Settings) -> tuple[Blobs, str | None]:
    """Open the node's blobs. The second result is the digest of the data that the operator has given."""
    remove_leftovers(folder)
    blobs = Blobs(folder / "blobs", cache_bytes=settings.cache_mb << 20)
    if (data := settings.data) is None:
        return blobs, None
    index = Dataset.open(data).index
    blobs.include(data / SHARD_FOLDER)
    blobs.hold_out(shard.digest for shard in index.held_out)
    return blobs, blobs.put(index.encode(), PUBLIC)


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
        blobs, data = _open_blobs(folder, settings)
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
        is_private = await chain.is_private() or (
            settings.external_ip is not None and not settings.external_ip.is_global
        )
        link = await stack.enter_async_context(
            Link.listen(identity, settings.ip, settings.port, overrides=overrides, private_network=is_private)
        )
        binding = identity.bind(wallet, settings.netuid, mirror.url if mirror else None)
        peers = PeerMap(settings.netuid, metagraph)
        server = Server(binding, peers, blobs)
        swarm = Swarm(link, binding, peers, blobs, web)
        await link.serve(server.answer, server.gate)
        log.info("UID %d, peer %s, on %s, in %s", me.uid, swarm.peer_id, device_name(device), folder)
        health = Health(telemetry.report_stuck)
        view = ChainView(chain, wallet, metagraph, peers, health)
        node = Node(settings, folder, wallet, identity, view, swarm, server, health, telemetry, mirror)
        server.answer_surveys(Holdings(node.bookmark, blobs, node.checkpoints, data, bool(settings.model)).report)
        try:
            yield node
        finally:
            await node.stop()
            log.info("Stopping")


def launch(role: str, life: Callable[[Node], Awaitable[None]], argv: Sequence[str]) -> None:
    """Run a neuron as this process, until it ends or is told to stop."""

    async def live(settings: Settings, updater: AutoUpdater | None) -> bool:
        """Returns whether it was stopped for a new release."""
        async with start_node(settings) as node:
            if updater is not None:
                return await updater.run_until_updated(life(node), node.health, node.round_ended)
            await life(node)
            return False

    with staying_down_under_pm2(), refusals():
        settings = Settings.parse(argv, role)
        take_up_secrets()
        share_one_heap()
        with leading(settings):
            updater = (
                AutoUpdater(Checkout.of_this_program(), 60 * settings.update_minutes) if settings.auto_update else None
            )
            is_updated = run_until_stopped(live(settings, updater))
        if updater is not None and is_updated:
            updater.start_again()
