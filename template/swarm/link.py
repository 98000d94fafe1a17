"""hivemind's libp2p daemon, run inside the neuron's own event loop: one request and one reply to a stream."""

import asyncio
import ipaddress
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Self

from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.utils.multiaddr import Multiaddr

from template.errors import BadMessage, Setback, WaggleError
from template.protocol import VERSION, Peer, Request, Status
from template.swarm.identity import Identity

PROTOCOL = f"/waggle/{VERSION}"
REQUEST_HEADER = struct.Struct(">I")  # length
REPLY_HEADER = struct.Struct(">BI")  # status, length
REQUEST_SECONDS = 10
REPLY_SECONDS = 600
log = logging.getLogger(__name__)

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
Handler = Callable[[str, Request], Awaitable[tuple[Status, bytes]]]
_BROKEN = (P2PDaemonError, OSError, asyncio.IncompleteReadError, RuntimeError)  # uvloop's closed pipe is the last


class Unreachable(Setback):
    pass


def join_address(ip: IPAddress, port: int) -> str:
    return f"[{ip}]:{port}" if ip.version == 6 else f"{ip}:{port}"


def _multiaddr(ip: IPAddress, port: int) -> Multiaddr:
    return Multiaddr(f"/ip{ip.version}/{ip}/tcp/{port}")


def parse_peers(text: str) -> dict[str, Multiaddr]:
    """Peer IDs and their addresses, from multiaddresses separated by commas."""
    try:
        pairs = [entry.strip().split("/p2p/") for entry in text.split(",")]
        return {peer_id: Multiaddr(address) for address, peer_id in pairs}
    except (ValueError, LookupError) as error:
        raise WaggleError("--neuron.initial_peers takes entries like /ip4/203.0.113.7/tcp/8091/p2p/PEER_ID.") from error


def _check_free(ip: IPAddress, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((str(ip), port))
        except OSError as error:
            raise WaggleError(
                f"Cannot listen on {join_address(ip, port)}: {error.strerror}. Change --axon.port or --axon.ip."
            ) from error


class Link:
    def __init__(self, p2p: P2P) -> None:
        self._p2p = p2p
        self.bytes_sent = self.bytes_received = 0
        self.overrides: dict[str, Multiaddr] = {}
        self.private_network = False  # whether published addresses may lead off the public internet

    @classmethod
    @asynccontextmanager
    async def listen(cls, identity: Identity, ip: IPAddress, port: int) -> AsyncIterator[Self]:
        _check_free(ip, port)
        # Two peers that dial each other at once from their listening ports get one TCP connection with two clients,
        # and the handshake fails. Dialling from fresh ports avoids that.
        os.environ["LIBP2P_TCP_REUSEPORT"] = "false"
        try:
            p2p = await P2P.create(
                host_maddrs=[_multiaddr(ip, port)],
                identity_path=str(identity.path),
                check_if_identity_free=False,  # that check starts a second daemon, with port mapping on
                dht_mode="client",
                conn_manager=False,
                auto_nat=False,
                nat_port_map=False,
                use_relay=False,
                startup_timeout=60,
            )
        except P2PDaemonError as error:
            raise WaggleError(f"hivemind's p2p daemon did not start: {error}") from error
        try:
            yield cls(p2p)
        finally:
            await p2p.shutdown()

    async def public_ip(self) -> IPAddress | None:
        """A public address of this machine's own, if it has one."""
        own = (ipaddress.ip_address(str(maddr).split("/")[2]) for maddr in await self._p2p.get_visible_maddrs())
        return next((ip for ip in own if ip.is_global), None)

    def _target(self, peer: Peer) -> tuple[IPAddress, int] | None:
        """Anyone can publish any address, so one inside the operator's own network is not dialled."""
        host, _, port = (peer.address or "").rpartition(":")
        with suppress(ValueError):
            ip = ipaddress.ip_address(host.strip("[]"))
            if (ip.is_global or self.private_network) and 0 < int(port) < 65536:
                return ip, int(port)
        return None

    async def accepts_calls(self, peer: Peer, seconds: float = 5) -> bool:
        """Whether the peer's published port is open. A connection that it made to us proves nothing."""
        if (target := self._target(peer)) is None:
            return False
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(str(target[0]), target[1]), seconds)
        except OSError:
            return False
        writer.close()
        return True

    async def serve(self, handler: Handler) -> None:
        async def on_stream(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(writer), suppress(*_BROKEN):
                try:
                    request = await asyncio.wait_for(self._read_request(reader), REQUEST_SECONDS)
                    status, body = await handler(info.peer_id.to_base58(), request)
                except BadMessage as error:
                    status, body = Status.MALFORMED, str(error).encode()[:200]
                async with asyncio.timeout(REPLY_SECONDS):
                    await self._send(writer, REPLY_HEADER.pack(status, len(body)), body)
                    # The caller closes first. A close from this side resets the stream, which can overtake the reply.
                    await reader.read(1)

        await self._p2p.add_binary_stream_handler(PROTOCOL, on_stream)

    async def ask(self, peer: Peer, request: Request, limit: int) -> tuple[Status, bytes]:
        """Raises Unreachable, or BadMessage for a reply of more than `limit` bytes, before reading it."""
        try:
            peer_id = PeerID.from_base58(peer.peer_id)
            if address := self.overrides.get(peer.peer_id) or ((target := self._target(peer)) and _multiaddr(*target)):
                await self._p2p._client.connect(peer_id, [address])  # returns at once when already connected
            _, reader, writer = await self._p2p.call_binary_stream_handler(peer_id, PROTOCOL)
            with closing(writer):
                await self._send(writer, REQUEST_HEADER.pack(len(body := request.encode())), body)
                status, size = REPLY_HEADER.unpack(await self._read(reader, REPLY_HEADER.size))
                if status not in list(Status) or size > (limit if status == Status.OK else 200):
                    raise BadMessage(f"it offered {size} bytes with status {status}, where at most {limit} belong")
                return Status(status), await self._read(reader, size)
        except _BROKEN as error:
            log.debug("%s: %s", peer, error)
            raise Unreachable("it cannot be reached") from error

    async def _read_request(self, reader: asyncio.StreamReader) -> Request:
        (size,) = REQUEST_HEADER.unpack(await self._read(reader, REQUEST_HEADER.size))
        if size > Request.MAX_BYTES:
            raise BadMessage(f"a request has at most {Request.MAX_BYTES} bytes")
        return Request.decode(await self._read(reader, size))

    async def _read(self, reader: asyncio.StreamReader, size: int) -> bytes:
        data = await reader.readexactly(size)
        self.bytes_received += size
        return data

    async def _send(self, writer: asyncio.StreamWriter, header: bytes, body: bytes) -> None:
        writer.writelines([header, body])
        self.bytes_sent += len(header) + len(body)
        await writer.drain()
