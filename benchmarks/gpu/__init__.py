"""The `pretrain-1b` recipe on one device, from the first row to the sealed step.

It imports neither bittensor nor hivemind, and downloads nothing.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.gpu import drift, screening, speed, storage, sync
from benchmarks.gpu.counts import graph_breaks, on_the_simulated_device
from benchmarks.gpu.subject import CUT_DOWN, FULL, TOY, Subject
from template.training.devices import device_name, pick_device


def measure(name: str, peak_tflops: float | None = None, toy: bool = False) -> dict[str, Any]:
    device = pick_device(name)
    began = time.monotonic()
    small = TOY if toy else CUT_DOWN
    size = small if toy or device.type == "cpu" else FULL
    figures: dict[str, Any] = {"device": device_name(device)}

    def note(found: dict[str, Any]) -> None:
        figures.update(found)
        print(f"{time.monotonic() - began:.0f} s: {found}", file=sys.stderr)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # the simulated device gets a process
        counting = pool.submit(on_the_simulated_device, TOY)  # no count depends on the size
        note({"graph_breaks": graph_breaks(TOY)} | counting.result())
    subject = Subject.open(size, name)
    note(subject.choices())
    ours = speed.of_waggle(subject, peak_tflops)
    note(ours.figures)
    for key in ("host_waits", "graph_breaks"):  # a GPU's own count, where that is the higher
        figures[key] = max(figures[key], figures.pop(f"{key}_on_device"))
    early = drift.stage(subject, drift.EARLY)
    note(screening.measure(subject, early))
    note(sync.measure(subject, early))
    stages = drift.of_subject(subject, early)
    dataset = subject.dataset
    spec = subject.spec
    micro_batch = subject.learner.micro_batch
    del subject, early  # what follows needs the device's memory
    note(speed.against_transformers(spec, dataset, device, micro_batch, ours))
    note(drift.summary(stages | drift.of_a_whole_run(name, toy)))
    note(storage.measure(small))
    return figures | {"seconds": round(time.monotonic() - began)}
