"""Where a job's tasks run: on this machine's cores, or on a Ray cluster."""

import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, TypeVar

import loky
import psutil

from template.errors import Setback, WaggleError, first_line

AHEAD = 16  # tasks in hand for each worker, so that one long task leaves no other worker idle
T = TypeVar("T")

Task = Callable[[], T]
Submit = Callable[[Task[Any]], Task[Any]]  # starts a task, and returns what waits for its result
Pool = AbstractContextManager[tuple[Submit, int]]  # with its number of workers


def _on_one_core(task: Task[T]) -> T:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return task()


def _follow(parent: int) -> None:
    """A worker leaves an interrupt to its parent, and ends if that is killed."""

    def watch() -> None:
        try:
            psutil.Process(parent).wait()
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def local_pool(workers: int | None) -> Iterator[tuple[Submit, int]]:
    """loky does not import the caller's script again, so a program needs no `__main__` guard."""
    workers = workers or loky.cpu_count()
    pool = loky.ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),))
    try:
        yield (lambda task: pool.submit(_on_one_core, task).result), workers
    except BrokenExecutor as error:
        raise Setback("A worker was killed, perhaps for its memory. Run it again, with fewer --workers.") from error
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def ray_pool(address: str) -> Iterator[tuple[Submit, int]]:
    """Ray runs a task again if its node is lost."""
    try:
        import ray
    except ImportError as error:
        raise WaggleError('--cluster needs Ray. In the checkout, run: pip install -e ".[ray]"') from error

    def result(reference: Any) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def submit(task: Task[Any]) -> Task[Any]:
        reference = remote.remote(task)
        return lambda: result(reference)

    try:
        with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
            remote = ray.remote(num_cpus=1)(_on_one_core)
            yield submit, max(1, int(ray.cluster_resources().get("CPU", 1)))
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise Setback(
            f"The Ray cluster at {address} failed: {first_line(error)} Check it with `ray status`."
        ) from error


class Engine:
    """It starts its pool only when there is more than one task to run."""

    def __init__(self, pool: Pool, stack: ExitStack) -> None:
        self._pool = pool
        self._stack = stack
        self._started: tuple[Submit, int] | None = None

    def start(self) -> tuple[Submit, int]:
        self._started = self._started or self._stack.enter_context(self._pool)
        return self._started

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[T]:
        """Their results, in order."""
        left = iter(tasks)
        first = list(islice(left, 2))
        if len(first) < 2 and self._started is None:
            yield from (task() for task in first)
            return
        submit, workers = self.start()
        waiting: deque[Task[T]] = deque()
        for task in chain(first, left):
            waiting.append(submit(task))
            if len(waiting) > AHEAD * workers:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()
