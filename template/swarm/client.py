"""The one way to move bytes: fetch a blob by its digest from a list of sources."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from template.errors import BadMessage, Setback
from template.protocol import Binding, Peer, Receipt, Request, Status, digest_of
from template.storage.blobs import Blobs
from template.swarm.link import Link, Unreachable
from template.swarm.peers import PeerMap

STREAMS = 4  # at once, to each peer
PAUSE = 0.25  # seconds before asking again
log = logging.getLogger(__name__)
T = TypeVar("T")


class Unavailable(Setback):
    """No source gave what was asked for."""


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Swarm:
    def __init__(self, link: Link, binding: Binding, peers: PeerMap, blobs: Blobs) -> None:
        self.link, self.peers, self.blobs = link, peers, blobs
        self.peer_id = binding.peer_id
        self._binding = binding
        self._streams: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(STREAMS))

    async def greet(self, peer: Peer, seconds: float = 10) -> bool:
        """Swap bindings. It also opens the connection over which a node behind NAT is called back."""
        try:
            async with asyncio.timeout(seconds):
                status, body = await self.link.ask(peer, Request(hello=self._binding), Binding.MAX_BYTES)
            if status is not Status.OK:
                raise BadMessage(f"it answered {status.name}: {body!r}")
            self.peers.admit(Binding.decode(body), peer.peer_id)
        except (Unreachable, BadMessage, TimeoutError) as error:
            log.debug("Could not greet %s: %s", peer, error)
            return False
        return True

    async def fetch(self, digest: str, size: int, sources: Sequence[Peer], seconds: float, shelf: str) -> Peer | None:
        """Put the blob on `shelf`, and return the source that gave it, or None if it was already here.

        `size` is the most bytes that it may have. Each source in turn gets `seconds`, which includes waiting for a
        blob that it does not have yet. Raises Unavailable, or BadMessage if the blob is known to be larger.
        """
        if (held := self.blobs.size(digest)) is not None:
            if held > size:  # a peer can name any blob that it knows this node to have
                raise BadMessage(f"blob {digest[:12]} has {held} bytes, where at most {size} belong")
            if await asyncio.to_thread(self.blobs.shelve, digest, shelf):
                return None
        failures = []
        for peer in (source for source in sources if source.peer_id != self.peer_id):
            try:
                data = await self._request(peer, Request(blob=digest), size, seconds)
                if digest_of(data) != digest:
                    raise BadMessage("it sent the wrong bytes")
            except (Setback, BadMessage) as error:
                failures.append(f"{peer}: {error}")
                continue
            if failures:
                log.warning("Fetched %s from %s instead of %s", digest[:12], peer, "; ".join(failures))
            await asyncio.to_thread(self.blobs.put, data, shelf)
            return peer
        raise Unavailable(f"blob {digest[:12]} could not be fetched ({'; '.join(failures[:3]) or 'no source'})")

    async def receipt(self, validator: Peer, round_number: int, uid: int, seconds: float) -> Receipt:
        """Not yet verified. Raises Setback or BadMessage."""
        request = Request(receipt=(round_number, uid))
        return Receipt.decode(await self._request(validator, request, Receipt.MAX_BYTES, seconds))

    async def _request(self, peer: Peer, request: Request, size: int, seconds: float) -> bytes:
        patient, last = request.model_copy(update={"wait": min(10, seconds)}), "no answer"
        try:
            async with asyncio.timeout(seconds), self._streams[peer.uid]:
                while True:
                    try:
                        status, body = await self.link.ask(peer, patient, size)
                    except Unreachable:
                        if peer.address is not None:
                            raise
                        last = "it has no address and has not called"
                    else:
                        if status is Status.OK:
                            return body
                        last = f"it answered {status.name}"
                        if status is Status.STRANGER and await self.greet(peer):
                            continue
                    await asyncio.sleep(PAUSE)
        except TimeoutError as error:
            raise Unavailable(f"nothing came in {seconds:.0f} s ({last})") from error
