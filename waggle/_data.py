"""Specs and data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from template import spec
from template.data.dataset import Dataset
from template.data.places import Place, place
from template.spec import Spec

PathLike = str | os.PathLike[str]
Files = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Prepared:
    """What became of the input of `prepare_data`."""

    folder: Place  # a Path, unless it is in S3 or on the Hub
    digest: str  # names the data in a charter
    records: int  # documents and records that were kept
    dropped: int  # too short, with nothing to train, or with a prompt that fills the row
    skipped: int  # broken
    truncated: int
    tokens: int
    left_out: dict[str, int] = field(default_factory=dict, hash=False)  # files, and parts of chats, by what they are
    warnings: list[str] = field(default_factory=list, hash=False)  # each with its cure


def load_spec(name: PathLike = "demo") -> Spec:
    """Read a TOML file, or a shipped spec by its name."""
    return spec.load_spec(os.fspath(name))


def _listed(files: Files) -> Sequence[PathLike]:
    return [files] if isinstance(files, str | os.PathLike) else list(files)


def prepare_data(
    files: Files,
    out: PathLike,
    *,
    tokenizer: PathLike = "bytes",
    template: str | None = None,
    answer: str | None = None,
    max_length: int | None = None,
    min_length: int = 1,
    paragraphs: bool = False,
    skip_bad: bool = False,
    held_out: float = 0.05,
    validation: Files = (),
    test: Files = (),
    format: str | None = None,
    encoding: str = "utf-8-sig",
    workers: int | None = None,
    cluster: str | None = None,
    scratch: PathLike | None = None,
) -> Prepared:
    """Tokenize and shuffle files into the new folder `out`. The keywords are the flags of `waggle data prepare`."""
    from template.data.prepare.pipeline import Means, Recipe, prepare

    recipe = Recipe(
        os.fspath(tokenizer), template, answer, max_length, min_length, paragraphs, skip_bad, held_out, format, encoding
    )
    means = Means(workers, cluster, scratch)
    index, counts = prepare(
        _listed(files), out, recipe, validation=_listed(validation), test=_listed(test), means=means
    )
    return Prepared(place(out), index.digest, **asdict(counts))


def mix_data(weights: Mapping[Any, float], out: PathLike) -> Dataset:
    """Blend prepared folders into the new folder `out`. Each one's weight is its share of the rows drawn."""
    from template.data.blend import mix

    mix(list(weights.items()), out)
    return Dataset.open(out)


def open_data(folder: PathLike) -> Dataset:
    """Open what `prepare_data` or `mix_data` wrote."""
    return Dataset.open(folder)
