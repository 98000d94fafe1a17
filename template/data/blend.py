"""`waggle data mix`: prepared sets, blended by weight."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from template.data.dataset import SHARD_FOLDER, Dataset
from template.data.order import turns
from template.data.output import Output, holds, put_pages, put_rows
from template.data.paths import AnyPath, PathName, as_path, full_disk_errors, link_or_write, remote_errors
from template.data.progress import ProgressMeter, Report, unreported
from template.data.shards import HELD_OUT_ROWS, Row, rows_in_a_shard
from template.errors import WaggleError
from template.protocol import Blob, DataIndex, PagedSet, digest_of

COPIES = 16  # at once


@dataclass(frozen=True)
class _WeightedSet:
    """A prepared folder, with its weight."""

    folder: AnyPath
    dataset: Dataset
    weight: float

    @classmethod
    def open(cls, name: PathName, weight: float) -> Self:
        if not (math.isfinite(weight) and weight > 0):
            raise WaggleError(f"The weight of {name} is {weight}. Give a number above 0, or leave that set out.")
        return cls(as_path(name), Dataset.open(name), weight)

    @property
    def index(self) -> DataIndex:
        return self.dataset.index

    @property
    def shards(self) -> int:
        return len(self.index.train) + sum(each.shards for each in self.index.sets)

    def training_blobs(self) -> Iterator[tuple[Sequence[Blob], int]]:
        """The training blobs, a page at a time, each time with how many of them are shards."""
        yield self.index.train, len(self.index.train)
        for number, each in enumerate(self.index.sets):
            for at, page in enumerate(each.pages):
                shards = self.dataset.page(number, at)
                yield [*shards, page], len(shards)

    def sets(self, staged: AnyPath) -> list[PagedSet]:
        own = self.index.sets or [put_pages(staged, self.index.train)]
        return [each.model_copy(update={"origin": each.origin or self.index.digest}) for each in own]


def parse_weighted(text: str) -> tuple[str, float]:
    """Read `FOLDER:WEIGHT`."""
    folder, _, weight = text.rpartition(":")
    try:
        return folder or ".", float(weight.removesuffix("%"))
    except ValueError as error:
        raise WaggleError(f"{text} does not end in a weight. Write it as FOLDER:WEIGHT, such as web:0.7.") from error


def _shares(weights: Sequence[float]) -> list[int]:
    """The weights as whole numbers that add up to PagedSet.WHOLE."""
    scaled = [weight / max(weights) for weight in weights]
    shares = [round(PagedSet.WHOLE * weight / sum(scaled)) for weight in scaled]
    if not all(shares):
        raise WaggleError(f"A set would give under 1 row in {PagedSet.WHOLE:,}. Raise its weight, or leave it out.")
    shares[shares.index(max(shares))] += PagedSet.WHOLE - sum(shares)
    return shares


def _check_alike(given: Sequence[_WeightedSet]) -> None:
    first, *others = given
    for other in others:
        if (other.index.vocabulary, other.index.vocab_size) != (first.index.vocabulary, first.index.vocab_size):
            raise WaggleError(
                f"{first.folder} and {other.folder} have different vocabularies, from {first.index.tokenizer} and "
                f"{other.index.tokenizer}. Prepare both with one --tokenizer."
            )


def _blended_sets(given: Sequence[_WeightedSet], staged: AnyPath) -> tuple[PagedSet, ...]:
    """The sets of the new blend, with their shares. A blend among `given` brings its own sets.

    A set that comes twice counts once, or its rows could be drawn twice.
    """
    weights: dict[tuple[Blob, ...], float] = {}  # by a set's pages
    sets: dict[tuple[Blob, ...], PagedSet] = {}
    for one in given:
        for each in one.sets(staged):
            sets.setdefault(each.pages, each)
            weights[each.pages] = weights.get(each.pages, 0) + one.weight * (each.share / PagedSet.WHOLE)
    if len(sets) > DataIndex.MAX_SETS:
        raise WaggleError(f"That is {len(sets)} sets, and a blend takes {DataIndex.MAX_SETS}. Prepare some together.")
    shares = _shares(list(weights.values()))
    return tuple(each.model_copy(update={"share": share}) for each, share in zip(sets.values(), shares, strict=True))


def _validation_rows(given: Sequence[_WeightedSet]) -> list[Row]:
    """Validation rows from each set in the blend's own shares, until a set has none left."""
    rows = [iter(one.dataset.held_out(one.index.validation, HELD_OUT_ROWS)) for one in given]
    whose = turns(_shares([one.weight for one in given]))[:HELD_OUT_ROWS]
    return list(filter(None, takewhile(bool, (next(rows[number], None) for number in whose))))


def _copy_all(blobs: Sequence[Blob], source: _WeightedSet, staged: AnyPath) -> None:
    """Raises WaggleError for a blob that does not match its digest."""

    def copy_one(blob: Blob) -> None:
        if not holds(staged, blob):
            name = f"{SHARD_FOLDER}/{blob.digest}"
            link_or_write(source.folder / name, staged / name, source.dataset.read(blob))

    with remote_errors(source.folder, "copy"), ThreadPoolExecutor(COPIES) as pool:
        list(pool.map(copy_one, set(blobs)))


def _write(given: Sequence[_WeightedSet], staged: AnyPath, sets: tuple[PagedSet, ...], report: Report) -> DataIndex:
    first = given[0]
    meter = ProgressMeter("Copying", sum(one.shards for one in given), report)
    _copy_all(list(first.index.tokenizer_files.values()), first, staged)
    for one in given:
        _copy_all(one.index.test, one, staged)
        for blobs, shards in one.training_blobs():
            _copy_all(blobs, one, staged)
            meter.add(shards)
    length = max(one.index.max_length for one in given)
    fields = {
        "version": 2,
        "train": (),
        "sets": sets,
        "max_length": length,
        "answers": any(one.index.answers for one in given),
        "validation": put_rows(staged, _validation_rows(given), rows_in_a_shard(length)),
        "test": tuple(dict.fromkeys(shard for one in given for shard in one.index.test)),
    }
    return DataIndex.model_validate(dict(first.index) | fields)


def mix(weighted: Sequence[tuple[PathName, float]], out: PathName, report: Report = unreported) -> DataIndex:
    """Write a blend to the new folder `out`. A weight is a set's share of the rows drawn. Raises WaggleError."""
    given = [_WeightedSet.open(name, weight) for name, weight in weighted]
    if not given:
        raise WaggleError("There is nothing to blend. Name prepared folders, each with its weight.")
    _check_alike(given)
    output = Output.at(out)
    with full_disk_errors(out, "as much as its sets do"), output.claimed():
        staged = output.staged(digest_of(repr([(one.index.digest, one.weight) for one in given]).encode()))
        try:
            sets = _blended_sets(given, staged)
        except WaggleError:
            output.discard()
            raise
        index = _write(given, staged, sets, report)
        output.finish(staged, index, report)
    return index
