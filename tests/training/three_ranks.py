"""Run by torchrun for test_ranks.py: what three ranks give beside one learner, and what it takes of each."""

import json
import os
import pickle
import sys
from pathlib import Path

import torch

from template.settings import Compute
from template.spec import load_spec
from template.training import optimizers, own_rows, ranks
from template.training.dataset import Dataset
from template.training.learner import Learner

seen = {"orthogonalised": 0, "most_built": 0.0, "largest_call": 0}
orthogonalize, shard, relay = optimizers.orthogonalize, own_rows.OwnRows.shard, ranks._relay


def counted(matrices):
    seen["orthogonalised"] += len(matrices)
    return orthogonalize(matrices)


def weighed(own, model, mesh):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    held = sum(each.untyped_storage().nbytes() for each in matrices)
    held += sum(
        hollow.kept.nbytes for hollow in own._hollow.values() if any(hollow.whole.is_set_to(m) for m in matrices)
    )
    seen["most_built"] = max(seen["most_built"], held / sum(each.nbytes for each in matrices))
    shard(own, model, mesh)


def measured(call=None):
    seen["largest_call"] = max(seen["largest_call"], len(pickle.dumps(call)))
    return relay(call)


def compare(spec, dataset, compute):
    plain, leader = Learner(spec, dataset.index, compute), ranks.make_learner(spec, dataset.index, compute)
    start, found = plain.weights(), {}
    found["same_start"] = torch.equal(leader.weights(), start)
    found["blocks_to_compile"] = len(leader._compiler._unwrapped)
    for rows in (dataset.rows(dataset.draw(count)) for count in (7, 2)):  # the second leaves a rank with none
        optimizers.orthogonalize = orthogonalize
        plain.step(rows, 0)
        optimizers.orthogonalize = counted
        leader.step(rows, 0)
        leader.recall(leader.memory())
    delta = start - plain.weights()
    found["step"] = float((start - leader.weights() - delta).norm() / delta.norm())
    for learner in plain, leader:
        learner.load_moved(start, delta, 0.25, embeddings=False)
    rows = dataset.rows(dataset.draw(5))
    found["losses"] = float(abs(leader.losses(rows).each - plain.losses(rows).each).max())
    muon = [each for each in plain.optimizers if isinstance(each, optimizers.Muon)]
    return found | {"matrices": 2 * sum(len(each.param_groups[0]["params"]) for each in muon)}


if __name__ == "__main__":
    optimizers.orthogonalize, own_rows.OwnRows.shard, ranks._relay = counted, weighed, measured
    try:
        with ranks.leading(Compute.parse(["--neuron.device=cpu"])):
            results = {}
            for case in sys.argv[2:]:
                name, parallel = case.split(":")
                compute = Compute.parse(
                    ["--neuron.device=cpu", "--neuron.micro_batch=2", "--neuron.parallel", parallel]
                )
                results[case] = compare(load_spec(name), Dataset.open(Path(sys.argv[1])), compute)
            Path("results.json").write_text(json.dumps(results))
    finally:
        Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
