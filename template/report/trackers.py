"""Weights & Biases and TensorBoard, each on a thread of its own, so that neither can fail or delay a round."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from template.errors import WaggleError
from template.settings import Tracking

WAITING = 1000  # rounds
CLOSING_SECONDS = 20
BOARD_ROUNDS = 2000
BOARD_SUFFIX = ".waggle"  # no file without it is ever removed
log = logging.getLogger(__name__)

Write = Callable[[int, Mapping[str, float]], None]


@contextmanager
def _wandb(folder: Path, settings: Tracking) -> Iterator[Write]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # Only the figures leave the machine: no console output, command line or code.
    quiet = wandb.Settings(silent=True, console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True)
    mode: Literal["offline", "online"] = "offline" if settings.wandb_offline else "online"
    run = wandb.init(project=settings.wandb_project, name=settings.wandb_name, dir=folder, mode=mode, settings=quiet)
    with run:
        yield lambda number, figures: run.log(dict(figures), step=number, commit=True)


class _Board:
    """TensorBoard's files: a new one every BOARD_ROUNDS, and then the oldest go that are over the bound."""

    def __init__(self, folder: Path, keep_bytes: int) -> None:
        self._folder = folder
        self._keep_bytes = keep_bytes
        self._rounds = 0
        self._writer = self._new_file()

    def _new_file(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        kept = 0
        for path in sorted(self._folder.glob(f"*{BOARD_SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns):
            kept += path.stat().st_size
            if kept > self._keep_bytes:
                path.unlink()
                log.info("Removed %s, to keep TensorBoard's files within --logging.keep_mb", path)
        return SummaryWriter(str(self._folder), filename_suffix=BOARD_SUFFIX)

    def write(self, number: int, figures: Mapping[str, float]) -> None:
        if self._rounds and not self._rounds % BOARD_ROUNDS:
            self.close()
            self._writer = self._new_file()
        self._rounds += 1
        for name, value in figures.items():
            self._writer.add_scalar(name, value, number)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


@contextmanager
def _tensorboard(folder: Path, settings: Tracking) -> Iterator[Write]:
    with closing(_Board(Path(str(settings.tensorboard_dir)), settings.keep_logs_mb << 20)) as board:
        yield board.write


class Tracker:
    """A service that is sent each round's figures."""

    def __init__(self, name: str, session: AbstractContextManager[Write]) -> None:
        self._rounds: queue.Queue[tuple[int, Mapping[str, float]] | None] = queue.Queue(WAITING)
        self._thread = threading.Thread(target=self._work, args=(name, session), daemon=True)
        self._thread.start()

    def _work(self, name: str, session: AbstractContextManager[Write]) -> None:
        try:
            with session as write:
                while (round_ := self._rounds.get()) is not None:
                    write(*round_)
        except Exception as error:  # noqa: BLE001 - whatever a tracker raises, the neuron goes on
            log.error("Going on without %s: %s: %s", name, type(error).__name__, error)

    def send(self, number: int, figures: Mapping[str, float]) -> None:
        with suppress(queue.Full):
            self._rounds.put_nowait((number, figures))

    def close(self) -> None:
        with suppress(queue.Full):
            self._rounds.put_nowait(None)
        self._thread.join(CLOSING_SECONDS)


@contextmanager
def start_trackers(folder: Path, settings: Tracking) -> Iterator[list[Tracker]]:
    wanted = {"wandb": settings.wandb_project and not settings.wandb_off, "tensorboard": settings.tensorboard_dir}
    sessions = {name: open_ for name, open_ in (("wandb", _wandb), ("tensorboard", _tensorboard)) if wanted[name]}
    for name in (name for name in sessions if find_spec(name) is None):
        raise WaggleError(f"{name} is not installed. In Waggle's folder, run: pip install '.[{name}]'")
    trackers = [Tracker(name, open_(folder, settings)) for name, open_ in sessions.items()]
    try:
        yield trackers
    finally:
        for tracker in trackers:
            tracker.close()
