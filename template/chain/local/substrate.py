"""The SDK's `Substrate` protocol, as far as a subnet uses it, over a connection to the local chain."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import bittensor as bt
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidURI, WebSocketException

from template.errors import WaggleError

SCHEME = "devnet://"


class LocalSubstrate:
    """What the SDK talks to in place of a live node: a client of the devnet's chain."""

    _socket: ClientConnection

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.token_symbols: dict[int, str] = {}
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._reader: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        url = self.endpoint.replace(SCHEME, "ws://")
        try:
            self._socket = await connect(url, ping_interval=None, proxy=None, max_size=None, close_timeout=1)
        except (ConnectionRefusedError, ValueError, InvalidURI) as error:
            # A devnet never comes back on the same port, so a neuron must not wait for it.
            raise WaggleError(f"No devnet answers at {self.endpoint}. Start one with: waggle devnet") from error
        except WebSocketException as error:
            raise bt.RpcConnectionError(str(error)) from error
        self._reader = asyncio.create_task(self._read())

    async def close(self) -> None:
        if self._reader is not None:
            await self._socket.close()
            await self._reader

    async def _read(self) -> None:
        with suppress(ConnectionClosed):
            async for text in self._socket:
                reply = json.loads(text)
                if (waiter := self._replies.get(reply["id"])) and not waiter.done():
                    waiter.set_result(reply)
        for waiter in self._replies.values():
            if not waiter.done():
                waiter.set_result({})

    async def _call(self, method: str, *params: Any) -> Any:
        number = next(self._ids)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            await self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
            reply = await self._replies[number]
        except ConnectionClosed:
            reply = {}
        finally:
            del self._replies[number]
        if not reply:
            raise bt.RpcConnectionError("the devnet closed the connection")
        if "error" in reply:
            raise bt.ChainError(reply["error"], name=reply["error"].partition(":")[0])
        return reply["result"]

    async def block_number(self) -> int:
        return int(await self._call("height", -1, False))

    async def finalized_block_number(self) -> int:
        return int(await self._call("height", -1, True))

    async def blocks(self, *, finalized: bool = False) -> AsyncIterator[dict[str, Any]]:
        number = -1
        while True:
            number = await self._call("height", number, finalized)
            yield {"header": {"number": number}}

    async def block_time(self) -> float:
        return float(await self._call("block_time"))

    async def block_hash(self, block: int | None = None) -> str:
        return str(await self._call("block_hash", await self.block_number() if block is None else block))

    async def get_block(self, block_number: int) -> Any:
        return await self._call("get_block", block_number)

    async def query(self, module: str, name: str, params: Any = None, block_hash: str | None = None) -> Any:
        return await self._call("query", name, params, block_hash)

    async def query_map(self, module: str, name: str, params: Any = None, block_hash: str | None = None) -> Any:
        # TokenSymbol is refused too, which keeps the SDK from caching this chain's symbols in the user's home.
        return await self._call("query_map", name, params, block_hash)

    async def runtime_call(self, api: str, name: str, params: Any, block_hash: str | None = None) -> Any:
        return await self._call("runtime_call", name, params, block_hash)

    async def compose(self, call: Any) -> Any:
        return call

    async def estimate_fee(self, call: Any, keypair: Any) -> bt.Balance:
        return bt.Balance.from_rao(0)

    async def submit(self, call: Any, keypair: Any, *, wait_for_finalization: bool = True, **_: Any) -> Any:
        module, function, params = call
        signer = keypair.ss58_address
        nonce = await self._call("nonce", signer)
        extrinsic = {"signer": signer, "nonce": nonce, "function": f"{module}.{function}", "params": params}
        payload = json.dumps(extrinsic, default=lambda raw: f"0x{raw.hex()}")
        signature = bytes(keypair.sign(payload.encode())).hex()
        try:
            block_hash = await self._call("submit", payload, signature, wait_for_finalization)
        except bt.ChainError as error:
            return bt.ExtrinsicResult(success=False, message=error.message, error=error)
        return bt.ExtrinsicResult(success=True, block_hash=block_hash)
