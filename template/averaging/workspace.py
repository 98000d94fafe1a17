"""Where a node averages and steps: on its accelerator, for as long as that works, or else on the CPU."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from template.errors import first_line

CPU = torch.device("cpu")
T = TypeVar("T")
log = logging.getLogger(__name__)


class Workspace:
    """Both give the same bytes, so it can change over at any moment. Safe to use from several threads."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device
        self.gave_way = False
        # On a stream of its own, a copy does not wait behind the steps of a miner that is training ahead.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def attempt(self, work: Callable[[torch.device], T]) -> T:
        """Do `work` on the device, which has finished it on return. If that fails, it and all later go to the CPU."""
        if (device := self.device) != CPU:
            try:
                with self._on_stream():
                    return work(device)
            except RuntimeError as error:
                self.give_way(first_line(error))
        return work(CPU)

    def give_way(self, cause: str) -> None:
        if self.device != CPU:
            log.warning("Averaging and stepping on the CPU from now on, as %s failed at it: %s", self.device, cause)
            self.gave_way = True
        self.device = CPU

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
