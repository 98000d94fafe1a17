"""An object in a process of its own, and what that process and its children have used."""

import asyncio
import multiprocessing
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Self

import psutil
import torch
import uvloop

SAMPLE = slice(None, None, 997)  # the values on which an average is checked
_here: dict[str, Any] = {}


def raw_update(uid: int, size: int) -> torch.Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(uid)).mul_(1e-3)


def _start() -> None:
    """Before hivemind is imported: it takes forking for granted, and its locks would outlive a killed worker."""
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)


def _make(kind: Callable[..., object], args: tuple[Any, ...]) -> None:
    _here["object"] = kind(*args)


def _call(method: str, args: tuple[Any, ...]) -> Any:
    if not asyncio.iscoroutine(result := getattr(_here["object"], method)(*args)):
        return result
    if "loop" not in _here:  # it goes on between calls, to serve the other workers
        threading.Thread(target=_here.setdefault("loop", uvloop.new_event_loop()).run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(result, _here["loop"]).result()


class Worker:
    """An object in a process of its own, whose methods can be awaited."""

    def __init__(self, kind: Callable[..., object], *args: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
        self._made = self._pool.submit(_make, kind, args)
        self._process = psutil.Process(next(iter(self._pool._processes)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    async def call(self, method: str, *args: Any) -> Any:
        await asyncio.wrap_future(self._made)
        return await asyncio.wrap_future(self._pool.submit(_call, method, args))

    @property
    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    @property
    def daemons(self) -> list[psutil.Process]:
        return [process for process in self.processes if process.name() == "p2pd"]

    def kill(self) -> None:
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._pool.shutdown()


def cpu_seconds(workers: Iterable[Worker]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for worker in workers for process in worker.processes))


def peak_memory(pid: int | None = None) -> int:
    """That process's or this one's, in bytes."""
    with open(f"/proc/{pid or 'self'}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def written_bytes(process: psutil.Process) -> int:
    return int(process.io_counters().write_chars)
