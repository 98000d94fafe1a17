"""The codecs and the inner loop on an accelerator. It imports neither bittensor nor hivemind, and downloads nothing."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.codecs import CHOICES, with_codec
from template.averaging.codecs import to_bytes
from template.averaging.parts import Layout
from template.protocol import DataIndex, Shard
from template.settings import Compute
from template.spec import Spec, load_spec
from template.training.learner import Learner, device_name, pick_device
from template.training.model import build_model
from template.training.shards import STARTS, TRAINED, Row


def _seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 2):  # the first warms up
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter())
        if len(times) < repeats + 2:
            work()
    return float(median(np.diff(times[1:])))


def _codec(spec: Spec, values: torch.Tensor, copy: float) -> dict[str, Any]:
    layout, device = Layout(spec.codec, len(values)), values.device
    parts = layout.encode_update(values)

    def added(total: torch.Tensor) -> torch.Tensor:
        for span, data in zip(layout.ranges, parts, strict=True):
            layout.update.add(total[span], data, 0.37)
        return total

    totals = [added(start.clone()) for start in (values, values.cpu())]
    averages = {layout.average.encode(total[layout.ranges[0]]) for total in totals}
    same = parts == layout.encode_update(values.cpu()) and len(averages) == len(set(map(to_bytes, totals))) == 1
    return {
        "same_bytes": same,
        "encode_over_copy": _seconds(partial(layout.encode_update, values), device) / copy,
        "decode_over_copy": _seconds(partial(added, totals[0]), device) / copy,
    }


def _inner(spec: Spec, device: torch.device, length: int) -> dict[str, Any]:
    shards, vocabulary = (Shard(digest="0" * 64, size=0, rows=1),), int(spec.model.config["vocab_size"])  # type: ignore[arg-type]
    index = DataIndex(tokenizer="none", vocab_size=vocabulary, max_length=length, train=shards, validation=shards)
    tokens = np.random.default_rng(0).integers(vocabulary, size=(4, length), dtype=np.int32)
    rows = [Row(row, np.array([STARTS] + [TRAINED] * (length - 1), np.uint8)) for row in tokens]
    losses: dict[str, list[torch.Tensor]] = {"waggle": [], "plain": []}

    def waggle() -> Callable[[], torch.Tensor]:
        learner = Learner(spec, index, Compute.parse([f"--neuron.device={device}", "--neuron.precision=bf16"]))
        return lambda: learner.step(rows, 0)

    def plain() -> Callable[[], torch.Tensor]:
        model, batch = build_model(spec, index).to(device).train(), torch.from_numpy(tokens).long().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), spec.inner.lr, spec.inner.betas, weight_decay=0, fused=True)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss: torch.Tensor = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), spec.inner.clip)
            optimizer.step()
            return loss.detach()

        return step

    def timed(make: Callable[[], Callable[[], torch.Tensor]]) -> float:
        step = make()
        return _seconds(lambda: losses[make.__name__].append(step()), device)

    ratio = timed(plain) / timed(waggle)
    ours, theirs = ([float(loss) for loss in found] for found in losses.values())
    alike = np.allclose(ours, theirs, rtol=0.02)
    return {"speed_ratio": ratio, "same_losses": bool(alike)}


def measure(name: str) -> dict[str, Any]:
    """On the CPU it only shows that it runs, at a small size."""
    device, spec = pick_device(name), load_spec("pretrain-1b")
    small = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1024}
    size, length, sizes = (1 << 27, 2048, {"num_hidden_layers": 8}) if device.type == "cuda" else (1 << 20, 32, small)
    values = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
    copy = _seconds(partial(torch.empty_like(values).copy_, values), device)
    codecs = {codec: _codec(with_codec(spec, codec), values, copy) for codec in CHOICES}
    recipe = {"optimizer": "adamw", "lr": 1e-4, "weight_decay": 0}
    spec = spec.changed(model={"config": spec.model.config | sizes}, inner=recipe, schedule={"warmup_steps": 0})
    same = all(found["same_bytes"] for found in codecs.values())
    return {"device": device_name(device), "same_bytes": same, "codecs": codecs, "inner": _inner(spec, device, length)}
