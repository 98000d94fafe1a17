"""What the benchmark runs on: the `pretrain-1b` recipe at one of three sizes, and packed rows of real text."""

import re
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, Self

import numpy as np
import torch

from template.averaging.parts import Layout
from template.data.dataset import Dataset, shuffled
from template.data.prepare.records import Document
from template.data.prepare.rows import Vocabulary, document_cells, flags_of, tokens_of
from template.data.shards import Row, encode_shard
from template.data.tokenizers import BYTES, open_tokenizer
from template.node.run import settle_in
from template.protocol import DataIndex, Shard, digest_of
from template.settings import Compute
from template.spec import Spec, load_spec
from template.training.learner import Learner

SHARDS = 16
MOST_ROWS = 32_768
# The bars are for these sizes, whatever subnet the shipped spec was planned for.
_ROUND: dict[str, Any] = {
    "rounds": 1000,
    "inner": {"steps": 2, "batch": 64, "max_batch": 512},
    "schedule": {"warmup_steps": 0},
    "codec": {"part_size": 1 << 22},
    "timing": {"train": 50, "reveal": 15, "screen": 25, "reduce": 20},
    "scoring": {"fresh_rows": 64, "own_rows": 64},
}


@dataclass(frozen=True)
class Size:
    length: int  # of a row
    document: int  # the most bytes in one, so that rows hold a few
    config: dict[str, int] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)  # to the spec

    @property
    def spec(self) -> Spec:
        """A round has few steps, which keeps the updates quick to make."""
        spec = load_spec("pretrain-1b")
        spec = spec.changed(model={"config": spec.model.config | self.config}, **_ROUND)
        return spec.changed(**self.changes)


def _llama(width: int, layers: int, heads: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": heads // 4}


_FEW_ROWS = {"inner": {"steps": 1, "batch": 4, "max_batch": 8}, "scoring": {"fresh_rows": 8, "own_rows": 8}}
FULL = Size(2048, 4096)
CUT_DOWN = Size(96, 256, _llama(512, 7, 8), _FEW_ROWS)
TOY = Size(16, 16, _llama(32, 2, 4) | {"vocab_size": 512}, _FEW_ROWS | {"codec": {"part_size": 8192}})


@cache
def packed_text(length: int, document: int) -> Dataset:
    """Python's own library as bytes, with each top-level function or class a document."""
    tokenizer = open_tokenizer(BYTES)
    documents = [
        Document(text[:document])
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        for text in re.split(r"\n(?=def |class )", path.read_text(errors="replace"))
    ]
    vocabulary = Vocabulary(lambda texts: list(map(tokenizer.encode, texts)), tokenizer.bos, tokenizer.eos)
    cells = np.concatenate(list(document_cells(documents, vocabulary)))
    packed = cells[: len(cells) // length * length].reshape(-1, length)
    chosen = packed[shuffled(len(packed), "rows")[:MOST_ROWS]]
    rows = [Row(tokens_of(row).astype("int32"), flags_of(row)) for row in chosen]
    blobs = {}
    shards = []
    for some in (rows[at::SHARDS] for at in range(SHARDS)):
        digest = digest_of(data := encode_shard(some))
        blobs[digest] = data
        shards.append(Shard(digest=digest, size=len(data), rows=len(some)))
    splits = {"train": shards[1:], "validation": shards[:1]}
    index = DataIndex(tokenizer=BYTES, vocab_size=tokenizer.size, max_length=length, **splits)
    return Dataset(index, lambda shard: blobs[shard.digest])


@dataclass(frozen=True)
class Subject:
    """A learner and a layout, as a neuron with no flags sets them up."""

    spec: Spec
    dataset: Dataset
    learner: Learner
    layout: Layout

    @classmethod
    def of(cls, learner: Learner, dataset: Dataset, compute: Compute) -> Self:
        return cls(learner.spec, dataset, learner, settle_in(learner, dataset.index, compute))

    @classmethod
    def open(cls, size: Size, device: str) -> Self:
        dataset = packed_text(size.length, size.document)
        compute = Compute.parse([f"--neuron.device={device}"])
        return cls.of(Learner(size.spec, dataset.index, compute), dataset, compute)

    def choices(self) -> dict[str, Any]:
        learner = self.learner
        chosen = {"precision": learner.precision, "micro_batch": learner.micro_batch, "compiled": learner.compiled}
        chosen |= {"checkpointing": learner.checkpointing, "workspace": str(self.layout.workspace.device)}
        return {"weights": learner.size, "choices": chosen}


def now(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        began = now(device)
        work()
        times.append(now(device) - began)
    return median(times)
