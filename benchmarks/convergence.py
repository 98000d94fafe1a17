"""How much of the gap between one machine and exact data parallelism a swarm closes."""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.codecs import with_codec
from benchmarks.learners import WORKERS, Metered
from template.averaging.parts import Layout
from template.averaging.state import State
from template.data.dataset import Dataset
from template.data.finding import find_data
from template.incentive.screen import checked_norm
from template.spec import Spec
from template.training.job import Job, train
from template.training.learner import Learner


@dataclass(frozen=True)
class Outcome:
    """How one run of one method ended."""

    loss: float
    sent: float  # bytes, by one node over the run


def _held_out(learner: Learner, dataset: Dataset) -> float:
    return learner.losses(dataset.held_out(dataset.index.validation)).mean


def swarm_rounds(learner: Learner, dataset: Dataset, miners: int, rounds: int) -> tuple[State, float]:
    """The miners' own training, codecs, average and outer step, with every update merged at one norm.

    Returns the state, and the bytes that one miner sent.
    """
    spec = learner.spec
    layout = Layout(spec.codec, learner.size)
    state = State.at_rest(layout, learner.weights())
    sent = 0.0
    for number in range(rounds):
        layout = layout.at(number)
        jobs = (
            Job(learner, dataset, state.weights, number, number, str(spec.seed), str(miner), spec.inner.batch)
            for miner in range(miners)
        )
        updates = [layout.encode_update(train(job).delta) for job in jobs]
        norms = [checked_norm(update, layout, spec.inner) for update in updates]
        scales = [norms[0] / norm / miners for norm in norms]
        averaged = [layout.reduce(index, parts, scales) for index, parts in enumerate(zip(*updates, strict=True))]
        state = state.step(averaged, spec.outer, number)
        # A miner sends its whole update to the validator, the others' shares of it, and its share of the average.
        update_size = sum(map(len, updates[0]))
        average_size = sum(map(len, averaged))
        sent += update_size + (update_size + average_size) * (miners - 1) / miners
    return state, sent


def swarm(spec: Spec, dataset: Dataset, miners: int) -> Outcome:
    state, sent = swarm_rounds(learner := Metered(spec, dataset), dataset, miners, spec.rounds)
    learner.load(state.weights)
    return Outcome(_held_out(learner, dataset), sent)


def synchronous(spec: Spec, dataset: Dataset, miners: int) -> Outcome:
    """One optimiser, never reset, whose every step takes all the miners' rows: what exact DDP computes."""
    learner = Metered(spec, dataset)
    steps = spec.inner.steps
    batch = spec.inner.batch
    for number in range(spec.rounds):
        streams = [dataset.stream(spec, str(spec.seed), str(miner), number) for miner in range(miners)]
        for step in range(steps):
            ids = [row for stream in streams for row in stream[step * batch : (step + 1) * batch]]
            learner.step(dataset.rows(ids), number * steps + step)
    ring = 2 * (miners - 1) / miners * 4 * learner.size  # an fp32 ring all-reduce
    return Outcome(_held_out(learner, dataset), ring * steps * spec.rounds)


@dataclass(frozen=True)
class Tuned:
    """A baseline's recipe, with how it did."""

    spec: Spec
    method: Callable[[Spec], Outcome]
    outcome: Outcome


def tune(name: str, spec: Spec, method: Callable[[Spec], Outcome]) -> Tuned:
    """Walk each knob in turn, in whichever direction lowers the loss, until it stops falling."""
    knobs: list[Callable[[Spec, int], Spec]] = [
        lambda s, way: s.changed(inner={"lr": min(1, s.inner.lr * 1.5**way)}),
        lambda s, way: s.changed(inner={"momentum": max(0, 1 - (1 - s.inner.momentum) * 2**way)}),
        lambda s, way: s.changed(inner={"weight_decay": min(1, s.inner.weight_decay * 3**way)}),
    ]

    def attempt(candidate: Spec) -> Tuned:
        outcome = method(candidate)
        inner = candidate.inner
        recipe = f"rate {inner.lr:.3g}, momentum {inner.momentum:.3g}, decay {inner.weight_decay:.3g}"
        print(f"{name}: {recipe}: {outcome.loss:.4f}", file=sys.stderr)
        return Tuned(candidate, method, outcome)

    best = attempt(spec)
    for knob in knobs:
        start = best
        for way in (-1, 1):
            while (moved := knob(best.spec, way)) != best.spec:
                if not (trial := attempt(moved)).outcome.loss < best.outcome.loss:
                    break
                best = trial
            if best is not start:
                break
    return best


def compare(spec: Spec, data: Path | None, seeds: Sequence[int], miners: int, codecs: Sequence[str]) -> dict[str, Any]:
    """The baselines are tuned on the first seed. The swarm runs the spec as it is, or with each of `codecs`."""
    began = time.monotonic()
    specs = {name: with_codec(spec, name) for name in codecs} or {spec.codec.update.name: spec}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WORKERS) as pool:
        dataset = Dataset.open(find_data(spec, data, Path(scratch, "data")))
        first = spec.changed(seed=seeds[0])

        def baseline(name: str, starts: Sequence[Callable[[Spec], Outcome]]) -> tuple[Tuned, list[Outcome]]:
            best = min((tune(name, first, method) for method in starts), key=lambda tuned: tuned.outcome.loss)
            return best, [best.outcome, *(best.method(best.spec.changed(seed=seed)) for seed in seeds[1:])]

        ddp = pool.submit(baseline, "ddp", [partial(synchronous, dataset=dataset, miners=miners)])
        solo = pool.submit(baseline, "solo", [partial(synchronous, dataset=dataset, miners=1)])
        jobs = {
            name: [pool.submit(swarm, each.changed(seed=seed), dataset, miners) for seed in seeds]
            for name, each in specs.items()
        }
        by_codec = {name: [job.result() for job in own] for name, own in jobs.items()}
        swarms = next(iter(by_codec.values()))
        outcomes = {"solo": solo.result()[1], "swarm": swarms, "ddp": ddp.result()[1]}
    losses = {name: [outcome.loss for outcome in found] for name, found in outcomes.items()}
    mean = {name: fmean(found) for name, found in losses.items()}

    def figures(found: Sequence[Outcome]) -> dict[str, float]:
        loss = fmean(outcome.loss for outcome in found)
        sent = found[0].sent / outcomes["ddp"][0].sent
        return {
            "swarm": loss,
            "gap_closed": (mean["solo"] - loss) / (mean["solo"] - mean["ddp"]),
            "traffic_ratio": sent,
        }

    return {
        **mean | figures(swarms),
        "by_codec": {name: figures(found) for name, found in by_codec.items()},
        "seeds": list(seeds),
        "by_seed": losses,
        "tuned": {
            name: found.result()[0].spec.inner.model_dump(include={"lr", "momentum", "weight_decay"})
            for name, found in (("solo", solo), ("ddp", ddp))
        },
        "seconds": round(time.monotonic() - began),
    }
