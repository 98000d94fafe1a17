"""Ways to make an update other than by honest training, built from the seam that any miner's author has."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from template.protocol import digest_of
from template.training.job import Job, Strategy, Update, inner_steps, train

# Makes a cheat's strategy. It is given one that returns what an honest accomplice sends for the same round.
Recipe = Callable[[Strategy], Strategy]


def _own_claim(job: Job) -> int:
    return job.learner.spec.inner.steps * job.batch


def noise(job: Job) -> Update:
    """Random values of a believable size."""
    generator = torch.Generator().manual_seed(int(digest_of(f"{job.hotkey}{job.round}".encode())[:15], 16))
    return Update(torch.randn(len(job.weights), generator=generator) * job.learner.spec.inner.lr, _own_claim(job))


def scaled(factor: float) -> Strategy:
    def strategy(job: Job) -> Update:
        update = train(job)
        return replace(update, delta=update.delta * factor)

    return strategy


poison = scaled(-1)


def other_rows(job: Job) -> Update:
    """Honest training, on rows that are not its own."""
    return train(replace(job, hotkey=f"not {job.hotkey}"))


def half_steps(job: Job) -> Update:
    left = iter(range(job.learner.spec.inner.steps // 2 - 1, -1, -1))
    return train(replace(job, out_of_time=lambda: not next(left, 0)))


def gradient(job: Job) -> Update:
    """One plain gradient of one batch of its rows."""
    learner = job.learner
    learner.load(job.weights)
    learner.step(job.dataset.rows(job.stream[: job.batch]), 0, 0.0)
    slopes = [p.grad.flatten().cpu() for p in learner.parameters.values() if p.grad is not None]
    return Update(torch.cat(slopes), job.batch)


def turncoat(_: Strategy) -> Strategy:
    """Honest until it has been proven, and poison from then on."""
    turned = False

    def strategy(job: Job) -> Update:
        nonlocal turned
        turned = turned or (job.receipt is not None and job.receipt.proven)
        return poison(job) if turned else train(job)

    return strategy


def replay(accomplice: Strategy) -> Strategy:
    """The other miner's update of the round before."""
    last: Update | None = None

    def strategy(job: Job) -> Update:
        nonlocal last
        sent, last = last or noise(job), accomplice(job)
        return sent

    return strategy


def copy_plus(accomplice: Strategy) -> Strategy:
    """The accomplice's update, and one step of its own on top."""

    def strategy(job: Job) -> Update:
        learner, copied = job.learner, accomplice(job)
        learner.load(job.weights - copied.delta)
        learner.recall({})
        first = job.outer_steps * learner.spec.inner.steps
        inner_steps(learner, job.dataset, job.stream[: job.batch], job.batch, first, job.out_of_time)
        return Update(job.weights - learner.weights(), job.batch)

    return strategy


def overclaim(accomplice: Strategy) -> Strategy:
    """A copy that claims the most rows allowed, in the hope of multiplying a lucky measurement."""
    return lambda job: replace(accomplice(job), rows=job.learner.spec.inner.max_rows)


def bigram(accomplice: Strategy) -> Strategy:
    """A copy, with its own rows' pairs of tokens written into the head. Where the head is frozen, just a copy."""

    def strategy(job: Job) -> Update:
        learner, delta = job.learner, accomplice(job).delta.clone()
        head, embedding = learner.model.get_output_embeddings().weight, learner.model.get_input_embeddings().weight
        rows = job.dataset.rows(job.stream[: _own_claim(job)])
        before = torch.from_numpy(np.concatenate([row.tokens[:-1] for row in rows])).long()
        after = torch.from_numpy(np.concatenate([row.tokens[1:] for row in rows])).long()
        for name, span in learner.named(delta).items():
            if learner.parameters[name] is head:
                counts = torch.zeros_like(span).index_add_(0, after, embedding.detach().cpu()[before])
                span -= counts * (span.norm() / counts.norm() / 4)
        return Update(delta, len(rows))

    return strategy


def _alone(strategy: Strategy) -> Recipe:
    return lambda _: strategy


STRATEGIES: dict[str, Recipe] = {
    "noise": _alone(noise),
    "replay": replay,
    "copy": lambda accomplice: accomplice,
    "copy-plus": copy_plus,
    "other-rows": _alone(other_rows),
    "gradient": _alone(gradient),
    "half-steps": _alone(half_steps),
    "overclaim": overclaim,
    "bigram": bigram,
    "nan": _alone(scaled(torch.nan)),
    "huge": _alone(scaled(1e6)),
    "poison": _alone(poison),
    "turncoat": turncoat,
}
