"""Run as each rank by test_ranks.py: what three ranks give beside one learner, and what it takes of each."""

import copy
import json
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from template import cores
from template.averaging.parts import Layout, across, workers
from template.averaging.state import State
from template.data.dataset import Dataset
from template.errors import WaggleError
from template.scoring.judge import HeldOut
from template.scoring.measure import Measurer, Submission
from template.scoring.signals import Interrupted
from template.scoring.standings import Standing
from template.scoring.yardstick import Evidence
from template.settings import Compute
from template.spec import load_spec
from template.training import optimizers
from template.training.devices import computing_in
from template.training.job import Job, train
from template.training.learner import Learner
from template.training.parallel import fsdp
from template.training.parallel import leader as leaders
from template.training.parallel.fsdp import Wire
from template.training.parallel.lanes import open_lanes
from template.training.parallel.leader import LearnerOwner
from template.validator.budget import Countdown
from tests.rounds import Delivered

counting = True
seen = {"orthogonalised": 0, "most_built": 0.0, "largest_call": 0}
orthogonalize, shard, relay = optimizers.orthogonalize, fsdp.OwnRows.shard, leaders._relay


def counted(matrices):
    seen["orthogonalised"] += len(matrices) * counting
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
    if call and call[0] is not leaders._Mirror.open_lane:  # which carries the reference
        seen["largest_call"] = max(seen["largest_call"], len(pickle.dumps(call)))
    global counting
    call = relay(call)
    if call and call[0] is leaders._Mirror.build:
        counting = call[1][0].name != "changed"
    return call


def compare(spec, dataset, compute):
    plain, leader = Learner(spec, dataset.index, compute), leaders.make_learner(spec, dataset.index, compute)
    start, found = plain.weights(), {}
    found["same_start"] = torch.equal(leader.weights(), start)
    found["blocks_to_compile"] = leader.blocks
    for rows in (dataset.rows(dataset.draw(count)) for count in (7, 2)):  # the second leaves a rank with none
        optimizers.orthogonalize = orthogonalize
        plain.step(rows, 0)
        optimizers.orthogonalize = counted
        leader.step(rows, 0)
        leader.load_optimizer_state(leader.optimizer_state())
    delta = start - plain.weights()
    found["step"] = float((start - leader.weights() - delta).norm() / delta.norm())
    for learner in plain, leader:
        learner.load_moved(start, delta, 0.25, embeddings=False)
    rows = dataset.rows(dataset.draw(5))
    found["losses"] = float(abs(leader.losses(rows).each - plain.losses(rows).each).max())
    muon = [each for each in plain.optimizers if isinstance(each, optimizers.Muon)]
    return found | {"matrices": 2 * sum(len(each.param_groups[0]["params"]) for each in muon)}


