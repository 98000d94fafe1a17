"""`waggle dashboard`: it looks at the subnet now and then, and serves pages that were drawn from the last look."""

import asyncio
import gzip
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files
from typing import Self

from aiohttp import web
from pydantic import TypeAdapter

from template.errors import WaggleError
from template.protocol import digest_of
from template.public import pages
from template.public.lookout import Lookout
from template.public.status import MinerStatus, SubnetStatus
from template.report.charts import scripts

AGE_HEADER = "X-Seconds-Old"  # of what a page shows, by this machine's clock
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Page:
    """Ready to send, so that a visitor costs next to nothing."""

    packed: bytes
    tag: str
    kind: str

    @classmethod
    def of(cls, body: bytes, kind: str = "text/html") -> Self:
        level = 1 if kind == "text/html" else 6  # a visitor may be waiting for a page, and the rest is packed once
        return cls(gzip.compress(body, level), f'W/"{digest_of(body)[:24]}"', kind)

    def answer(self, request: web.Request, status: int = 200) -> web.Response:
        headers = HEADERS | {"ETag": self.tag}
        if status == 200 and request.headers.get("If-None-Match") == self.tag:
            return web.Response(status=304, headers=headers)
        packs = "gzip" in request.headers.get("Accept-Encoding", "")
        headers |= {"Content-Encoding": "gzip"} if packs else {}
        body = self.packed if packs else gzip.decompress(self.packed)
        return web.Response(status=status, body=body, headers=headers, content_type=self.kind, charset="utf-8")


def _assets() -> dict[str, Page]:
    code = scripts() | {"live.js": (files("template.public") / "pages" / "live.js").read_bytes()}
    style = Page.of((files("template.report") / "style.css").read_bytes(), "text/css")
    return {name: Page.of(body, "text/javascript") for name, body in code.items()} | {"style.css": style}


class Dashboard:
    """No visitor makes it ask the subnet anything, and each miner's page is drawn at most once for a look.

    Those pages are drawn in a thread of their own, so a look never waits in line behind them.
    """

    def __init__(self, lookout: Lookout) -> None:
        self._lookout = lookout
        self._for_visitors = ThreadPoolExecutor(1)
        self._view = pages.View.of(lookout)
        self._pages = _assets() | self._draw(self._view)
        self._miners: dict[int, asyncio.Future[Page]] = {}
        self.has_looked = asyncio.Event()

    def _draw(self, view: pages.View) -> dict[str, Page]:
        return {
            "": Page.of(pages.overview(view, self._lookout).encode()),
            "status.json": Page.of(TypeAdapter(SubnetStatus | None).dump_json(view.status), "application/json"),
        }

    async def redraw(self) -> None:
        view = pages.View.of(self._lookout)
        self._pages |= await asyncio.to_thread(self._draw, view)
        self._view = view
        self._miners = {}

    async def follow(self, endpoint: str) -> None:
        """Look again and again. A failure's cause goes only to the log: it may name the owner's endpoint."""
        while True:
            try:
                await self._lookout.look(endpoint)
            except (WaggleError, OSError) as error:
                log.warning("Could not look at the subnet: %s", error)
            await self.redraw()
            self.has_looked.set()
            await asyncio.sleep(self._lookout.seconds)

    def _missing(self, request: web.Request, words: str) -> web.Response:
        root = "../" * (request.rel_url.raw_path.count("/") - 1)
        return Page.of(pages.missing(self._view, root, words).encode()).answer(request, 404)

    async def _page(self, request: web.Request) -> web.Response:
        if (page := self._pages.get(request.match_info["name"])) is None:
            return self._missing(request, "There is no page at this address.")
        return page.answer(request)

    def _miner_page(self, view: pages.View, miner: MinerStatus) -> Page:
        return Page.of(pages.miner_page(view, miner, self._lookout.database).encode())

    async def _miner(self, request: web.Request) -> web.Response:
        uid = int(request.match_info["uid"])
        view = self._view
        if view.status is None:
            return self._missing(request, "The subnet has not been read yet.")
        if (miner := next((each for each in view.status.miners if each.uid == uid), None)) is None:
            return self._missing(request, f"No miner has UID {uid}.")
        if uid not in self._miners:
            loop = asyncio.get_running_loop()
            self._miners[uid] = loop.run_in_executor(self._for_visitors, self._miner_page, view, miner)
        return (await asyncio.shield(self._miners[uid])).answer(request)

    async def _tell_the_age(self, request: web.Request, response: web.StreamResponse) -> None:
        if (status := self._view.status) is not None and status.as_of is not None:
            response.headers[AGE_HEADER] = f"{max(0.0, time.time() - status.as_of):.1f}"

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[str]:
        """Serve the pages. Yields their address."""
        app = web.Application(client_max_size=1024)
        app.add_routes([web.get("/miners/{uid:[0-9]{1,5}}", self._miner), web.get("/{name:.*}", self._page)])
        app.on_response_prepare.append(self._tell_the_age)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise WaggleError(
                    f"Cannot listen on {host}, port {port}: {error.strerror}. Set --port or --host."
                ) from error
            yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/"
        finally:
            await runner.cleanup()
            self._for_visitors.shutdown(cancel_futures=True)
