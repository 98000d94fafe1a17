"""Keeping a node's address on the metagraph."""

from template.chain.client import Chain
from template.chain.keys import Wallet
from template.metagraph import Metagraph
from template.node.obstacles import Cause, Obstacles
from template.settings import Settings
from template.swarm.daemon import join_address
from template.swarm.link import Link


class Address:
    """The chain takes a new one only now and then. So a node calls `publish` often, and it sends only when it may."""

    def __init__(self, settings: Settings, wallet: Wallet, chain: Chain, link: Link, obstacles: Obstacles) -> None:
        self._settings = settings
        self._wallet = wallet
        self._chain = chain
        self._link = link
        self._obstacles = obstacles
        self._sent_by = -1  # the block by which the last one was final

    async def publish(self, metagraph: Metagraph) -> bool:
        """False if the node has none that others can call."""
        ip = self._settings.external_ip or await self._link.public_ip()
        if ip is None:
            return False
        port = self._settings.external_port or self._settings.port
        me = metagraph.find(self._wallet.hotkey)
        if me is not None and metagraph.block > self._sent_by:  # an older metagraph cannot show it
            with self._obstacles.meeting(Cause.ADDRESS, "publish this node's address"):
                if me.address != join_address(ip, port):
                    await self._chain.publish_address(self._wallet, str(ip), port)
                    self._sent_by = await self._chain.block()
        return True