class Traffic(TorchDispatchMode):
    """The bytes in collectives, each counted by its whole tensor."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.bytes += max((each.nbytes for each in args if isinstance(each, torch.Tensor)), default=0)
        return op(*args, **kwargs or {})


def in_16_bits(spec, dataset, precision, has_room):
    """Two steps of plain SGD, of two micro-batches on each rank, and then a tiny move measured in each precision."""
    flags = ["--neuron.device=cpu", "--neuron.micro_batch=1", "--neuron.parallel=fsdp", "--neuron.score_precision=fp16"]
    compute = Compute.parse([*flags, "--neuron.precision", precision])
    plain = Learner(spec, dataset.index, compute)
    with patch.object(Wire, "has_room_to_keep", lambda *_: has_room):  # on this rank alone
        leader = leaders.make_learner(spec, dataset.index, compute)
    start, rows = plain.weights(), dataset.rows(dataset.draw(6))
    for learner in plain, leader:
        learner.optimizers = [torch.optim.SGD(learner.parameters.values())]
    first = [float(learner.step(rows, 0, 20.0)) for learner in (plain, leader)]
    with Traffic() as traffic:
        leader.step(rows, 0, 20.0)
    plain.step(rows, 0, 20.0)
    delta = start - plain.weights()
    found = {"first_loss": abs(first[0] - first[1]), "bytes": traffic.bytes / 2 / plain.model.num_parameters()}
    found["step"] = float((start - leader.weights() - delta).norm() / delta.norm())
    for learner in plain, leader:
        learner.load_moved(start, delta, 0.01)
    for each in "fp16", "fp32":
        found[each] = float(abs(leader.losses(rows, each).each - plain.losses(rows, each).each).max())
    return found


class Adapted(torch.nn.Module):
    """Frozen matrices in both 16-bit formats, whose pieces end on odd words, beside a trained fp32 one."""

    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Linear(5, 7, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.adapter = torch.nn.Linear(7, 7)
        self.fine = torch.nn.Linear(7, 8, bias=False, dtype=torch.float16).requires_grad_(False)
        self.wide.weight[0, 0] = 1e-9  # which fp16 cannot hold

    def forward(self, inputs):
        hidden = torch.nn.functional.linear(inputs, self.wide.weight.float())
        self.seen = [self.wide.weight.clone(), self.fine.weight.clone()]
        return torch.nn.functional.linear(self.adapter(hidden), self.fine.weight.float()).square().sum()


def beside_frozen_16_bits(learner, weights):
    """Built in every lane. Its collectives return only if all the lanes are built at once."""
    torch.manual_seed(0)
    plain, inputs = Adapted(), torch.randn(4, 5)
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (3,)), reshard_after_forward=True)
    wire = Wire(sharded, dist.get_world_size())
    for precision in "bf16", "fp32", "fp16":
        for model in plain, sharded:
            model.zero_grad()
            with wire.carrying(precision):
                with computing_in(precision, inputs.device):
                    loss = model(inputs)
                loss.backward()
        torch.testing.assert_close(sharded.seen, plain.seen, rtol=0, atol=0)
        torch.testing.assert_close(sharded.adapter.weight.grad.full_tensor(), plain.adapter.weight.grad)
    seen["mixed_block"] = True


def threads():
    """Host work is handed to a thread, as a neuron does."""
    meeting = threading.Barrier(workers(), timeout=60)
    with ThreadPoolExecutor(1) as pool:
        at_once = pool.submit(across, lambda _: meeting.wait(), range(meeting.parties)).result()
    return {"host": len(at_once), "training": torch.get_num_threads()}


def old_example(learner):
    learner.optimizers = [torch.optim.NAdam(learner.parameters.values(), betas=(0.9, 0.95))]


def other_settings(learner):
    learner.optimizers[0].param_groups[0]["weight_decay"] = 20.0
    learner.spec = learner.spec.changed(inner={"lr": learner.spec.inner.lr / 2})


@torch.no_grad()
def edited_weights(learner):
    next(iter(learner.parameters.values())).mul_(0.5)


def under_a_strategy(change, owner, spec, dataset, compute):
    """How far the ranks end from one learner, when a strategy changes rank 0's learner alone."""
    learners = Learner(spec, dataset.index, compute), owner.replace(spec, dataset.index)
    start = learners[0].weights()
    try:
        for learner in learners:
            change(learner)
            for number in range(3):
                learner.step(dataset.rows(dataset.draw(6, number)), number)
    except WaggleError as error:
        return str(error)
    plain, ranked = (learner.weights() for learner in learners)
    return float((ranked - plain).norm() / (plain - start).norm())


def across_an_amendment(owner, spec, dataset, compute):
    """A validator looks at the next run, scores on under the old one, and then takes the next."""
    rows = dataset.rows(dataset.draw(6))
    amended = spec.changed(seed=spec.seed + 1)
    old = owner.replace(spec, dataset.index)
    preview = owner.preview(amended, dataset.index)
    errors = [old.losses(rows).mean - Learner(spec, dataset.index, compute).losses(rows).mean]
    errors.append(owner.replace(amended, dataset.index).losses(rows).mean - preview.losses(rows).mean)
    with pytest.raises(RuntimeError, match="replaced"):  # and not a wait for ever
        old.losses(rows)
    return max(map(abs, errors))


