"""What each benchmark must get right, and the bars that `--check` holds it to. docs/benchmarks.md explains the keys."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

NEVER_PAID = (
    *("noise", "replay", "copy", "other-rows", "gradient", "overclaim", "bigram"),
    *("nan", "huge", "poison", "turncoat", "impostor", "withhold"),
)


@dataclass(frozen=True)
class Limit:
    """The range of one figure. In `key`, a dot goes into a group of figures, and `*` is each one there."""

    key: str
    least: float = -math.inf
    most: float = math.inf

    def misses(self, figures: Mapping[str, Any]) -> Iterator[str]:
        group, _, name = self.key.rpartition(".")
        found = figures.get(group, {}) if group else figures
        for each in found if name == "*" and found else [name]:
            label = f"{group}.{each}" if group else each
            if (value := found.get(each)) is None:
                yield f"{label} was not measured"
            elif not self.least <= value <= self.most:  # which NaN fails too
                bound = f"at least {self.least}" if self.most == math.inf else f"at most {self.most}"
                yield f"{label} is {value:.4g}, and must be {bound}"


@dataclass(frozen=True)
class Standard:
    """A figure outside `answers` means that the product did something wrong. One outside `bars` means it did poorly."""

    answers: Sequence[Limit] = ()
    bars: Sequence[Limit] = ()

    def failures(self, figures: Mapping[str, Any], *, check: bool) -> list[str]:
        wrong = [f"Wrong answer: {miss}" for limit in self.answers for miss in limit.misses(figures)]
        missed = [f"Missed bar: {miss}" for limit in self.bars for miss in limit.misses(figures)]
        return wrong + missed if check else wrong


_NOTHING_WRONG = [Limit(key, most=0) for key in ("splits", "hangs", "crashes", "diverged", "stuck")]
_REQUESTS = Limit("chain_requests_per_second", most=0.3)
CHAOS = Standard(
    answers=_NOTHING_WRONG,
    bars=[
        Limit("faults", least=100),
        Limit("rounds_lost_otherwise", most=0),
        Limit("memory_growth", most=1.2),
        _REQUESTS,
    ],
)
SIMULATED_CHAOS = Standard(_NOTHING_WRONG, [Limit("faults", least=5000), Limit("seconds", most=600), _REQUESTS])
CAPACITY = Standard(
    answers=[Limit("stallers_paid", most=0)],
    bars=[
        Limit("sealed_share", least=1),
        Limit("goodput", least=0.85),
        Limit("efficiency", least=0.7),
        Limit("blamed", most=0),
        Limit("pay_spread", most=1.5),
        Limit("validator_memory_growth", most=1.3),
    ],
)
LOGS = Standard(
    answers=[Limit("wrong_outputs", most=0)],
    bars=[
        Limit("latest_seconds", most=2),
        Limit("peak_mb.*", most=1000),
        *(Limit(f"{name}_growth", most=1.25) for name in ("round", "start", "memory")),
    ],
)
PREPARE = Standard(
    answers=[Limit("tokens_apart", most=1), Limit("open_tokens", least=20e12)],  # a last row of one token is left out
    bars=[
        Limit("speed_ratio", least=1.0),
        Limit("limit_ratio", least=0.8),
        Limit("memory_growth", most=1.2),
        Limit("time_growth", most=11),
        Limit("open_seconds", most=2),
    ],
)
DASHBOARD = Standard(
    bars=[
        Limit("first_page_seconds", most=2),
        Limit("miner_seconds", most=1),
        Limit("look_seconds", most=2),
        Limit("peak_mb", most=500),
    ]
)
PLAN = Standard(
    bars=[
        Limit("busy_share", least=0.9),
        Limit("merged_share", least=0.9),
        Limit("ratios.*", least=0.75),
        Limit("ratios.*", most=1.33),
        Limit("disk_ratios.*", least=1),
        Limit("disk_ratios.*", most=2),
    ]
)
# The next four check their answers as they go, and end there.
ALLREDUCE = Standard(
    bars=[
        Limit("cpu_ratio", most=0.5),
        Limit("bytes_ratio", most=0.34),
        Limit("bytes_ratio_topk", most=0.1),
        Limit("link_ratio", most=1.5),
    ]
)
SCALE = Standard(
    bars=[Limit("traffic_growth", most=1.2), Limit("time_growth", most=12), Limit("validator_memory_growth", most=1.3)]
)
INNER = Standard(bars=[Limit("speed_ratio", least=1.0), Limit("memory_ratio", most=1.0)])
DRY = Standard(
    bars=[Limit("lora_7b_gb", most=22), Limit("fsdp_bytes_per_weight", most=8), Limit("plan_error", most=0.2)]
)
SIZES = Standard(bars=[Limit("size_pay_low", least=0.7), Limit("size_pay_high", most=1.25)])
CROWD = Standard(
    bars=[
        Limit("vtrust_early", least=0.85),
        Limit("vtrust", least=0.93),
        Limit("vtrust_late", least=0.8),
        Limit("paid_in_immunity", least=0.95),
        Limit("missed_round_cost", most=2),
        Limit("faking_gain", most=0),
        Limit("coasting_tests", most=2),
        Limit("overclaim_pay", most=1.1),
    ]
)
SEARCH = Standard(bars=[Limit("best_pay_per_flop", most=1.15)])
UTILISATION = Standard(bars=[Limit("busy_share", least=0.95), Limit("training_share", least=0.95)])


def for_convergence(run: str, miners: int, *, clock: bool, mixed: bool, thin: bool) -> Standard:
    """With no `clock`, each bar is a figure that has been reached, below which the swarm must not fall."""
    if clock:
        gap = 0.45 if miners >= 32 else 0.5
    else:
        gap = 0.61 if thin else 0.74 if mixed else 0.68 if run == "demo" else 0.73
    return Standard(
        answers=[Limit(loss, most=1e3) for loss in ("solo", "swarm", "ddp")],
        bars=[Limit("gap_closed", least=gap), Limit("traffic_ratio", most=0.002 if thin else 0.009)],
    )


def for_cheats(*, lora: bool, sizes: bool = True, blend: bool = False) -> Standard:
    never_paid = (*NEVER_PAID, "only-set-1", "only-set-2") if blend else NEVER_PAID
    return Standard(
        answers=[Limit("harmful_merged", most=0), *(Limit(f"pay.{name}", most=0) for name in never_paid)],
        bars=[
            Limit("pay_per_flop.*", most=1.1),
            Limit("pay.waiting", most=0.99),
            Limit("honest_refused", most=0.02),
            Limit("newcomer_rounds", most=8 if lora else 3),
            Limit("agreement", least=0.9 if lora else 0.95),
            *(SIZES.bars if sizes else []),
        ],
    )


def for_gpu(figures: Mapping[str, Any], *, whole: bool) -> Standard:
    """Speed has bars only on a GPU, and seconds only on an H100. Unless it ran `whole`, only what it has counts."""
    device = figures.get("device", "")
    true = ("same_bytes", "inner.same_losses", "lora.one_hash", "rounds.one_hash", "rounds.loss_falls")
    answers = [Limit("stages_failed", most=0), *(Limit(key, least=True) for key in true)]
    bars = [
        Limit("bus_ratio", most=1.5),
        *(Limit(key, most=1) for key in ("host_waits", "host_waits_on_device")),
        *(Limit(key, most=0) for key in ("graph_breaks", "graph_breaks_on_device")),
        Limit("screen_overhead", most=1.25),
        Limit("signal_drift", most=0.2),
        Limit("stored_ratio", most=0.25),
    ]
    if "CPU" not in device:
        bars += [Limit("mfu", least=0.4), Limit("speed_ratio", least=1.1), Limit("lora.peak_gb", most=22)]
    if "H100" in device:
        bars += [Limit("screen_seconds", most=4), Limit("screen_seconds_late", most=8), Limit("sync_seconds", most=10)]

    def counting(limits: list[Limit]) -> list[Limit]:
        return [limit for limit in limits if whole or limit.key.partition(".")[0] in figures]

    return Standard(counting(answers), counting(bars))
