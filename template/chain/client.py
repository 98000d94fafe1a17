"""One subnet, through the SDK. A live network and the local chain differ only in the endpoint."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Self, TypeVar

import bittensor as bt

from template.chain.keys import Wallet
from template.chain.local.substrate import SCHEME, LocalSubstrate
from template.errors import Setback, WaggleError
from template.metagraph import Metagraph, Neuron

READ_SECONDS = 60
BLOCK_SECONDS = 180  # for anything that waits for a block
T = TypeVar("T")


class Refused(Setback):
    """The chain, or the SDK on its behalf, said no."""


async def _ask(call: Awaitable[T], seconds: float = READ_SECONDS) -> T:
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError as error:
        raise Setback(f"the chain gave no answer in {seconds} s") from error
    except (bt.RpcConnectionError, OSError) as error:
        raise Setback(f"the connection to the chain failed: {error}") from error
    except bt.BittensorError as error:
        raise Refused(f"the chain refused: {error}") from error


def _raw_bytes(record: Mapping[str, Any]) -> bytes:
    """The plain fields of a commitment, joined. Hashes and timelocked fields are none of ours."""
    fields = [field for field in record["info"]["fields"] if isinstance(field, dict)]
    values = [value for field in fields for kind, value in field.items() if kind.startswith("Raw")]
    return b"".join(bytes.fromhex(value.removeprefix("0x")) for value in values if isinstance(value, str))


class Chain:
    """Reads and writes raise Setback. Block numbers are those of finalized blocks."""

    def __init__(self, client: bt.Client, netuid: int, block_time: float, is_local: bool) -> None:
        self._client = client
        self._writing = asyncio.Lock()  # one nonce at a time
        self.netuid = netuid
        self.block_time = block_time
        self.is_local = is_local

    @classmethod
    @asynccontextmanager
    async def connect(cls, endpoint: str, netuid: int) -> AsyncIterator[Self]:
        if endpoint.startswith(SCHEME):
            client = bt.Client("local", substrate=LocalSubstrate(endpoint))
        else:
            try:  # with no fallbacks: the operator chose whom to trust
                client = bt.Client(endpoint, fallback_endpoints=[], archive_endpoints=[])
            except ValueError as error:
                raise WaggleError(f"--subtensor.network: {error}") from error
        try:
            try:
                await _ask(client.connect())
                block_time = await _ask(client.block_time())
            except Setback as error:
                raise Setback(f"Cannot use the chain ({error}). Check the network or endpoint.") from error
            yield cls(client, netuid, block_time, endpoint.startswith(SCHEME))
        finally:
            await client.close()

    async def block(self) -> int:
        return int(await _ask(self._client.finalized_block()))

    async def wait_for(self, block: int) -> None:
        """Idle until `block` is final. The local chain hurries on while every neuron idles."""
        async with aclosing(self._client.blocks(finalized=True)) as headers:
            while (await _ask(anext(headers), BLOCK_SECONDS)).number < block:
                pass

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
        info = await _ask(self._client.block_info(block))
        if info is None:
            raise Setback(f"the chain does not know block {block}")
        return str(info.hash).removeprefix("0x")

    async def metagraph(self, block: int | None = None) -> Metagraph:
        block = await self.block() if block is None else block
        # The SDK's own commitment reader raises on one malformed entry, which any stranger can write.
        graph = await _ask(self._client.subnets.metagraph(self.netuid, block=block, commitments=False))
        if graph is None:
            raise WaggleError(f"This chain has no subnet {self.netuid}. Check --netuid and --subtensor.network.")
        stored = await _ask(self._client.query_map(bt.storage.Commitments.CommitmentOf, [self.netuid], block=block))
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

    async def _write(self, submission: Awaitable[bt.ExtrinsicResult]) -> None:
        async with self._writing:
            result = await _ask(submission, BLOCK_SECONDS)
        if not result:
            raise Refused(f"the chain refused: {result.message}")

    async def register(self, wallet: Wallet) -> None:
        call = bt.calls.SubtensorModule.burned_register(netuid=self.netuid, hotkey=wallet.hotkey)
        await self._write(self._client.submit_call(call, wallet.sdk))

    async def commit(self, wallet: Wallet, data: bytes) -> None:
        """Returns once the commitment is in a block, which is not yet final."""
        call = bt.calls.Commitments.set_commitment(netuid=self.netuid, info={"fields": [{f"Raw{len(data)}": data}]})
        await self._write(self._client.submit_call(call, wallet.sdk, signer="hotkey", wait_for_finalization=False))

    async def publish_address(self, wallet: Wallet, ip: str, port: int) -> None:
        await self._write(self._client.execute(bt.ServeAxon(netuid=self.netuid, ip=ip, port=port), wallet.sdk))

    async def set_weights(self, wallet: Wallet, weights: Mapping[int, float]) -> None:
        """Success proves little under commit-reveal: read the weights back."""
        await self._write(self._client.execute(bt.SetWeights(netuid=self.netuid, weights=dict(weights)), wallet.sdk))

    async def weights(self) -> dict[int, dict[int, float]]:
        """Each validator's UID to the shares that it has on chain."""
        return dict(await _ask(self._client.weights.weights(netuid=self.netuid)))

    async def weights_interval(self) -> int:
        """The blocks that must pass between two settings of weights."""
        return int(await _ask(self._client.query(bt.storage.SubtensorModule.WeightsSetRateLimit, [self.netuid])))
