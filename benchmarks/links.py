"""Slow links between processes on loopback: relays that pace and delay TCP, and so need no privileges."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing, suppress
from itertools import permutations

CHUNK = 16384
QUEUE_SECONDS = 0.01  # of bytes that may wait for a link, which keeps it busy between wake-ups

Link = tuple[int, str]  # a UID, and "up" or "down"


class Links:
    """Each node has an uplink and a downlink of `rate` bytes a second, which all of its connections share."""

    def __init__(self, stack: AsyncExitStack, rate: float, round_trip: float) -> None:
        self.rate, self._delay, self._stack = rate, round_trip / 2, stack
        self.carried: Counter[Link] = Counter()
        self._free: defaultdict[Link, float] = defaultdict(float)

    async def routes(self, nodes: Mapping[int, tuple[str, int]]) -> dict[int, str]:
        """From each UID's peer ID and port, the --neuron.initial_peers that take it through the relays."""
        routes = defaultdict(list)
        for caller, callee in permutations(nodes, 2):
            peer_id, port = nodes[callee]
            routes[caller].append(f"/ip4/127.0.0.1/tcp/{await self._relay(caller, callee, port)}/p2p/{peer_id}")
        return {uid: ",".join(addresses) for uid, addresses in routes.items()}

    async def _relay(self, caller: int, callee: int, port: int) -> int:
        """The port on which `caller` should dial to reach the `port` of `callee`."""

        async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(writer), suppress(OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(
                    self._carry(reader, far_writer, caller, callee), self._carry(far_reader, writer, callee, caller)
                )

        server = await asyncio.start_server(connect, "127.0.0.1", 0)
        self._stack.callback(server.close)
        return int(server.sockets[0].getsockname()[1])

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, source: int, sink: int) -> None:
        flying: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            with closing(writer):
                while (packet := await flying.get())[1] and not writer.is_closing():
                    if (left := packet[0] - time.monotonic()) > 0:
                        await asyncio.sleep(left)
                    writer.write(packet[1])

        delivering, links = asyncio.create_task(deliver()), ((source, "up"), (sink, "down"))
        try:
            while data := await reader.read(min(CHUNK, max(1460, int(self.rate * QUEUE_SECONDS)))):
                now = time.monotonic()
                for link in links:
                    self._free[link] = max(now, self._free[link]) + len(data) / self.rate
                    self.carried[link] += len(data)
                sent = max(self._free[link] for link in links)
                flying.put_nowait((sent + self._delay, data))
                await asyncio.sleep(max(0, sent - now - QUEUE_SECONDS))
        finally:
            flying.put_nowait((0, b""))
            await delivering
