"""A connection to the chain that comes back by itself, and the chain's refusals in plain words."""

import asyncio
import logging
import math
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Self, TypeVar

import bittensor as bt

from template.chain.local.substrate import SCHEME, LocalSubstrate
from template.errors import Setback, WaggleError
from template.settings import host_of

PATIENCE_BLOCKS = 5  # for an answer, and also the longest pause between two tries to connect
LEAST_PATIENCE = 5.0  # seconds
TRIES = 3
CURES = {
    "SpaceLimitExceeded": "This hotkey has used up its commitments until the next epoch",
    "AccountNotAllowedCommit": "The hotkey is not registered. Register it again",
    "NoValidatorPermit": "The hotkey has no validator permit. Add stake, and wait for the next epoch",
    "WeightsTooFast": "Weights were set too recently. They are sent again once that is allowed",
    "IncorrectWeightVersionKey": "The subnet's owner asks for a later release. Upgrade Waggle",
    "WeightVecLengthIsLow|requires at least": "Too few miners are paid. The owner can lower min_allowed_weights",
    "ServingRateLimitExceeded": "The address was changed too recently. It is sent again in a later round",
}
_LOST = (TimeoutError, OSError, bt.RpcConnectionError, bt.ConnectionNotReady)
log = logging.getLogger(__name__)
T = TypeVar("T")


class Refused(Setback):
    """The chain, or the SDK on its behalf, said no."""

    def __init__(self, message: object) -> None:
        cures = "".join(f". {cure}" for name, cure in CURES.items() if re.search(name, str(message)))
        super().__init__(f"the chain refused: {message}{cures}")


def _new_client(endpoint: str) -> bt.Client:
    if endpoint.startswith(SCHEME):
        return bt.Client("local", substrate=LocalSubstrate(endpoint))
    try:  # with no fallbacks: the operator chose whom to trust
        return bt.Client(endpoint, fallback_endpoints=[], archive_endpoints=[])
    except ValueError as error:
        raise WaggleError(f"--subtensor.network: {error}") from error


class Connection:
    """The SDK gives up on a session for good after a few failures, so each failure here ends in a new client."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.block_time = 12.0
        self._client: bt.Client | None = None
        self._connecting = asyncio.Lock()
        self._failures = 0  # in a row

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: str) -> AsyncIterator[Self]:
        connection = cls(endpoint)
        try:
            await connection._read_block_time()
            yield connection
        finally:
            await connection._drop()

    async def _read_block_time(self) -> None:
        try:
            self.block_time = await self.ask(lambda client: client.block_time(), again=False)
        except Setback as error:
            raise Setback(f"Cannot use the chain ({error}). Check the network or endpoint.") from error

    @property
    def patience(self) -> float:
        return max(LEAST_PATIENCE, PATIENCE_BLOCKS * self.block_time)

    async def _drop(self) -> None:
        client = self._client
        self._client = None
        if client is not None:
            with suppress(*_LOST):
                async with asyncio.timeout(LEAST_PATIENCE):
                    await client.close()

    async def _connected(self) -> bt.Client:
        async with self._connecting:
            if self._client is None:
                if self._failures > 1:
                    blocks = min(PATIENCE_BLOCKS, 2 ** min(self._failures, 10) / 32)
                    await asyncio.sleep(blocks * self.block_time * random.uniform(0.5, 1))
                self._client = _new_client(self.endpoint)
                try:
                    async with asyncio.timeout(self.patience):
                        await self._client.connect()
                except BaseException:
                    self._failures += 1
                    await self._drop()
                    raise
            return self._client

    async def ask(
        self, call: Callable[[bt.Client], Awaitable[T]], *, seconds: float | None = None, again: bool = True
    ) -> T:
        """Raises Refused, or Setback once the connection has failed on every try."""
        for _ in range(TRIES if again else 1):
            client = None
            try:
                client = await self._connected()
                async with asyncio.timeout(None if seconds == math.inf else seconds or self.patience):
                    result = await call(client)
            except _LOST as error:
                cause = str(error).replace(self.endpoint, host_of(self.endpoint)) or "it gave no answer in time"
                if client is not None and client is self._client:
                    log.warning("Connecting to the chain again: %s", cause)
                    self._failures += 1
                    await self._drop()
            except bt.BittensorError as error:
                raise Refused(error) from error
            else:
                self._failures = 0
                return result
        raise Setback(f"the connection to the chain failed: {cause}")
