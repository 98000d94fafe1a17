"""Asking a live subnet for its latest receipts, with no wallet."""

import asyncio
import tempfile
from ipaddress import ip_address
from pathlib import Path

from template import consensus
from template.chain.client import Chain
from template.chain.keys import verify
from template.consensus import Claim
from template.errors import BadMessage, Setback
from template.protocol import Receipt, Request, Status
from template.swarm.identity import Identity
from template.swarm.link import Link

SECONDS = 20  # for each receipt


async def _receipt(link: Link, claim: Claim, number: int, uid: int) -> Receipt | None:
    async with asyncio.timeout(SECONDS):
        while (reply := await link.ask(claim.peer, Request(receipt=(number, uid)), Receipt.MAX_BYTES))[
            0
        ] is Status.BUSY:
            await asyncio.sleep(0.2)
    if reply[0] is not Status.OK:
        return None
    receipt = Receipt.decode(reply[1]).verified(verify, claim.neuron.hotkey)
    if (receipt.round, receipt.uid) != (number, uid):
        raise BadMessage("it sent another receipt than the one asked for")
    return receipt


async def live_receipts(endpoint: str, netuid: int, uid: int | None, number: int | None) -> list[Receipt]:
    """From the best-ranked validator that has any: of round `number`, or else of its latest sealed round."""
    async with Chain.connect(endpoint, netuid) as chain:
        metagraph = await chain.metagraph()
    uids = [miner.uid for miner in consensus.miners(metagraph) if uid in (None, miner.uid)]
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        async with Link.listen(Identity(Path(folder, "peer.key")), ip_address("127.0.0.1"), 0) as link:
            link.private_network = chain.is_local
            for claim in (claim for claim in consensus.claims(metagraph) if claim.has_seal):
                asked = claim.commitment.round if number is None else number
                try:
                    if found := [r for each in uids if (r := await _receipt(link, claim, asked, each))]:
                        return found
                    failures.append(f"{claim.peer} has none for round {asked}")
                except (Setback, BadMessage, TimeoutError) as error:
                    failures.append(f"{claim.peer}: {str(error) or 'no answer'}")
    causes = "; ".join(failures) or "no validator has sealed a round"
    raise Setback(f"No receipts were found ({causes}). Check --uid and --round, or try again in the next round.")
