"""Telling the files of a held-out split by their names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from template.data.prepare.formats import TEXT, ending_of
from template.data.prepare.sources import Source
from template.errors import WaggleError

TRAIN = "train"
SURE_WORDS = {"train": TRAIN, "training": TRAIN, "validation": "validation", "valid": "validation", "test": "test"}
WORDS = SURE_WORDS | dict.fromkeys(("val", "dev", "eval"), "validation") | {"testing": "test"}
TEXT_ENDINGS = ("", ".txt", ".raw", ".tokens")  # so that a program called test.py is no split


def _steps(source: Source) -> list[list[str]]:
    """The words in its name, less the endings and numbers, and then those in each folder above it."""
    if source.format == TEXT and ending_of(source.name) not in TEXT_ENDINGS:
        return []
    path = PurePosixPath(source.within.lower())
    names = [path.name.rpartition(ending)[0] if (ending := ending_of(path.name)) else path.name, *path.parts[-2::-1]]
    return [[word for word in re.findall(r"[^\W\d_]+", name) if word != "of"] for name in names]


def _split_of(source: Source, *, beside_training: bool) -> str:
    """In a longer name a word may mean something else, as in web-dev.jsonl, unless a file is named for training."""
    for words in _steps(source):
        known = WORDS if beside_training or len(words) == 1 else {} if source.format == TEXT else SURE_WORDS
        named = {known[word] for word in words if word in known}
        if named == {TRAIN, "validation"}:
            return TRAIN
        if len(named) > 1:
            raise WaggleError(f"{source.name} is named for {' and '.join(sorted(named))}. Rename it for one of them.")
        if named:
            return named.pop()
    return TRAIN


def by_split(sources: Sequence[Source]) -> dict[str, list[Source]]:
    """The input files of each split. If none is left to train on, they were meant to be trained on."""
    beside_training = any(WORDS.get(word) == TRAIN for each in sources for words in _steps(each) for word in words)
    splits: dict[str, list[Source]] = {TRAIN: [], "validation": [], "test": []}
    for source in sources:
        splits[_split_of(source, beside_training=beside_training)].append(source)
    return splits if splits[TRAIN] else {TRAIN: list(sources), "validation": [], "test": []}
