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
from template.swarm.gate import Gate
from template.swarm.identity import Identity

PROTOCOL = f"/waggle/{VERSION}"
REQUEST_HEADER = struct.Struct(">I")  # length
REPLY_HEADER = struct.Struct(">BI")  # status, length
REQUEST_SECONDS = 10
REPLY_SECONDS = 600
BUSY_SECONDS = 1  # that a refusal is held back, which slows a flood more than it slows anyone honest
START_SECONDS = 60
STARTS = 3  # tries for a daemon that is slow to start
log = logging.getLogger(__name__)

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
Handler = Callable[[str, Request], Awaitable[tuple[Status, bytes]]]
_BROKEN = (P2PDaemonError, OSError, EOFError, RuntimeError)  # uvloop's closed pipe is the last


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


async def _start_daemon(identity: Identity, ip: IPAddress, port: int) -> P2P:
    # Two peers that dial each other at once from their listening ports get one TCP connection with two clients,
    # and the handshake fails. Dialling from fresh ports avoids that.
    os.environ["LIBP2P_TCP_REUSEPORT"] = "false"
    for _ in range(STARTS):
        try:
            return await P2P.create(
                host_maddrs=[_multiaddr(ip, port)],
                identity_path=str(identity.path),
                check_if_identity_free=False,  # that check starts a second daemon, with port mapping on
                dht_mode="client",
                conn_manager=False,
                auto_nat=False,
                nat_port_map=False,
                use_relay=False,
                startup_timeout=START_SECONDS,
            )
        except _BROKEN as error:
            log.warning("The p2p daemon did not start: %s", cause := error)
            await asyncio.sleep(1)
    raise Setback(f"hivemind's p2p daemon did not start in {STARTS} tries ({cause}). Check the machine's load")


async def _stop_daemon(p2p: P2P) -> None:
    with suppress(ProcessLookupError):
        p2p._child.kill()  # it keeps nothing, and one that is frozen would ignore a gentler signal
    await p2p.shutdown()


class Link:
    def __init__(self, p2p: P2P) -> None:
        self._p2p = p2p
        self._on_stream: Callable[..., Awaitable[None]] | None = None
        self.bytes_sent = self.bytes_received = 0
        self.overrides: dict[str, Multiaddr] = {}
        self.private_network = False  # whether published addresses may lead off the public internet

    @classmethod
    @asynccontextmanager
    async def listen(cls, identity: Identity, ip: IPAddress, port: int) -> AsyncIterator[Self]:
        _check_free(ip, port)
        link = cls(await _start_daemon(identity, ip, port))
        keeper = asyncio.create_task(link._keep_daemon(identity, ip, port))
        try:
            yield link
        finally:
            keeper.cancel()
            await _stop_daemon(link._p2p)

    async def _keep_daemon(self, identity: Identity, ip: IPAddress, port: int) -> None:
        while True:
            await self._p2p._child.wait()
            await asyncio.sleep(0.2)  # pm2 signals the daemon along with the neuron, which is then about to stop
            log.warning("The p2p daemon died, so it is started again")
            with suppress(Setback, *_BROKEN):
                await self._p2p.shutdown()
                self._p2p = await _start_daemon(identity, ip, port)
                if self._on_stream is not None:
                    await self._p2p.add_binary_stream_handler(PROTOCOL, self._on_stream)

    async def public_ip(self) -> IPAddress | None:
        """A public address of this machine's own, if it has one."""
        own = (ipaddress.ip_address(str(maddr).split("/")[2]) for maddr in await self._p2p.get_visible_maddrs())
        return next((ip for ip in own if ip.is_global), None)

    def _target(self, address: str | None) -> tuple[IPAddress, int] | None:
        """Anyone can publish any address, so one inside the operator's own network is not dialled."""
        host, _, port = (address or "").rpartition(":")
        with suppress(ValueError):
            ip = ipaddress.ip_address(host.strip("[]"))
            if (ip.is_global or self.private_network) and 0 < int(port) < 65536:
                return ip, int(port)
        return None

    async def accepts_calls(self, address: str | None, seconds: float = 5) -> bool:
        """Whether a port is open. A connection that its peer made to us proves nothing."""
        if (target := self._target(address)) is None:
            return False
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(str(target[0]), target[1]), seconds)
        except OSError:
            return False
        writer.close()
        return True

    async def _dial_back(self, ip: str, port: int) -> tuple[Status, bytes]:
        """Only the caller's own address is tried, so no one can scan another's ports through this node."""
        if not await self.accepts_calls(address := join_address(ipaddress.ip_address(ip), port)):
            raise BadMessage(f"it found {address} closed")
        return Status.OK, ip.encode()

    async def serve(self, handler: Handler, gate: Gate) -> None:
        async def on_stream(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            peer_id, ip = info.peer_id.to_base58(), str(info.addr).split("/")[2]

            def answer(request: Request) -> Awaitable[tuple[Status, bytes]]:
                return self._dial_back(ip, request.dial_back) if request.dial_back else handler(peer_id, request)

            with closing(writer), suppress(*_BROKEN):
                async with gate.entering(peer_id) as admitted:
                    if admitted:
                        await self._answer(answer, reader, writer)
                        return
                await asyncio.sleep(BUSY_SECONDS)
                await self._reply(writer, Status.BUSY, b"")
                await asyncio.sleep(BUSY_SECONDS)

        self._on_stream = on_stream
        await self._p2p.add_binary_stream_handler(PROTOCOL, on_stream)

    async def _answer(
        self,
        handler: Callable[[Request], Awaitable[tuple[Status, bytes]]],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        """The caller closes first. A close from this side resets the stream, which can overtake the reply."""

        async def respond() -> None:
            with suppress(*_BROKEN):
                try:
                    status, body = await handler(Request.decode(raw))
                except BadMessage as error:
                    status, body = Status.MALFORMED, str(error).encode()[:200]
                await self._reply(writer, status, body)

        async with asyncio.timeout(REQUEST_SECONDS):
            (size,) = REQUEST_HEADER.unpack(await self._read(reader, REQUEST_HEADER.size))
            if size > Request.MAX_BYTES:
                return
            raw = await self._read(reader, size)
        responding = asyncio.create_task(respond())
        try:
            await asyncio.wait_for(reader.read(1), REPLY_SECONDS)
        finally:
            responding.cancel()  # a caller that has hung up needs no answer

    async def _reply(self, writer: asyncio.StreamWriter, status: Status, body: bytes) -> None:
        await self._send(writer, REPLY_HEADER.pack(status, len(body)), body)

    async def ask(self, peer: Peer, request: Request, limit: int) -> tuple[Status, bytes]:
        """Raises Unreachable, or BadMessage for a reply of more than `limit` bytes, before reading it."""
        try:
            peer_id = PeerID.from_base58(peer.peer_id)
            target = self._target(peer.address)
            if address := self.overrides.get(peer.peer_id) or (target and _multiaddr(*target)):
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

    async def _read(self, reader: asyncio.StreamReader, size: int) -> bytes:
        data = await reader.readexactly(size)
        self.bytes_received += size
        return data

    async def _send(self, writer: asyncio.StreamWriter, header: bytes, body: bytes) -> None:
        writer.writelines([header, body])
        self.bytes_sent += len(header) + len(body)
        await writer.drain()
