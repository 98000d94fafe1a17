import os
import subprocess
import sys

import torch

from template.averaging.parts import Layout
from template.averaging.state import State
from template.protocol import digest_of
from template.spec import Codecs, Outer

DENSE = Codecs(update={"name": "dense", "bits": 32}, average={"name": "dense", "bits": 32}, part_size=128)
THREE_ROUNDS = """
import hashlib, sys, numpy, torch
from template.averaging import quant
from template.averaging.parts import Layout
from template.averaging.state import State
from template.spec import Codecs, Outer
torch.set_num_threads(int(sys.argv[1]))
if sys.argv[2] == "torch":
    quant.KERNELS = None
def values(seed):
    whole = numpy.frombuffer(hashlib.shake_256(seed.encode()).digest(4 * 600_001), "<i4")
    return torch.from_numpy(whole.astype("f4") * numpy.float32(2**-31))
state = State.at_rest(None, values("start"))
for both in ({}, {"name": "topk", "bits": 2}, {"name": "slice", "bits": 8}):
    layout = Layout(Codecs(update=both, average=both, part_size=1 << 18), 600_001)
    updates = [layout.encode_update(values(f"{both}/{miner}")) for miner in range(3)]
    averaged = [layout.reduce(i, [u[i] for u in updates], [0.31, 0.27, 0.42]) for i in range(len(layout))]
    state = State(layout, state.weights, state.momentum).step(averaged, Outer(lr=0.9, momentum=0.7), 0)
print(state.hash)
"""


def test_the_outer_step_is_torchs_nesterov():
    torch.manual_seed(0)
    layout, weights = Layout(DENSE, 300), torch.nn.Parameter(torch.randn(300))
    state = State.at_rest(layout, weights.detach().clone())
    optimizer = torch.optim.SGD([weights], lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(4):
        weights.grad = torch.randn(300)
        state = state.step(layout.encode_update(weights.grad), Outer(lr=0.7, momentum=0.9), 0)
        optimizer.step()
    torch.testing.assert_close(state.weights, weights.detach())


def test_the_hash_depends_on_neither_threads_nor_vector_width():
    def final_hash(threads, path, **environment):
        command = [sys.executable, "-c", THREE_ROUNDS, str(threads), path]
        return subprocess.check_output(command, env=os.environ | environment, text=True).strip()

    hashes = {final_hash(1, "kernels"), final_hash(7, "torch"), final_hash(2, "torch", ATEN_CPU_CAPABILITY="default")}
    assert [len(found) for found in hashes] == [64]


def test_a_state_is_rebuilt_from_its_parts_and_named_by_all_of_them():
    state = State(Layout(DENSE, 300), torch.randn(300), torch.randn(300))
    blobs = {digest_of(part): part for part in state.parts()}
    rebuilt = State.assemble(state.layout, state.index, blobs.__getitem__)
    assert torch.equal(rebuilt.weights, state.weights) and torch.equal(rebuilt.momentum, state.momentum)
    assert rebuilt.hash == state.hash != state.halted().hash
    assert torch.equal(state.halted().weights, state.weights) and not state.halted().momentum.any()
