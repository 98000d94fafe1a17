"""The share of its time that a fast miner spends training, in a devnet on slow links whose blocks never hurry."""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.learners import Metered
from benchmarks.links import Links
from template.data.corpus import find_data
from template.data.dataset import UNSEEN_FACTOR, Dataset
from template.devnet.faults import FaultInjector
from template.devnet.plan import Plan
from template.devnet.processes import DevnetMember
from template.devnet.subnet import open_devnet
from template.report.journal import read_events, read_receipts
from template.spec import Spec, Timing, load_spec
from template.training.tuning import made_up_rows, time_step
from template.trial.clock import Clock

RATE = 1.5e6 / 8
ROUND_TRIP = 0.05
WARM_UP = 2  # rounds
TIMING = Timing(train=11, reveal=7, screen=6, reduce=6)
BLOCK_TIME = 1.0
SPEED = 8  # of a miner, over a stock miner's
BATCH = 2


def _spec(scratch: Path) -> Spec:
    """One for which a core of this machine is SPEED times as fast as it need be."""
    small = load_spec("small")
    dataset = Dataset.open(find_data(small, None, scratch / "data"))
    rows = made_up_rows(dataset.index, SPEED * BATCH, dataset.index.max_length)
    steps = round(TIMING.blocks * BLOCK_TIME / time_step(Metered(small, dataset), rows, tries=10))
    max_batch = min(2 * SPEED * BATCH, dataset.train_rows // UNSEEN_FACTOR // steps)  # a fast core takes many steps
    inner = {"steps": steps, "batch": BATCH, "max_batch": max_batch, "lr": 3e-3}
    return small.changed(inner=inner, timing=TIMING.model_dump())


def _settled(member: DevnetMember) -> list[dict[str, Any]]:
    return [event for event in read_events(member.dir, "round") if event["round"] > WARM_UP]


def _share(member: DevnetMember, *phases: str) -> float:
    """Of the member's time after the warm-up: that in the named phases or, with none, in the training loop."""
    events = _settled(member)
    spent = (sum(e["phases"].get(name, 0) for name in phases) if phases else e["training_seconds"] for e in events[1:])
    return float(sum(spent) / (events[-1]["time"] - events[0]["time"]))


async def measure(folder: Path, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        spec = _spec(Path(scratch))
    plan = Plan.settle(folder, spec=spec, miners=1, block_time=BLOCK_TIME)  # so that two cores give each node one
    async with AsyncExitStack() as stack:
        links = Links(stack, 1e9, ROUND_TRIP)  # at full speed while the miner fetches the first state

        async def reroute(members: Sequence[DevnetMember]) -> None:
            routes = await links.routes(
                {m.uid: (m.peer_id, int(m.argv[m.argv.index("--axon.port") + 1])) for m in members}
            )
            for member in members:  # a real run's shards are a trifle beside its updates, and the demo's are not
                flags = ["--neuron.initial_peers", routes[member.uid], "--neuron.data", str(folder / "data")]
                member.start_with([*member.argv, *flags, "--neuron.threads", "1"])

        net = await stack.enter_async_context(open_devnet(folder, plan, WARM_UP + rounds + 1, reroute))
        calendar = await (clock := FaultInjector(net)).calendar()
        await clock.until(calendar.round(1).start)
        net.local.allow_hurrying(False)
        for number in net.rounds[:-1]:
            await clock.until(calendar.round(number).end + 2)
            links.rate = RATE
            print(f"round {number} of {WARM_UP + rounds}", file=sys.stderr)
    validator, miner = net.members
    finals = {read_events(member.dir, "round")[-1]["state_hash"] for member in net.members}
    receipts = [receipt for receipt in read_receipts(folder) if receipt.round > WARM_UP]
    assert len(finals) == 1, "the nodes hold different states"
    return {
        "busy_share": fmean(event["busy_share"] or 0 for event in _settled(miner)),
        "training_share": _share(miner),
        "size": fmean(spec.inner.size_of(receipt.rows or 0) for receipt in receipts),
        "sync_share": Clock.of(TIMING).sync,
        "transfer_share": _share(validator, "reveal") + _share(miner, "all-reduce"),
        "merged_share": fmean(receipt.verdict == "merged" for receipt in receipts),
        "losses": [event["loss"] for event in read_events(validator.dir, "round")],
    }
