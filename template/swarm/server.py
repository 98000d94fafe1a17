"""What a node answers, and to whom."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from aiolimiter import AsyncLimiter

from template.errors import BadMessage
from template.protocol import Binding, Request, Status
from template.storage.blobs import Blobs
from template.swarm.peers import PeerMap

MAX_STREAMS = 16  # at once, for each peer
STRANGER_RATE = 20  # requests a second, for each peer with no UID
log = logging.getLogger(__name__)


class Server:
    """Public blobs go to anyone. All else goes to peers that have shown a registered hotkey's binding."""

    def __init__(self, binding: Binding, peers: PeerMap, blobs: Blobs) -> None:
        self._binding, self._peers, self._blobs = binding, peers, blobs
        self._streams: Counter[str] = Counter()
        self._limiter = lru_cache(maxsize=1024)(lambda peer_id: AsyncLimiter(STRANGER_RATE, 1))
        self.read: Callable[[str], bytes | None] = blobs.find
        self.receipts: dict[tuple[int, int], bytes] = {}  # by round and UID
        self.served: Counter[str] = Counter()  # how often each blob was sent

    async def answer(self, peer_id: str, request: Request) -> tuple[Status, bytes]:
        if self._streams[peer_id] >= MAX_STREAMS:
            return Status.BUSY, b""
        if self._peers.uid(peer_id) is None:
            if not self._limiter(peer_id).has_capacity():
                return Status.BUSY, b""
            await self._limiter(peer_id).acquire()
        self._streams[peer_id] += 1
        try:
            return await self._answer(peer_id, request)
        except BadMessage as error:
            log.debug("%s sent a bad request: %s", self._peers.name(peer_id), error)
            raise
        finally:
            self._streams -= Counter([peer_id])

    async def _answer(self, peer_id: str, request: Request) -> tuple[Status, bytes]:
        if request.hello is not None:
            self._peers.admit(request.hello, peer_id)
            return Status.OK, self._binding.encode()
        if (key := request.receipt) is not None:
            await _until(lambda: key in self.receipts, request.wait)
            return (Status.OK, self.receipts[key]) if key in self.receipts else (Status.MISSING, b"")
        if (digest := request.blob) is None:
            raise BadMessage("the request asks for nothing")
        if self._peers.uid(peer_id) is None and not self._blobs.is_public(digest):
            return Status.STRANGER, b""
        await _until(lambda: digest in self._blobs, request.wait)
        if (data := await asyncio.to_thread(self.read, digest)) is None:
            return Status.MISSING, b""
        log.debug("Sending %s (%d bytes) to %s", digest[:12], len(data), self._peers.name(peer_id))
        self.served[digest] += 1
        return Status.OK, data


async def _until(ready: Callable[[], bool], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not ready():
                await asyncio.sleep(0.02)
