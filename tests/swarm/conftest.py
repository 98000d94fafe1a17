from contextlib import AsyncExitStack
from dataclasses import dataclass
from ipaddress import ip_address

import pytest

from template.devnet.processes import reserved_port
from template.metagraph import Metagraph, Neuron
from template.protocol import Peer
from template.storage.blobs import Blobs
from template.swarm.client import Swarm
from template.swarm.identity import Identity
from template.swarm.link import Link
from template.swarm.peers import PeerMap
from template.swarm.server import Server


@dataclass
class Host:
    peer: Peer
    swarm: Swarm
    server: Server
    identity: Identity
    tamper: object = None  # changes each reply's body


@pytest.fixture
async def start_host(wallets, tmp_path):
    """Starts real hivemind peers on loopback. Every wallet but the last is registered."""
    metagraph = Metagraph(0, "owner", tuple(Neuron(uid, wallet.hotkey) for uid, wallet in enumerate(wallets[:-1])))
    async with AsyncExitStack() as stack:

        async def start(uid):
            identity, port = Identity(tmp_path / f"{uid}.key"), stack.enter_context(reserved_port())
            link = await stack.enter_async_context(Link.listen(identity, ip_address("127.0.0.1"), port))
            link.private_network = True
            shared = identity.bind(wallets[uid], 1), PeerMap(1, metagraph), Blobs(tmp_path / str(uid))
            peer = Peer(uid=uid, peer_id=identity.peer_id, address=f"127.0.0.1:{port}")
            host = Host(peer, Swarm(link, *shared), Server(*shared), identity)

            async def answer(peer_id, request):
                status, body = await host.server.answer(peer_id, request)
                return status, host.tamper(body) if host.tamper and request.blob and body else body

            await link.serve(answer, host.server.gate)
            return host

        yield start
