"""How long the dashboard takes with a long run of many miners, against a short one."""

import asyncio
import random
import time
from pathlib import Path
from typing import Any

import aiohttp

from template.consensus import Calendar, Claim
from template.metagraph import Metagraph, Neuron
from template.protocol import NO_DIGEST, Charter, Commitment, Kind, Receipt, Report, RoundFigures, Seal, Verdict
from template.public.dashboard import Dashboard
from template.public.lookout import Sealed, Terms, Told
from template.public.memory import Memory
from template.public.status import Sight, status_of
from template.spec import load_spec

HOTKEY = "5" * 48
PEER_ID = "12D3KooWBagAP7T5tePgafewK6QYJELuHCn3zB1HPR2rmvpzLh9V"
TERMS = Terms(block_time=12, tempo=360, immunity=4096, seats=256)
SHORT_RUN = 200  # rounds
VISITS = 200


def _receipts(run: str, number: int, miners: int) -> list[Receipt]:
    choose = random.Random(number)
    fields: dict[str, Any] = {"signer": HOTKEY, "hotkey": HOTKEY, "run": run, "round": number, "registered_at": 0}
    fields |= {"peer_id": None, "verdict": Verdict.MERGED, "mean_gain": 1.0, "mean_work": 1.0, "proven": True}
    reason = "it lowered the loss; paid for 1.00 of a stock miner's compute and 1.00 of the usual gain"
    return [Receipt(uid=2 + at, reason=reason, weight=2 * choose.random() / miners, **fields) for at in range(miners)]


def made_up_subnet(memory: Memory, miners: int, rounds: int) -> tuple[Metagraph, Terms, Sight]:
    """As the dashboard would have remembered it, had it watched from the start."""
    spec = load_spec("demo").changed(rounds=2 * rounds, data={"corpus": None, "digest": NO_DIGEST})
    charter = Charter(signer=HOTKEY, netuid=1, spec=spec)
    run = charter.run
    figures = [
        RoundFigures(round=n, time=360 * n, loss=1 + 4 / n**0.3, merged=miners, tokens=8192 * miners)
        for n in range(1, rounds + 1)
    ]
    memory.add_rounds(run, figures)
    for number in range(1, rounds + 1):
        memory.add_receipts(receipts := _receipts(run, number, miners))
    states = {"parent": NO_DIGEST, "state_before": NO_DIGEST, "state_after": NO_DIGEST}
    seal = Seal(signer=HOTKEY, run=run, charter=run, start_block=0, round=rounds, steps=rounds, **states)
    commitment = Commitment(Kind.SEAL, rounds, PEER_ID, seal.digest)
    validator = Neuron(1, "validator", stake=5000, permit=True, commitment=commitment.encode())
    others = [Neuron(r.uid, f"miner {r.uid}", incentive=r.weight, emission=150 * r.weight) for r in receipts]
    metagraph = Metagraph(Calendar(spec.timing, 0).round(rounds).end, HOTKEY, (Neuron(0, HOTKEY), validator, *others))
    reports = {1: Report(seal=seal.digest, round=rounds)}
    return (
        metagraph,
        TERMS,
        Sight(Sealed(Claim(validator, commitment), seal, charter), None, Told(figures), reports, receipts),
    )


async def _timings(folder: Path, miners: int, rounds: int) -> dict[str, float]:
    memory = Memory(folder)
    status = status_of(1, *made_up_subnet(memory, miners, rounds))
    board = Dashboard(memory)
    began = time.monotonic()
    await board.show(status)
    found = {"draw_seconds": time.monotonic() - began}
    async with board.serving("127.0.0.1", 0) as address, aiohttp.ClientSession(raise_for_status=True) as session:
        began = time.monotonic()
        for _ in range(VISITS):
            async with session.get(address) as reply:
                await reply.read()
        found |= {"visit_seconds": (time.monotonic() - began) / VISITS, "page_kb": (reply.content_length or 0) / 1e3}
        began = time.monotonic()
        async with session.get(f"{address}miners/2") as reply:
            await reply.read()
        found["miner_seconds"] = time.monotonic() - began
    return found | {"disk_mb": sum(path.stat().st_size for path in folder.iterdir()) / 1e6}


def measure(folder: Path, miners: int, rounds: int) -> dict[str, Any]:
    asyncio.run(_timings(folder / "warm", miners, 2))
    short, long = (asyncio.run(_timings(folder / str(n), miners, n)) for n in (SHORT_RUN, max(SHORT_RUN + 1, rounds)))
    return long | {
        f"{name}_growth": long[f"{name}_seconds"] / short[f"{name}_seconds"] for name in ("draw", "visit", "miner")
    }
