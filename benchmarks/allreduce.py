"""The exchange beside hivemind's averager, and as the swarm and the model grow."""

import sys
from statistics import median
from typing import Any

from benchmarks.codecs import with_codec
from benchmarks.exchange import Exchange, Outcome
from benchmarks.stock import measure_stock
from template.spec import Codecs, Spec, load_spec

MINERS = 4
RATE = 100e6 / 8
ROUND_TRIP = 0.05


def _spec(codec: str = "quant", part_size: int = Codecs().part_size) -> Spec:
    return with_codec(load_spec("demo").changed(codec={"part_size": part_size}), codec)


async def _repeated(exchange: Exchange, spec: Spec, repeats: int) -> list[Outcome]:
    outcomes = [await exchange.round(spec) for _ in range(repeats + 1)][1:]  # the first warms up
    print(*outcomes, sep="\n", file=sys.stderr)
    assert not any(outcome.repairs for outcome in outcomes), "a round with no fault needed repairs"
    return outcomes


async def against_hivemind(size: int, repeats: int) -> dict[str, Any]:
    stock = await measure_stock(MINERS, size, repeats)
    stock_8 = await measure_stock(MINERS, size, repeats, bits=8, kill_one=False)
    async with Exchange.open([[uid + 1] for uid in range(MINERS)], size) as exchange:
        quant, topk = [await _repeated(exchange, _spec(codec), repeats) for codec in ("quant", "topk")]
        eight_bits = {"name": "quant", "bits": 8}
        quant_8 = await _repeated(
            exchange, _spec().changed(codec={"update": eight_bits, "average": eight_bits}), repeats
        )
        await exchange.shape(RATE, ROUND_TRIP)
        shaped = await _repeated(exchange, _spec(), repeats)
        unforeseen = [await exchange.round(_spec(), ahead=False) for _ in range(repeats)]
        killed = await exchange.round(_spec(), kill_one=True)
    ours = {"waggle": quant, "waggle_8bit": quant_8, "waggle_topk": topk}
    theirs = {"hivemind": stock, "hivemind_8bit": stock_8}
    cpu = {name: median(outcome.cpu for outcome in found) for name, found in ours.items()}
    cpu |= {name: median(found.cpu) for name, found in theirs.items()}
    sent = {name: median(outcome.sent for outcome in found) for name, found in ours.items()}
    sent |= {name: found.sent for name, found in theirs.items()}
    error = {name: found[-1].error for name, found in ours.items()}
    error |= {name: found.error for name, found in theirs.items()}
    return {
        "cpu_ratio": cpu["waggle"] / cpu["hivemind"],
        "bytes_ratio": sent["waggle"] / sent["hivemind"],
        "bytes_ratio_8bit": sent["waggle"] / sent["hivemind_8bit"],
        "bytes_ratio_topk": sent["waggle_topk"] / sent["hivemind"],
        "link_ratio": median(outcome.seconds / outcome.link_seconds[1] for outcome in shaped),
        "link_ratio_by_phase": median(outcome.seconds / outcome.link_seconds[0] for outcome in shaped),
        "link_ratio_new_roster": median(outcome.seconds / outcome.link_seconds[1] for outcome in unforeseen),
        "cpu_seconds": cpu,
        "bytes": sent,
        "error": error,
        "hivemind_wrong_rounds": stock.wrong_rounds + stock_8.wrong_rounds,
        "after_kill": {"waggle": {"same_bytes": True, "repairs": killed.repairs}, "hivemind": stock.after_kill},
    }


async def at_scale(size: int, repeats: int) -> dict[str, Any]:
    """The validator has a process to itself, and the miners share one.

    A machine's speed drifts, so the two cases whose times are compared run back to back, and the short one more often.
    """
    found = {}
    cases = ((4, size, 3), (4, 10 * size, 1), (8, size, 1), (16, size, 1), (32, size, 1))
    for miners, values, times in cases:
        async with Exchange.open([range(1, miners + 1)], values) as exchange:
            outcomes = await _repeated(exchange, _spec(part_size=1 << 18), times * repeats)  # 3 parts for each of 32
        found[f"{miners}x{values}"] = {
            "sent": median(outcome.sent for outcome in outcomes),
            "seconds": median(outcome.encoding + outcome.seconds for outcome in outcomes),
            "validator_memory": outcomes[-1].validator_memory,
        }
    four, large, eight, _, many = found.values()
    return {
        "traffic_growth": many["sent"] / eight["sent"],
        "time_growth": large["seconds"] / four["seconds"],
        "validator_memory_growth": many["validator_memory"] / four["validator_memory"],
        "by_miners_and_values": found,
    }
