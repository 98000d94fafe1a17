"""Each codec as the benchmarks set it."""

from typing import Any

from template.errors import WaggleError, suggest
from template.spec import Spec

CHOICES: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {  # the update's, the average's, the outer rate
    "quant": ({"bits": 2}, {"bits": 4}, 1.0),
    "dense": ({"bits": 16}, {"bits": 16}, 1.0),
    "topk": ({"bits": 2, "keep": 128}, {"bits": 2, "keep": 512}, 2.0),
    "slice": ({"bits": 2, "keep": 1024}, {"bits": 4, "keep": 1024}, 2.0),
}


def with_codec(spec: Spec, name: str) -> Spec:
    """A sparse update is shorter than the one that it stands for, so it takes a longer outer step."""
    if name not in CHOICES:
        raise WaggleError(f"There is no codec {name!r}. {suggest(name, CHOICES)}")
    update, average, rate = CHOICES[name]
    codec = {"update": update | {"name": name}, "average": average | {"name": name}}
    return spec.changed(codec=codec, outer={"lr": spec.outer.lr * rate})
