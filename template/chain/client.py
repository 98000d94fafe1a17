"""One subnet, through the SDK. A live network and the local chain differ only in the endpoint."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import bittensor as bt
from bittensor.settings import FINNEY_GENESIS_HASH
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt

from template import __version__
from template.chain.connection import Connection, substrate_of
from template.chain.heads import Heads
from template.chain.keys import Wallet
from template.chain.limits import WeightRules
from template.chain.refusals import NONCE_TAKEN
from template.chain.refusals import Refused as Refused
from template.errors import Setback, WaggleError
from template.metagraph import Metagraph, Neuron

if TYPE_CHECKING:
    from template.chain.local.lines import Dial

FINALITY_BLOCKS = 15  # of patience, for a write that waits until it is final
NONCE_TRIES = 4
CACHED_BLOCKS = 16  # for which a metagraph is kept
IN_A_BLOCK = {"wait_for_finalization": False}  # finality is seen on the shared subscription, which outlives a reset
WEIGHTS_SET = ("SubtensorModule", "WeightsSet")  # an event
TEST_GENESIS_HASH = "0x8f9cf856bf558a14440e75569c9e58594757048d7b3a84b5d25f6bd978263105"
PUBLIC_GENESIS = (FINNEY_GENESIS_HASH, TEST_GENESIS_HASH)
VERSION_KEY = sum(int(number) * 1000**place for place, number in enumerate(reversed(__version__.split("."))))


def _raw_bytes(record: Mapping[str, Any]) -> bytes:
    """The plain fields of a commitment, joined. Hashes and timelocked fields are none of ours."""
    fields = [field for field in record["info"]["fields"] if isinstance(field, dict)]
    values = [value for field in fields for kind, value in field.items() if kind.startswith("Raw")]
    return b"".join(bytes.fromhex(value.removeprefix("0x")) for value in values if isinstance(value, str))


def _neuron(
    owner: str, row: Any, axon: Mapping[str, Any] | None, record: Mapping[str, Any] | None, vtrust: int
) -> Neuron:
    return Neuron(
        uid=row.uid,
        hotkey=row.hotkey,
        registered_at=row.block_at_registration,
        stake=row.total_stake.rao / 1e9,
        permit=row.validator_permit or row.hotkey == owner,  # whose weights count before any epoch has given it one
        address=row.axon,
        weights_set_at=row.last_update,
        commitment=_raw_bytes(record) if record else None,
        committed_at=record["block"] if record else 0,
        served_at=axon["block"] if axon else 0,
        incentive=row.incentive,
        emission=row.emission.rao / 1e9,
        vtrust=vtrust / 65535,
    )


def _is_nonce_taken(error: BaseException) -> bool:
    return isinstance(error, Refused) and error.name in NONCE_TAKEN


class Chain:
    """Reads and writes raise Setback. Block numbers are those of finalized blocks."""

    def __init__(self, connection: Connection, netuid: int) -> None:
        self._connection = connection
        self._ask = connection.ask
        self._heads = Heads(connection)
        self._writing = asyncio.Lock()  # one nonce at a time
        self._metagraphs: dict[int, Metagraph] = {}
        self._reading = asyncio.Lock()  # so that two who want the same metagraph share it
        self._subnet_seen = False
        self.netuid = netuid
        self.block_time = connection.block_time
        self.is_local = connection.is_local

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, endpoint: str, netuid: int, caller: str = "", dial: "Dial | None" = None
    ) -> AsyncIterator[Self]:
        """A devnet counts requests under `caller`. `dial` reaches a local chain in this process, with no socket."""
        async with Connection.open(endpoint, caller, dial) as connection:
            yield cls(connection, netuid)

    async def block(self) -> int:
        return await self._heads.now()

    @property
    def last_seen(self) -> int:
        """The height as it was last heard. It asks nothing, and so may be behind."""
        return self._heads.latest

    def seen_late(self, block: int) -> int:
        """By how many blocks finality jumped past that one, so that no node saw it on time."""
        return self._heads.seen_late(block)

    async def wait_for(self, block: int) -> None:
        """Idle until `block` is final. The local chain hurries on while every neuron idles."""
        await self._heads.reach(block, idle=True)

    @asynccontextmanager
    async def deadline(self, block: int) -> AsyncIterator[asyncio.Event]:
        """An event that is set once `block` is final. Until then the neuron does not count as idle."""
        passed = asyncio.Event()

        async def watch() -> None:
            while True:
                with suppress(Setback):  # the work under the deadline may not need the chain at all
                    return await self._heads.reach(block, idle=False)

        watcher = asyncio.create_task(watch())
        watcher.add_done_callback(lambda _: passed.set())
        try:
            yield passed
        finally:
            watcher.cancel()

    async def block_hash(self, block: int) -> str:
        return str(await self._ask(lambda client: substrate_of(client).block_hash(block))).removeprefix("0x")

    async def is_private(self) -> bool:
        """Whether the chain itself is on this machine or its LAN, so that its neurons may have private addresses.

        One's own node of a public network is not: any stranger can publish an address there.
        """
        if self.is_local:
            return True
        return await self._connection.is_nearby() and f"0x{await self.block_hash(0)}" not in PUBLIC_GENESIS

    async def metagraph(self, block: int | None = None) -> Metagraph:
        """Raises a WaggleError that is no Setback only if the chain has never shown this subnet."""
        block = await self.block() if block is None else block
        async with self._reading:
            final = self._heads.latest
            self._metagraphs = {at: graph for at, graph in self._metagraphs.items() if at > final - CACHED_BLOCKS}
            graph = self._metagraphs.get(block) or await self._read_metagraph(block)
            if block <= final:
                self._metagraphs[block] = graph
        return graph

    async def _read_metagraph(self, block: int) -> Metagraph:
        # The SDK's own commitment reader raises on one malformed entry, which any stranger can write.
        graph = await self._ask(lambda client: client.subnets.metagraph(self.netuid, block=block, commitments=False))
        if graph is None and self._subnet_seen:
            raise Setback(f"the chain shows no subnet {self.netuid} at block {block}")
        if graph is None:
            raise WaggleError(f"This chain has no subnet {self.netuid}. Check --netuid and --subtensor.network.")
        self._subnet_seen = True
        # By key it is one request. The whole map is two for each hundred hotkeys that have ever committed.
        keys = [[self.netuid, row.hotkey] for row in graph.neurons]
        stored = bt.storage.Commitments.CommitmentOf
        records = await self._ask(lambda client: client.query_batch(stored, keys, block=block))
        vtrusts = await self._stored(bt.storage.SubtensorModule.ValidatorTrust, block)
        padded = itertools.chain(vtrusts, itertools.repeat(0))  # one who has registered since the epoch may have none
        neurons = tuple(map(partial(_neuron, graph.owner_hotkey), graph.neurons, graph.raw["axons"], records, padded))
        return Metagraph(block, graph.owner_hotkey, neurons, graph.price, graph.max_uids)

    async def _write(
        self, signer: str, submit: Callable[[bt.Client], Awaitable[Any]], *, repeatable: bool = False
    ) -> int:
        """Returns the write's block. One whose answer was lost may have landed, so it is sent again if `repeatable`.

        Any other returns once it is final.
        """

        async def send(client: bt.Client) -> Any:
            # The SDK would count on from its last nonce, though other programs may sign with the same key.
            substrate_of(client).raw.clear_nonce_cache_for_account(signer)
            return (await submit(client)).raise_for_failure()

        seconds = None if repeatable else max(self._connection.patience, FINALITY_BLOCKS * self.block_time)
        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_nonce_taken), stop=stop_after_attempt(NONCE_TRIES), reraise=True
        )
        async with self._writing:
            result: Any = await retrying(self._ask, send, seconds=seconds, again=repeatable)
        block = int(result.extrinsic_id.partition("-")[0])
        if not repeatable:
            await self.wait_for(block)
        return block

    async def register(self, wallet: Wallet, most: float = 0.0) -> None:
        """The chain refuses to charge over `most`, in TAO.

        The call is encrypted until it is in a block, so that no one can trade against it. The key for that lasts only
        a few blocks, so the coldkey is unlocked first.
        """
        coldkey = wallet.unlock_coldkey()
        call = bt.calls.SubtensorModule.register_limit(self.netuid, wallet.hotkey, limit_price=round(most * 1e9))
        await self._write(wallet.coldkey, lambda client: client.submit_call(call, coldkey, shielded=True, **IN_A_BLOCK))

    async def commit(self, wallet: Wallet, data: bytes) -> None:
        """Returns once the commitment is in a block, which is not yet final."""
        call = bt.calls.Commitments.set_commitment(netuid=self.netuid, info={"fields": [{f"Raw{len(data)}": data}]})
        how = {"signer": "hotkey", **IN_A_BLOCK}
        await self._write(wallet.hotkey, lambda client: client.submit_call(call, wallet.sdk, **how), repeatable=True)

    async def publish_address(self, wallet: Wallet, ip: str, port: int) -> None:
        intent = bt.ServeAxon(netuid=self.netuid, ip=ip, port=port)
        await self._write(wallet.hotkey, lambda client: client.execute(intent, wallet.sdk, **IN_A_BLOCK))

    async def set_weights(self, wallet: Wallet, weights: Mapping[int, float]) -> int:
        """Returns the block that took them. Under commit-reveal they are hidden from then, and may yet be dropped."""
        await self._check_before_weights(wallet.hotkey)
        intent = bt.SetWeights(netuid=self.netuid, weights=dict(weights), version_key=VERSION_KEY)

        async def submit(client: bt.Client) -> Any:
            if self.is_local:
                substrate_of(client).confide(wallet.hotkey, weights, VERSION_KEY)
            return await client.execute(intent, wallet.sdk, **IN_A_BLOCK)

        return await self._write(wallet.hotkey, submit)

    async def _check_before_weights(self, hotkey: str) -> None:
        """Under commit-reveal the chain checks these only at the reveal, and then tells no one."""
        me = (await self.metagraph()).find(hotkey)
        if me is not None and not me.permit:
            raise Refused(f"it would drop the weights of UID {me.uid}", "NeuronNoValidatorPermit")
        if not await self.takes_this_version():
            raise Refused(f"it would drop weights from Waggle {__version__}", "IncorrectWeightVersionKey")

    async def hidden_weights(self, hotkey: str, block: int) -> set[int]:
        """The blocks in which the hotkey committed those of its weights that still wait for their reveal at `block`."""
        queue = bt.storage.SubtensorModule.TimelockedWeightCommits
        epochs = await self._ask(lambda client: client.query_map(queue, [self.netuid], block=block))
        return {int(committed_at) for _, commits in epochs for who, committed_at, *_ in commits if who == hotkey}

    async def weights_set_in(self, block: int) -> set[int]:
        """The UIDs whose weights the chain set in that block. Only its events tell a reveal from a failed one."""
        records = await self._ask(lambda client: client.query(bt.storage.System.Events, block=block))
        events = (record["event"] for record in records)
        set_for = (e["attributes"] for e in events if (e["module_id"], e["event_id"]) == WEIGHTS_SET)
        return {int(uid) for netuid, uid in set_for if netuid == self.netuid}

    async def weights(self) -> dict[int, dict[int, float]]:
        """Each validator's UID to the shares that it has on chain."""
        return dict(await self._ask(lambda client: client.weights.weights(netuid=self.netuid)))

    async def weights_of(self, uid: int) -> dict[int, float]:
        """The shares that one validator has on chain."""
        row = await self._ask(lambda client: client.query(bt.storage.SubtensorModule.Weights, [self.netuid, uid]))
        total = sum(weight for _, weight in row or ())
        return {int(dest): weight / total for dest, weight in row} if total else {}

    async def weight_rules(self) -> WeightRules:
        hidden = await self._number(bt.storage.SubtensorModule.CommitRevealWeightsEnabled)
        epochs = await self._number(bt.storage.SubtensorModule.RevealPeriodEpochs) if hidden else 0
        return WeightRules(await self.weights_interval(), await self.tempo(), epochs)

    async def tempo(self) -> int:
        """The blocks in an epoch."""
        return await self._number(bt.storage.SubtensorModule.Tempo)

    async def immunity(self) -> int:
        """The blocks after its registration in which a neuron cannot be evicted."""
        return await self._number(bt.storage.SubtensorModule.ImmunityPeriod)

    async def has_started(self) -> bool:
        """Whether the owner has started the subnet. Until then it emits nothing."""
        return await self._stored(bt.storage.SubtensorModule.FirstEmissionBlockNumber) is not None

    async def serving_interval(self) -> int:
        """The blocks after a neuron's `served_at` from which it may publish an address again."""
        return await self._number(bt.storage.SubtensorModule.ServingRateLimit)

    async def _stored(self, item: Any, block: int | None = None) -> Any:
        """The subnet's entry in a storage map, at that block or at the head."""
        return await self._ask(lambda client: client.query(item, [self.netuid], block=block))

    async def _number(self, item: Any) -> int:
        return int(await self._stored(item))

    async def weights_interval(self) -> int:
        """The blocks that must pass between two settings of weights."""
        return await self._number(bt.storage.SubtensorModule.WeightsSetRateLimit)

    async def takes_this_version(self) -> bool:
        """Whether the subnet takes weights from this release."""
        return await self._number(bt.storage.SubtensorModule.WeightsVersionKey) <= VERSION_KEY

    async def registration_cost(self) -> float:
        """In TAO. It moves with demand."""
        return await self._number(bt.storage.SubtensorModule.Burn) / 1e9
