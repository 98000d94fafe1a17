"""A run as one node holds it: the owner's charter, the data and the model."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Self

from template import consensus
from template.averaging.parts import Layout
from template.chain.keys import verify
from template.errors import BadMessage
from template.node.node import Node
from template.protocol import Blob, Charter, DataIndex, Peer
from template.spec import Spec
from template.storage.blobs import DATA, PUBLIC
from template.storage.inputs import keep_inputs
from template.training.dataset import Dataset
from template.training.inputs import located
from template.training.learner import Halted, Learner
from template.training.ranks import make_learner

FETCH_SECONDS = 60  # that one source gets for a charter, a seal or a shard


def checked_charter(node: Node, data: bytes) -> Charter:
    """Raises BadMessage unless this subnet's owner signed it for this subnet."""
    charter = Charter.decode(data).verified(verify, node.metagraph.owner)
    if charter.netuid != node.chain.netuid:
        raise BadMessage(f"the charter is for subnet {charter.netuid}")
    return charter


def validator_peers(node: Node) -> list[Peer]:
    return [claim.peer for claim in consensus.claims(node.metagraph)]


@dataclass(frozen=True)
class Run:
    digest: str
    spec: Spec
    dataset: Dataset  # fetches shards as they are read, so it is for worker threads only
    learner: Learner
    layout: Layout

    @classmethod
    async def open(cls, node: Node, charter: Charter, sources: Sequence[Peer]) -> Self:
        spec, loop = charter.spec, asyncio.get_running_loop()
        await node.swarm.fetch(charter.data, DataIndex.MAX_BYTES, sources, FETCH_SECONDS, PUBLIC)

        def read(shard: Blob) -> bytes:
            if (data := node.blobs.find(shard.digest)) is not None:
                return data
            fetch = node.swarm.fetch(shard.digest, shard.size, validator_peers(node), FETCH_SECONDS, DATA)
            fetching = asyncio.run_coroutine_threadsafe(fetch, loop)
            while not wait([fetching], timeout=0.2).done:
                if node.stopping.is_set():
                    raise Halted
            fetching.result()
            return node.blobs.get(shard.digest)

        dataset = Dataset(DataIndex.decode(node.blobs.get(charter.data)), read)
        dataset.check_fits(spec)
        spec = located(spec, node.settings.model)
        await asyncio.to_thread(keep_inputs, node.blobs, dataset)
        learner = await asyncio.to_thread(make_learner, spec, dataset.index, node.settings)
        learner.halt = node.stopping
        return cls(charter.digest, spec, dataset, learner, Layout(spec.codec, learner.size))
