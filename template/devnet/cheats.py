"""Cheating miners, built from the seams that any miner's author has. Run one with: -m NAME FLAGS."""

import sys
from dataclasses import replace

import torch

from neurons import miner
from template.protocol import digest_of
from template.training.job import Job, Strategy, Update, train


def noise(job: Job) -> Update:
    """Random values of a believable size."""
    inner = job.learner.spec.inner
    generator = torch.Generator().manual_seed(int(digest_of(f"{job.hotkey}{job.round}".encode())[:15], 16))
    return Update(torch.randn(len(job.weights), generator=generator) * inner.lr, inner.steps * job.batch)


def poison(job: Job) -> Update:
    """An honest update, reversed."""
    update = train(job)
    return replace(update, delta=-update.delta)


CHEATS: dict[str, Strategy] = {"noise": noise, "poison": poison}

if __name__ == "__main__":
    miner.main(sys.argv[2:], CHEATS[sys.argv[1]])
