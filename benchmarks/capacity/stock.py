"""The run that the capacity benchmark plays, and its miners' updates, which are trained beforehand."""

import sys
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Self

from benchmarks.learners import WORKERS, Metered
from template.averaging.parts import Layout
from template.averaging.state import State
from template.data.dataset import Dataset
from template.spec import Spec, load_spec
from template.storage.checkpoints import About, Checkpoints
from template.training.job import Job, train

WARM_ROUNDS = 20  # of one machine, since work cannot be told on random weights
TIMED = 7  # times

Seat = tuple[int, int]  # a round and a UID


def capacity_spec() -> Spec:
    """Updates are cheap to make and dear to test. The outer rate is tiny, so one from the first state stays good."""
    return load_spec("demo").changed(
        name="capacity",
        inner={"lr": 0.01, "steps": 4, "ramp_steps": 0, "batch": 16, "max_batch": 16},
        schedule={"shape": "constant", "warmup_steps": 0},
        outer={"lr": 1e-3, "momentum": 0.0},
        codec={"update": {"name": "quant", "bits": 8}, "part_size": 8192},
        timing={"train": 6, "reveal": 6, "screen": 15, "reduce": 3},
        scoring={"fresh_rows": 384, "own_rows": 64},
    )


@dataclass(frozen=True)
class BareRate:
    """Seconds on one thread, with nothing else running."""

    gain: float  # one forward pass over the fresh rows
    whole: float  # an update's four forward passes
    reference: float


class Stock:
    """A state some way into training, and honest updates from it."""

    def __init__(self, spec: Spec, dataset: Dataset, state: State) -> None:
        self.spec = spec
        self.dataset = dataset
        self.state = state
        self.updates: dict[Seat, list[bytes]] = {}
        self._learners = [Metered(spec, dataset) for _ in range(WORKERS)]

    @classmethod
    def warmed(cls, spec: Spec, dataset: Dataset) -> Self:
        learner = Metered(load_spec("demo"), dataset)
        for number in range(WARM_ROUNDS):
            train(Job(learner, dataset, learner.weights(), number, number, "warm", "", learner.spec.inner.batch))
        return cls(spec, dataset, State.at_rest(Layout(spec.codec, learner.size), learner.weights()))

    def leave_checkpoint(self, folder: Path) -> None:
        """From which a validator there can start the run."""
        about = About(spec=self.spec.changed(name="warm"), round=0, loss=None, state_hash=self.state.hash)
        Checkpoints(folder).save(about, {"weights": self._learners[0].named(self.state.weights)})

    def _job(self, learner: Metered, number: int, rows_hash: str, hotkey: str) -> Job:
        return Job(learner, self.dataset, self.state.weights, number, 0, rows_hash, hotkey, self.spec.inner.batch)

    def train(self, seats: Iterable[Seat], rows_hashes: Mapping[int, str], hotkeys: Mapping[int, str]) -> None:
        """Each on its own miner's rows for its own round."""
        seats = sorted(seats)
        print(f"training {len(seats)} updates", file=sys.stderr)

        def share(worker: int) -> None:
            for number, uid in seats[worker::WORKERS]:
                update = train(self._job(self._learners[worker], number, rows_hashes[number], hotkeys[uid]))
                self.updates[number, uid] = self.state.layout.at(number).encode_update(update.delta)

        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(share, range(WORKERS)))

    def bare_rate(self) -> BareRate:
        learner = self._learners[0]
        scoring = self.spec.scoring
        fresh, own = (self.dataset.rows(self.dataset.draw(count)) for count in (scoring.fresh_rows, scoring.own_rows))
        works = (
            lambda: learner.losses(fresh),
            lambda: [learner.losses(rows) for rows in (fresh, fresh, own, own)],
            lambda: train(self._job(learner, 0, "", "")),
        )
        timings: list[list[float]] = [[] for _ in works]
        for _ in range(TIMED):
            for work, seconds in zip(works, timings, strict=True):
                began = time.monotonic()
                work()
                seconds.append(time.monotonic() - began)
        return BareRate(*map(median, timings))
