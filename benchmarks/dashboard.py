"""How the dashboard of a long run of many miners serves a crowd, in a process of its own."""

import asyncio
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import aiohttp

from template.public.dashboard import Dashboard
from template.public.lookout import Lookout
from tests.public.made_up import fill, made_up_subnet

VISITORS = 50
LOOK_SECONDS = 2  # between two looks, each of which makes every page anew
FIRST_PAGE = ("", "style.css", "live.js", "plotly.min.js", "charts.js")
WAVES = 10  # of visitors to miners' pages


async def _serve(folder: Path, miners: int, rounds: int) -> None:
    """Says its address, and then the seconds of each look and its peak memory. The chain's answers are made up."""
    look = made_up_subnet(miners, rounds, 2 * rounds)
    board = Dashboard(lookout := Lookout(folder, 1, LOOK_SECONDS))
    async with board.serving("127.0.0.1", 0) as address:
        print(address, flush=True)
        while True:
            began = time.monotonic()
            await asyncio.to_thread(lookout.take, *look, None)
            await board.redraw()
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            print(json.dumps([time.monotonic() - began, peak_mb]), flush=True)
            await asyncio.sleep(LOOK_SECONDS)


async def _visit(address: str, names: tuple[str, ...]) -> tuple[float, int]:
    """With a new connection and an empty cache. Returns the seconds, and the bytes that came."""
    began = time.monotonic()
    size = 0
    async with aiohttp.ClientSession(raise_for_status=True, auto_decompress=False) as session:
        for name in names:
            async with session.get(address + name) as reply:
                size += len(await reply.read())
    return time.monotonic() - began, size


async def _slowest(address: str, visits: list[tuple[str, ...]]) -> tuple[float, int]:
    return max(await asyncio.gather(*(_visit(address, names) for names in visits)))


async def _crowd(folder: Path, miners: int, rounds: int) -> dict[str, float]:
    words = ["-m", __name__, str(folder), str(miners), str(rounds)]
    server = await asyncio.create_subprocess_exec(sys.executable, *words, stdout=asyncio.subprocess.PIPE)
    assert server.stdout is not None
    try:
        address = (await server.stdout.readline()).decode().strip()
        quiet, _ = json.loads(await server.stdout.readline())
        first, size = await _slowest(address, [FIRST_PAGE] * VISITORS)
        uids = [[2 + (wave * VISITORS + at) % miners for at in range(VISITORS)] for wave in range(WAVES)]
        waves = [await _slowest(address, [(f"miners/{uid}",) for uid in wave]) for wave in uids]
        await asyncio.sleep(2 * LOOK_SECONDS)
    finally:
        server.terminate()
    looks = [json.loads(line) for line in (await server.communicate())[0].splitlines()]
    return {
        "first_page_seconds": first,
        "first_page_mb": size / 1e6,
        "miner_seconds": max(waves)[0],
        "quiet_look_seconds": quiet,
        "look_seconds": max(seconds for seconds, _ in looks),
        "peak_mb": looks[-1][1],
    }


def measure(folder: Path, miners: int, rounds: int) -> dict[str, Any]:
    began = time.monotonic()
    lookout = Lookout(folder, 1, LOOK_SECONDS)
    lookout.take(*made_up_subnet(miners, rounds, 2 * rounds), None)
    assert lookout.status is not None
    fill(lookout.database, str(lookout.status.run), miners, rounds)
    filled = {"fill_seconds": time.monotonic() - began}
    disk_mb = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    return asyncio.run(_crowd(folder, miners, rounds)) | filled | {"disk_mb": disk_mb}


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), *map(int, sys.argv[2:])))