def on_lanes(spec, dataset, compute):
    """Six updates, dealt to the lanes from a thread each, with calls that need all the ranks in between."""
    plain, leader = Learner(spec, dataset.index, compute), leaders.make_learner(spec, dataset.index, compute)
    state = State.at_rest(layout := Layout(spec.codec, plain.size), plain.weights())
    jobs = [Job(plain, dataset, state.weights, 1, 0, "hash", str(uid), 4) for uid in range(7)]
    *parts, reference = (layout.encode_update(train(job).delta) for job in jobs)
    entries = {uid: Submission(jobs[uid].stream[:8], own.__getitem__) for uid, own in enumerate(parts)}
    case = Delivered(1, state, [], entries, reference, "seed")
    trial, passes = Measurer(leader, dataset, case.inputs), []
    proven = Standing(rounds=(Evidence(gain=1, work=1, error=0.1),))

    def on_each_lane(work, uids):
        with ThreadPoolExecutor(trial.lanes) as pool:
            list(pool.map(lambda lane: [work(uid, lane) for uid in uids[lane :: trial.lanes]], range(trial.lanes)))

    losses = Learner._all_row_losses
    with patch.object(Learner, "_all_row_losses", lambda *call: passes.append(1) or losses(*call)):
        on_each_lane(lambda uid, lane: trial.test(uid, entries[uid], lane, standing=proven), range(6))
    errors = [HeldOut(leader, dataset).losses(state).mean - HeldOut(plain, dataset).losses(state).mean]
    with pytest.raises(Interrupted):
        trial.measure_work(0, trial.lanes - 1, Countdown(0))
    on_each_lane(trial.measure_work, trial.pending[::-1])  # so mostly on another lane than before
    found, expected = trial.measured(entries).findings, case.measure(plain, dataset).findings
    pairs = [(found[uid].signals, expected[uid].signals) for uid in entries]
    errors += [(a.gain - b.gain).value / b.gain.error for a, b in pairs]
    errors += [(a.work - b.work).value / b.work.error for a, b in pairs]
    return {"lanes": trial.lanes, "passes_on_rank_0": len(passes), "lanes_error": max(map(abs, errors))}


def changes(spec, dataset, compute):
    owner = LearnerOwner(compute, threading.Event())
    strategies = (old_example, other_settings, edited_weights)
    found = {change.__name__: under_a_strategy(change, owner, spec, dataset, compute) for change in strategies}
    small = spec.changed(inner={"steps": 2, "max_batch": 8}, scoring={"fresh_rows": 8, "validation_rows": 8})
    found |= on_lanes(small, dataset, compute)
    return found | {"amendment": across_an_amendment(owner, spec, dataset, compute)}


if __name__ == "__main__":
    torch.set_num_threads(1)  # as torchrun sets it
    cores.machine_cores = lambda: 4
    optimizers.orthogonalize, fsdp.OwnRows.shard, leaders._relay = counted, weighed, measured
    try:
        with leaders.leading(Compute.parse(["--neuron.device=cpu"])):
            results = {}
            for case in sys.argv[2:]:
                name, parallel = case.split(":")
                compute = Compute.parse(
                    ["--neuron.device=cpu", "--neuron.micro_batch=2", "--neuron.parallel", parallel]
                )
                results[case] = compare(load_spec(name), Dataset.open(Path(sys.argv[1])), compute)
            for parallel in ("ddp", "fsdp"):
                compute = compute.model_copy(update={"parallel": parallel})
                results[parallel] = changes(
                    load_spec("scratch.toml").changed(name="changed"), Dataset.open(Path(sys.argv[1])), compute
                )
            spec, dataset = load_spec("scratch.toml").changed(name="changed"), Dataset.open(Path(sys.argv[1]))
            for precision, has_room in ("bf16", True), ("fp16", False):
                results[precision] = in_16_bits(spec, dataset, precision, has_room)
            results["frozen bf16"] = in_16_bits(load_spec("narrow.toml").changed(name="changed"), dataset, "bf16", True)
            leader = leaders.make_learner(spec, dataset.index, compute.model_copy(update={"parallel": "ddp"}))
            open_lanes(leader, leader.weights(), beside_frozen_16_bits)
            results["threads"] = threads()
            Path("results.json").write_text(json.dumps(results))
    finally:
        Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
