"""`waggle eval`: a checkpoint on held-out rows."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from template.data.shards import CUT
from template.errors import WaggleError
from template.files import write_atomically
from template.training.generation import generate, marks
from template.workbench.saved import Saved

CHUNK = 32  # rows between two reports of progress

Track = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass(frozen=True)
class Sampling:
    """How many answers to generate, and where to write them."""

    count: int
    max_new_tokens: int
    out: Path


def evaluate(saved: Saved, *, test: bool, sampling: Sampling | None, track: Track) -> dict[str, Any]:
    index = saved.dataset.index
    if test and not index.test:
        raise WaggleError("The run's data has no test split. Prepare it with --test FILE, or leave out --test.")
    rows = saved.dataset.held_out(index.test if test else index.validation)
    chunks = [saved.learner.losses(rows[at : at + CHUNK]) for at in track(range(0, len(rows), CHUNK), "Loss")]
    tokens = sum(int(chunk.tokens.sum()) for chunk in chunks)
    loss = sum(float(chunk.sums.sum()) for chunk in chunks) / tokens
    figures = {"round": saved.about.round, "rows": len(rows), "tokens": tokens, "loss": loss}
    figures["perplexity"] = math.exp(min(loss, 700))
    if sampling is None:
        return figures
    chosen = [row for row in rows if not row.flags[0] & CUT][: sampling.count]  # a cut answer cannot be matched
    samples = list(generate(saved.learner, saved.tokenizer(), track(chosen, "Answers"), sampling.max_new_tokens))
    lines = (json.dumps({"version": 1, **asdict(sample)}) + "\n" for sample in samples)
    write_atomically(sampling.out, "".join(lines).encode())
    return figures | {"samples": len(samples), "samples_file": str(sampling.out)} | (marks(samples) if samples else {})
