"""The inner loop beside transformers' `Trainer`: the same model, rows, optimiser and precision."""

import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.workers import Worker, peak_memory
from template.data.dataset import Dataset, RowId
from template.data.prepare.pipeline import Recipe, prepare
from template.settings import Compute
from template.spec import Spec, load_spec
from template.training.job import inner_steps
from template.training.learner import Learner
from template.training.model import build_model

BATCH = 4
LENGTH = 256
WARM_UP = 1
STEPS = 4
LLAMA = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6, "num_attention_heads": 8}


def specs() -> dict[str, Spec]:
    lora = load_spec("lora").changed(inner={"lr": 3e-4, "batch": BATCH, "max_batch": BATCH})
    scratch = {"architecture": "llama", "hub": None, "revision": None, "lora": None}
    return {
        "pretraining": lora.changed(model=scratch | {"config": LLAMA | {"tie_word_embeddings": True}}),
        "lora": lora,
    }


class Contestant:
    """Each method returns the time at which each step ended, each step's loss, and the peak memory."""

    def __init__(self, spec: Spec, data: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        self._spec = spec
        self._dataset = Dataset.open(data)
        drawn = self._dataset.draw(20 * BATCH * STEPS, "inner")
        # `Trainer` would let packed documents see each other, so only rows of one document are used.
        whole = [at for at, row in zip(drawn, self._dataset.rows(drawn), strict=True) if row.targets == LENGTH - 1]
        self._ids: list[RowId] = whole[: BATCH * (WARM_UP + STEPS)]
        self._ends: list[float] = []

    def _tick(self) -> bool:
        self._ends.append(time.monotonic())
        return False

    def waggle(self) -> tuple[list[float], list[float], int]:
        learner = Learner(self._spec, self._dataset.index, Compute.parse(["--neuron.device=cpu"]))
        return self._ends, inner_steps(learner, self._dataset, self._ids, BATCH, 0, self._tick), peak_memory()

    def trainer(self) -> tuple[list[float], list[float], int]:
        inner = self._spec.inner
        clock = transformers.TrainerCallback()
        clock.on_step_end = lambda *_, **__: self._tick() or None
        tokens = [row.tokens.tolist() for row in self._dataset.rows(self._ids)]
        rows = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in tokens]  # or it counts the first token too
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=BATCH,
                num_train_epochs=1,
                train_sampling_strategy="sequential",
                learning_rate=inner.lr,
                lr_scheduler_type="constant",
                adam_beta2=inner.betas[1],
                max_grad_norm=inner.clip,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                use_cpu=True,
            )
            model = build_model(self._spec, self._dataset.index)
            trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return self._ends, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], peak_memory()


async def _contest(spec: Spec, data: Path, repeats: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {"waggle": [], "trainer": []}
    memory = {}
    losses = {}
    for side in [*seconds] * repeats:
        with Worker(Contestant, spec, data, torch.get_num_threads()) as worker:
            ends, losses[side], memory[side] = await worker.call(side)
        seconds[side] += np.diff(ends[WARM_UP - 1 :]).tolist()
        print(f"{side}: {median(seconds[side]):.2f} s a step, losses {losses[side]}", file=sys.stderr)
    assert np.allclose(losses["waggle"], losses["trainer"], rtol=1e-3), "the two did not train alike"
    return {
        "speed_ratio": median(seconds["trainer"]) / median(seconds["waggle"]),
        "memory_ratio": memory["waggle"] / memory["trainer"],
        "tokens_per_second": {side: BATCH * LENGTH / median(found) for side, found in seconds.items()},
        "peak_bytes": memory,
    }


async def against_trainer(repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        model = specs()["lora"].model
        texts = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
        prepare(texts, data := Path(scratch, "data"), Recipe(f"{model.hub}@{model.revision}", max_length=LENGTH))
        cases = {name: await _contest(spec, data, repeats) for name, spec in specs().items()}
    return {
        "speed_ratio": min(case["speed_ratio"] for case in cases.values()),
        "memory_ratio": max(case["memory_ratio"] for case in cases.values()),
        **cases,
    }
