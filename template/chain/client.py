"""One subnet, through the SDK. A live network and the local chain differ only in the endpoint."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Self

import bittensor as bt

from template import __version__
from template.chain.connection import Connection, Refused
from template.chain.keys import Wallet
from template.chain.local.substrate import SCHEME
from template.errors import Setback, WaggleError
from template.metagraph import Metagraph, Neuron

FINALITY_BLOCKS = 15  # of patience, for a write that waits until it is final
VERSION_KEY = sum(int(number) * 1000**place for place, number in enumerate(reversed(__version__.split("."))))


def _raw_bytes(record: Mapping[str, Any]) -> bytes:
    """The plain fields of a commitment, joined. Hashes and timelocked fields are none of ours."""
    fields = [field for field in record["info"]["fields"] if isinstance(field, dict)]
    values = [value for field in fields for kind, value in field.items() if kind.startswith("Raw")]
    return b"".join(bytes.fromhex(value.removeprefix("0x")) for value in values if isinstance(value, str))


class Chain:
    """Reads and writes raise Setback. Block numbers are those of finalized blocks."""

    def __init__(self, connection: Connection, netuid: int) -> None:
        self._ask = connection.ask
        self._patience = connection.patience
        self._writing = asyncio.Lock()  # one nonce at a time
        self.netuid = netuid
        self.block_time = connection.block_time
        self.is_local = connection.endpoint.startswith(SCHEME)

    @classmethod
    @asynccontextmanager
    async def connect(cls, endpoint: str, netuid: int) -> AsyncIterator[Self]:
        async with Connection.open(endpoint) as connection:
            yield cls(connection, netuid)

    async def block(self) -> int:
        return int(await self._ask(lambda client: client.finalized_block()))

    async def wait_for(self, block: int) -> None:
        """Idle until `block` is final. The local chain hurries on while every neuron idles."""

        async def follow(client: bt.Client) -> None:
            async with aclosing(client.blocks(finalized=True)) as headers:
                while True:
                    async with asyncio.timeout(self._patience):
                        if (await anext(headers)).number >= block:
                            return

        await self._ask(follow, seconds=math.inf)

    @asynccontextmanager
    async def deadline(self, block: int) -> AsyncIterator[asyncio.Event]:
        """An event that is set once `block` is final. It polls, as a subscription would count as idling."""
        passed = asyncio.Event()

        async def watch() -> None:
            while True:
                with suppress(Setback):  # the work under the deadline may not need the chain at all
                    if await self.block() >= block:
                        return passed.set()
                await asyncio.sleep(min(1.0, self.block_time / 4))

        watcher = asyncio.create_task(watch())
        watcher.add_done_callback(lambda _: passed.set())
        try:
            yield passed
        finally:
            watcher.cancel()

    async def block_hash(self, block: int) -> str:
        info = await self._ask(lambda client: client.block_info(block))
        if info is None:
            raise Setback(f"the chain does not know block {block}")
        return str(info.hash).removeprefix("0x")

    async def metagraph(self, block: int | None = None) -> Metagraph:
        block = await self.block() if block is None else block
        # The SDK's own commitment reader raises on one malformed entry, which any stranger can write.
        graph = await self._ask(lambda client: client.subnets.metagraph(self.netuid, block=block, commitments=False))
        if graph is None:
            raise WaggleError(f"This chain has no subnet {self.netuid}. Check --netuid and --subtensor.network.")
        stored = await self._ask(
            lambda client: client.query_map(bt.storage.Commitments.CommitmentOf, [self.netuid], block=block)
        )
        records = dict(stored)
        neurons = tuple(
            Neuron(
                uid=n.uid,
                hotkey=n.hotkey,
                registered_at=n.block_at_registration,
                stake=n.total_stake.rao / 1e9,
                permit=n.validator_permit,
                address=n.axon,
                weights_set_at=n.last_update,
                commitment=_raw_bytes(records[n.hotkey]) if n.hotkey in records else None,
                committed_at=records[n.hotkey]["block"] if n.hotkey in records else 0,
            )
            for n in graph.neurons
        )
        return Metagraph(block, graph.owner_hotkey, neurons)

    async def _write(self, submit: Callable[[bt.Client], Awaitable[Any]], *, repeatable: bool = False) -> None:
        """A write whose answer was lost may have landed, so only a `repeatable` one is sent again."""
        seconds = None if repeatable else max(self._patience, FINALITY_BLOCKS * self.block_time)
        async with self._writing:
            result = await self._ask(submit, seconds=seconds, again=repeatable)
        if not result:
            raise Refused(result.message)

    async def register(self, wallet: Wallet) -> None:
        call = bt.calls.SubtensorModule.burned_register(netuid=self.netuid, hotkey=wallet.hotkey)
        await self._write(lambda client: client.submit_call(call, wallet.sdk))

    async def commit(self, wallet: Wallet, data: bytes) -> None:
        """Returns once the commitment is in a block, which is not yet final."""
        call = bt.calls.Commitments.set_commitment(netuid=self.netuid, info={"fields": [{f"Raw{len(data)}": data}]})
        how = {"signer": "hotkey", "wait_for_finalization": False}
        await self._write(lambda client: client.submit_call(call, wallet.sdk, **how), repeatable=True)

    async def publish_address(self, wallet: Wallet, ip: str, port: int) -> None:
        await self._write(lambda client: client.execute(bt.ServeAxon(netuid=self.netuid, ip=ip, port=port), wallet.sdk))

    async def set_weights(self, wallet: Wallet, weights: Mapping[int, float]) -> None:
        """Success proves little under commit-reveal: read the weights back."""
        intent = bt.SetWeights(netuid=self.netuid, weights=dict(weights), version_key=VERSION_KEY)
        await self._write(lambda client: client.execute(intent, wallet.sdk))

    async def weights(self) -> dict[int, dict[int, float]]:
        """Each validator's UID to the shares that it has on chain."""
        return dict(await self._ask(lambda client: client.weights.weights(netuid=self.netuid)))

    async def _number(self, item: Any) -> int:
        return int(await self._ask(lambda client: client.query(item, [self.netuid])))

    async def weights_interval(self) -> int:
        """The blocks that must pass between two settings of weights."""
        return await self._number(bt.storage.SubtensorModule.WeightsSetRateLimit)

    async def takes_this_version(self) -> bool:
        """Whether the subnet takes weights from this release."""
        return await self._number(bt.storage.SubtensorModule.WeightsVersionKey) <= VERSION_KEY

    async def registration_cost(self) -> float:
        """In TAO. It moves with demand."""
        return await self._number(bt.storage.SubtensorModule.Burn) / 1e9
