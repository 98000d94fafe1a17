"""Specs and data."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from template import spec
from template.data.dataset import Dataset
from template.spec import Spec

PathLike = str | os.PathLike[str]
Files = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Prepared:
    """What became of the input of `prepare_data`."""

    folder: Path
    digest: str  # names the data in a charter
    records: int  # documents and records that were kept
    dropped: int  # too short, or with a prompt that fills the row
    skipped: int  # broken
    truncated: int
    tokens: int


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
) -> Prepared:
    """Tokenize and shuffle files into the new folder `out`. The keywords are the flags of `waggle data prepare`."""
    from template.data.prepare.pipeline import Recipe, prepare

    recipe = Recipe(os.fspath(tokenizer), template, answer, max_length, min_length, paragraphs, skip_bad, held_out)
    recipe.check()
    index, counts = prepare(_listed(files), Path(out), recipe, validation=_listed(validation), test=_listed(test))
    return Prepared(Path(out), index.digest, **asdict(counts))


def open_data(folder: PathLike) -> Dataset:
    """Open what `prepare_data` wrote."""
    return Dataset.open(Path(folder))
