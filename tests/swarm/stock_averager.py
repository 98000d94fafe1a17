"""Averages the rows of a saved tensor with hivemind's own averager, which forks and so gets a process to itself."""

import sys

import hivemind
import torch

LOOPBACK = {"host_maddrs": ["/ip4/127.0.0.1/tcp/0"], "nat_port_map": False, "auto_nat": False, "use_relay": False}

if __name__ == "__main__":
    rows = torch.load(sys.argv[1])
    dhts = [hivemind.DHT(start=True, await_ready=True, startup_timeout=120, **LOOPBACK)]
    for _ in rows[1:]:
        dhts.append(hivemind.DHT(dhts[0].get_visible_maddrs(), start=True, startup_timeout=120, **LOOPBACK))
    group = {"target_group_size": len(rows), "min_group_size": len(rows), "min_matchmaking_time": 5}
    averagers = [
        hivemind.DecentralizedAverager([row.clone()], dht, prefix="test", start=True, **group)
        for row, dht in zip(rows, dhts, strict=True)
    ]
    for step in [averager.step(wait=False, timeout=240) for averager in averagers]:
        step.result()
    with averagers[0].get_tensors() as tensors:
        torch.save(tensors[0].clone(), sys.argv[1])
    for process in (*averagers, *dhts):
        process.shutdown()
