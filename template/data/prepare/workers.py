"""Running a job's tasks, on this machine's cores or on a Ray cluster.

Each task's result is kept, so a job that is started again skips the tasks that are done.
"""

import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any, ClassVar, Generic, TypeVar

import loky
import psutil
from pydantic import TypeAdapter, ValidationError

from template import __version__
from template.data.paths import AnyPath, PathName, remote_errors, stamp_of, write
from template.data.progress import ProgressMeter, Report
from template.errors import Setback, WaggleError, first_line
from template.protocol import digest_of

MOST_WORKERS = 1024
AHEAD = 16  # tasks in hand for each worker, so that one long task leaves no other worker idle
T = TypeVar("T")

Call = Callable[[], T]
Submit = Callable[[Call[Any]], Call[Any]]  # starts a task, and returns what waits for its result
Pool = AbstractContextManager[tuple[Submit, int]]  # with its number of workers

_adapter = cache(TypeAdapter[Any])


def _on_one_core(task: Call[T]) -> T:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return task()


def _end_with_parent(parent: int) -> None:
    """Make this worker ignore an interrupt, which its parent handles, and end if the parent is killed."""

    def watch() -> None:
        try:
            psutil.Process(parent).wait()
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def local_pool(workers: int | None) -> Iterator[tuple[Submit, int]]:
    """Processes on this machine. loky does not import the caller's script again, so that needs no `__main__` guard."""
    workers = workers or loky.cpu_count()
    pool = loky.ProcessPoolExecutor(workers, initializer=_end_with_parent, initargs=(os.getpid(),))
    try:
        yield (lambda task: pool.submit(_on_one_core, task).result), workers
    except BrokenExecutor as error:
        raise Setback("A worker was killed, perhaps for its memory. Run it again, with fewer --workers.") from error
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def ray_pool(address: str) -> Iterator[tuple[Submit, int]]:
    """The cores of a Ray cluster, which runs a task again if its node is lost."""
    try:
        import ray
    except ImportError as error:
        raise WaggleError('--cluster needs Ray. In the checkout, run: pip install -e ".[ray]"') from error

    def result(reference: Any) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def submit(task: Call[Any]) -> Call[Any]:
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
    """Runs calls on a pool, which it starts only when there is more than one call to run."""

    def __init__(self, pool: Pool, stack: ExitStack) -> None:
        self._pool = pool
        self._stack = stack
        self._started: tuple[Submit, int] | None = None

    def start(self) -> tuple[Submit, int]:
        self._started = self._started or self._stack.enter_context(self._pool)
        return self._started

    def run(self, tasks: Iterable[Call[T]]) -> Iterator[T]:
        """Run the calls, and yield their results in order."""
        left = iter(tasks)
        first = list(islice(left, 2))
        if len(first) < 2 and self._started is None:
            yield from (task() for task in first)
            return
        submit, workers = self.start()
        waiting: deque[Call[T]] = deque()
        for task in chain(first, left):
            waiting.append(submit(task))
            if len(waiting) > AHEAD * workers:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()


def key_of(*terms: object) -> str:
    """A name for work that depends on just these terms. It includes the version, so another release starts afresh."""
    return digest_of(repr((__version__, terms)).encode())[:32]


class StageTask(Generic[T]):
    """A task that writes its files, and returns a small result that can be kept as JSON."""

    RESULT: ClassVar[Any]

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def weight(self) -> int:
        """The task's share of its stage's progress."""
        raise NotImplementedError

    def run(self) -> T:
        raise NotImplementedError

    def written(self, result: T) -> Sequence[AnyPath]:
        """The files that go with a result. It is kept only while they are as the task left them."""
        return ()

    def accepts(self, kept: T) -> bool:
        return True


def _run_once(task: StageTask[T], folder: AnyPath) -> tuple[T, int, bool]:
    """Run a task unless its work is kept whole. Returns the result, the task's weight, and whether it was kept."""
    with remote_errors(folder, "use"):
        if not (folder / "begun").exists():
            raise WaggleError(
                f"A worker cannot see {folder}. If it was removed, run this again. "
                "Give a cluster a shared disk or s3://… to work in."
            )
        file = folder / "done" / f"{task.key}.json"
        note = _adapter(tuple[task.RESULT, list[str]])  # type: ignore[name-defined]
        with suppress(FileNotFoundError, ValidationError):
            kept, stamps = note.validate_json(file.read_bytes())
            if stamps == list(map(stamp_of, task.written(kept))) and task.accepts(kept):
                return kept, task.weight, True
        result = task.run()
        write(file, note.dump_json((result, list(map(stamp_of, task.written(result))))))
        return result, task.weight, False


@dataclass(frozen=True)
class StageRunner:
    """Runs a job's stages on one engine, and reports how each goes."""

    engine: Engine
    report: Report

    def run(self, stage: str, tasks: Iterable[StageTask[T]], total: int, folder: AnyPath) -> Iterator[T]:
        """Run one stage's tasks, and yield their results in order. The results are kept in `folder`."""
        write(folder / "begun", b"")
        meter = ProgressMeter(stage, total, self.report)
        for result, weight, earlier in self.engine.run(partial(_run_once, task, folder) for task in tasks):
            meter.add(weight, earlier=earlier)
            yield result


@dataclass(frozen=True)
class Workers:
    """What a job runs on, and where they work. None of it changes the data."""

    count: int | None = None  # of processes; all cores if unset
    cluster: str | None = None  # a Ray cluster's address
    scratch: PathName | None = None

    def engine(self, stack: ExitStack) -> Engine:
        if self.count is not None and not 1 <= self.count <= MOST_WORKERS:
            raise WaggleError(f"workers is {self.count}. Choose from 1 to {MOST_WORKERS}.")
        if self.cluster is None:
            return Engine(local_pool(self.count), stack)
        if self.count is not None:
            raise WaggleError("A cluster uses all its cores. Leave out --workers.")
        engine = Engine(ray_pool(self.cluster), stack)
        engine.start()
        return engine
