"""The loopback server that all of a devnet's processes share as their chain."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed

from template.chain.keys import verify
from template.chain.local import queries
from template.chain.local.ledger import Ledger, Rejected
from template.chain.local.substrate import SCHEME

MIN_BLOCK_SECONDS = 0.005


class LocalChain:
    """Makes a block when its block time runs out, or as soon as every connected client is waiting for one.

    A run is therefore quick on a fast machine, and a slow machine still gets each phase's full time.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._steady = False
        self.endpoint = ""
        self.quorum = 1  # blocks do not hurry until this many clients have connected
        self.hurries = True
        self.on_block: list[Callable[[bool], None]] = []  # told whether it had calls, before any client hears of it
        self.clients: set[ServerConnection] = set()
        self._silenced: set[ServerConnection] = set()
        self._stalled_until = 0.0
        self._waiting: set[ServerConnection] = set()
        self._all_waiting = asyncio.Event()
        self._next_block = asyncio.Event()
        self._pool: list[tuple[dict[str, Any], asyncio.Future[tuple[int, str | None]]]] = []

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["LocalChain"]:
        # Browsers send an Origin header and SDK clients do not, which keeps web pages out.
        async with serve(self._session, "127.0.0.1", 0, origins=[None], ping_interval=None, compression=None) as server:
            self.endpoint = f"{SCHEME}127.0.0.1:{next(iter(server.sockets)).getsockname()[1]}"
            clock = asyncio.create_task(self._keep_time())
            try:
                yield self
            finally:
                clock.cancel()

    def make_block(self) -> None:
        self.ledger.open_block()
        pool = self._pool
        self._pool = []
        for extrinsic, outcome in pool:
            error = None
            try:
                self.ledger.dispatch(**extrinsic)
            except (Rejected, KeyError, TypeError) as rejection:
                error = str(rejection)
            outcome.set_result((self.ledger.head, error))
        self.ledger.close_block()
        for listener in self.on_block:
            listener(bool(pool))
        self._waiting.clear()
        self._all_waiting.clear()
        self._next_block.set()
        self._next_block = asyncio.Event()

    def expect_clients(self, count: int) -> None:
        """Blocks take their full time until that many have connected."""
        self.quorum = count

    def allow_hurrying(self, allowed: bool) -> None:
        self.hurries = allowed

    def keep_steady(self) -> None:
        """Never hurry again. Then the chain waits for no one, as a live one does."""
        self._steady = True
        self._all_waiting.clear()

    def stall(self, seconds: float) -> None:
        """Make no block for a while. The connections that are open stay open, and are never answered again."""
        self._silenced = set(self.clients)
        self._stalled_until = time.monotonic() + seconds

    async def _keep_time(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.ledger.rules.block_time):
                    await self._all_waiting.wait()
            await asyncio.sleep(max(MIN_BLOCK_SECONDS, self._stalled_until - time.monotonic()))
            self.make_block()

    def _hurry_if_idle(self) -> None:
        if len(self.clients) >= self.quorum:
            self.quorum = 1
            if self.hurries and not self._steady and self._waiting >= self.clients:
                self._all_waiting.set()

    async def _idle_until(self, client: ServerConnection, done: Callable[[], bool]) -> None:
        while not done():
            self._waiting |= {client} - self._silenced
            self._hurry_if_idle()
            await self._next_block.wait()

    async def _session(self, client: ServerConnection) -> None:
        self.clients.add(client)
        answers: set[asyncio.Task[None]] = set()
        try:
            with suppress(ConnectionClosed):
                async for text in client:
                    answers.add(task := asyncio.create_task(self._answer(client, json.loads(text))))
                    task.add_done_callback(answers.discard)
        finally:
            for task in answers:
                task.cancel()
            self.clients.discard(client)
            self._hurry_if_idle()

    async def _answer(self, client: ServerConnection, request: dict[str, Any]) -> None:
        try:
            reply = {"result": await self._call(client, request["method"], *request["params"])}
        except Rejected as rejection:
            reply = {"error": str(rejection)}
        with suppress(ConnectionClosed):
            if client not in self._silenced:
                await client.send(json.dumps({"id": request["id"], **reply}))

    async def _call(self, client: ServerConnection, method: str, *params: Any) -> Any:
        ledger = self.ledger
        match method:
            case "height":  # once it is past `after`
                after, finalized = params

                def height() -> int:
                    return ledger.finalized if finalized else ledger.head

                await self._idle_until(client, lambda: height() > after)
                return height()
            case "block_time":
                return ledger.rules.block_time
            case "block_hash":
                return ledger.hash_of(*params)
            case "nonce":
                return ledger.nonces.get(params[0], 0) + sum(call["signer"] == params[0] for call, _ in self._pool)
            case "submit":
                return await self._submit(client, *params)
            case "query" | "query_map" | "runtime_call" | "get_block":
                return getattr(queries, method)(ledger, *params)
        raise Rejected(f"MethodNotFound: {method}")

    async def _submit(self, client: ServerConnection, payload: str, signature: str, finalize: bool) -> str:
        extrinsic = json.loads(payload)
        if not verify(extrinsic["signer"], payload.encode(), bytes.fromhex(signature)):
            raise Rejected("BadProof: the signature does not match")
        outcome: asyncio.Future[tuple[int, str | None]] = asyncio.get_running_loop().create_future()
        self._pool.append((extrinsic, outcome))
        await self._idle_until(client, outcome.done)
        block, error = outcome.result()
        if error:
            raise Rejected(error)
        await self._idle_until(client, lambda: not finalize or self.ledger.finalized >= block)
        return self.ledger.hash_of(block)
