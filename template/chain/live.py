"""The SDK's own transport, with every request passed through a throttle.

One call of the SDK can be fifty requests. Begun anew after each refusal, it might never get through a limit.
"""

from functools import partial
from typing import Any

import bittensor as bt
from bittensor._transport.extrinsics import NonceCache
from bittensor._transport.interface import SubstrateConnection
from bittensor._transport.rpc import RpcSession
from bittensor._transport.runtime import RuntimeManager

from template.chain.throttle import Throttle


class _Session(RpcSession):  # type: ignore[misc]
    def __init__(self, url: str, throttle: Throttle) -> None:
        super().__init__(url)
        self._throttle = throttle

    async def request(self, method: str, params: Any = None) -> Any:
        return await self._throttle.send(partial(super().request, method, params))


class _Transport(SubstrateConnection):  # type: ignore[misc]
    def __init__(self, url: str, throttle: Throttle) -> None:
        super().__init__(url)
        self._session = _Session(url, throttle)
        self._runtimes = RuntimeManager(self._session, ss58_format=self.ss58_format)
        self._nonces = NonceCache(self._session)


class LiveSubstrate(bt.RpcSubstrate):  # type: ignore[misc]
    """One endpoint, with no fallbacks: the operator chose whom to trust."""

    def __init__(self, url: str, throttle: Throttle) -> None:
        super().__init__(url)
        self._throttle = throttle

    def _interface(self, endpoint: str, fallbacks: list[str]) -> Any:
        return _Transport(endpoint, self._throttle)
