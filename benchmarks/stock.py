"""The peer for the all-reduce: hivemind's own `DecentralizedAverager`, one process tree for each miner."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import hivemind
import numpy as np
import torch
from hivemind.compression import Float16Compression, Uniform8BitQuantization, serialization

from benchmarks.workers import SAMPLE, Worker, cpu_seconds, raw_update, written_bytes
from template.tasks import together

LOOPBACK = {"host_maddrs": ["/ip4/127.0.0.1/tcp/0"], "nat_port_map": False, "auto_nat": False, "use_relay": False}
PATIENCE = 30  # seconds, after a kill
MOST_ERROR = {16: 0.01, 8: 0.1}  # of a right average, by bits


class EightBits(Uniform8BitQuantization):  # type: ignore[misc]
    """hivemind's own 8-bit codec. Its decoder fails on NumPy 2.4, so this one reads the same bytes."""

    def extract(self, packed: Any) -> torch.Tensor:
        levels = np.frombuffer(packed.buffer, np.float32, count=self.n_bins, offset=8)
        places = np.frombuffer(packed.buffer, np.uint8, offset=8 + levels.nbytes)
        return torch.from_numpy(levels[places]).reshape(tuple(packed.size))


class Averager:
    """One miner's side of hivemind's averaging."""

    def __init__(self, uid: int, size: int) -> None:
        self._raw = raw_update(uid, size)

    def join(self, known: list[str], miners: int, bits: int) -> list[str]:
        codec = EightBits() if bits == 8 else Float16Compression()
        if bits == 8:  # a receiver looks its decoder up by name
            serialization._BASE_COMPRESSION_TYPES["UNIFORM_8BIT"] = codec
        dht = hivemind.DHT(known, start=True, startup_timeout=120, **LOOPBACK)
        options = {"target_group_size": miners, "min_group_size": miners, "compression": codec}
        self._averager = hivemind.DecentralizedAverager([self._raw.clone()], dht, prefix="b", start=True, **options)
        return list(map(str, dht.get_visible_maddrs()))

    def reset(self) -> np.ndarray:
        with self._averager.get_tensors() as tensors:
            return np.array(tensors[0].copy_(self._raw)[SAMPLE].numpy())

    def step(self) -> None:
        self._averager.step(timeout=120)

    def sample(self) -> np.ndarray:
        return np.array(
            self._averager._averaged_tensors[0][SAMPLE].numpy()
        )  # its lock may be held by a step that hangs


@dataclass(frozen=True)
class Stock:
    """What hivemind's averager cost, and how close it came."""

    cpu: list[float]
    sent: float
    error: float  # of the average, over its norm
    wrong_rounds: int
    after_kill: dict[str, Any] | None


async def _after_kill(workers: list[Worker], sent: float) -> dict[str, Any]:
    await together(worker.call("reset") for worker in workers)
    *survivors, victim = workers
    (daemon,) = victim.daemons
    steps = [asyncio.create_task(worker.call("step")) for worker in workers]
    halfway = written_bytes(daemon) + sent
    began = time.monotonic()
    while written_bytes(daemon) < halfway and time.monotonic() < began + 120:
        await asyncio.sleep(0.005)
    victim.kill()
    await asyncio.wait(steps, timeout=PATIENCE)
    ended = [worker for worker, step in zip(survivors, steps, strict=False) if step.done()]
    succeeded = sum([step.done() and step.exception() is None for step in steps][:-1])
    for step in steps:
        step.cancel()
    held = np.array(await together(worker.call("sample") for worker in ended))
    differing = float(np.mean(np.ptp(held, axis=0) > 1e-5)) if len(held) > 1 else None  # 1% of a typical value
    return {"report_success": succeeded, "hang": len(survivors) - len(ended), "values_differing": differing}


async def measure_stock(miners: int, size: int, repeats: int, bits: int = 16, *, kill_one: bool = True) -> Stock:
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(Averager, uid + 1, size)) for uid in range(miners)]
        known = await workers[0].call("join", [], miners, bits)
        wrong = 0
        cpu: list[float] = []
        await together(worker.call("join", known, miners, bits) for worker in workers[1:])
        while len(cpu) <= repeats:  # the first opens the connections
            mean = np.mean(await together(worker.call("reset") for worker in workers), axis=0)
            before = cpu_seconds(workers)
            written = written_bytes(daemon := workers[0].daemons[0])
            await together(worker.call("step") for worker in workers)
            spent = cpu_seconds(workers) - before
            sent = (written_bytes(daemon) - written) / 2  # it hands its own process as much as it sends
            held = np.array(await together(worker.call("sample") for worker in workers))
            error = float(np.linalg.norm(held - mean, axis=1).max() / np.linalg.norm(mean))
            if error < MOST_ERROR[bits]:
                cpu.append(spent)
            else:  # now and then it drops the last parts, and reports success
                wrong += 1
                assert wrong <= repeats, "hivemind's average is wrong again and again"
        return Stock(cpu[1:], sent, error, wrong, await _after_kill(workers, sent) if kill_one else None)
