"""`waggle data prepare`, from sources to shards."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from template.data.prepare.records import Template, chat_segments, field_text, find
from template.data.prepare.rows import Packer, answer_row
from template.data.prepare.sources import BadRecord, Reader, Source, find_sources
from template.data.prepare.writer import ShardWriter
from template.data.shards import CUT, Row
from template.data.tokenizers import BYTES, Pretrained, Tokenizer, open_tokenizer, vocabulary_digest
from template.errors import WaggleError
from template.protocol import DataIndex

NOT_AN_OBJECT = "it is not an object with fields (a file that is one list of records ends in .json)"
LIMITS = {"max_length": (8, 131_072), "min_length": (1, 65_536), "held_out": (0, 0.5)}

Progress = Callable[[int, int], None]  # bytes read, and bytes in all
Names = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Recipe:
    """How input becomes rows: the flags of `waggle data prepare`."""

    tokenizer: str = BYTES
    template: str | None = None
    answer: str | None = None
    max_length: int | None = None  # tokens in a row: 128 for `bytes`, and otherwise 512
    min_length: int = 1  # characters in a document
    paragraphs: bool = False
    skip_bad: bool = False
    held_out: float = 0.05

    def check(self) -> None:
        """Raises WaggleError for a number that is out of range."""
        for name, (least, most) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise WaggleError(f"{name} is {value}. Choose from {least} to {most}.")


@dataclass
class Counts:
    """What became of the input."""

    records: int = 0  # documents and records that were kept
    dropped: int = 0  # too short, or with a prompt that fills the row
    skipped: int = 0  # broken
    truncated: int = 0
    tokens: int = 0


class _Converter:
    """Turns sources into rows, and counts what becomes of each record."""

    def __init__(self, recipe: Recipe) -> None:
        if recipe.answer and not recipe.template:
            raise WaggleError("--answer needs a prompt before it. Add --template, such as 'Q: {question} A:'.")
        self.recipe = recipe
        self.has_answers = False
        self._counts: Counter[str] = Counter()  # by the fields of Counts
        self.template = None if recipe.template is None else Template.parse(recipe.template)
        self.tokenizer: Tokenizer = open_tokenizer(recipe.tokenizer)
        self.length = recipe.max_length or (512 if isinstance(self.tokenizer, Pretrained) else 128)

    @property
    def counts(self) -> Counts:
        return Counts(**self._counts)

    def rows(self, sources: Sequence[Source], advance: Callable[[int], None]) -> Iterator[Row]:
        """Those that have a token to train."""
        for row in self._all_rows(sources, advance):
            if row.targets:
                self._counts["tokens"] += len(row)
                yield row

    def _all_rows(self, sources: Sequence[Source], advance: Callable[[int], None]) -> Iterator[Row]:
        packer = Packer(self.tokenizer, self.length)
        for source in sources:
            with source.open() as raw, (reader := Reader(source, raw)).failures():
                at = 0
                for row in self._text(reader, packer) if source.format == "text" else self._records(reader, packer):
                    advance(raw.tell() - at)
                    at = raw.tell()
                    yield row
            advance(source.size - at)
        yield packer.rest()

    def _text(self, reader: Reader, packer: Packer) -> Iterator[Row]:
        if self.template:
            raise WaggleError(f"--template is for records, and {reader.source.name} is not .jsonl, .json or .parquet.")
        for text, ends in reader.documents(paragraphs=self.recipe.paragraphs):
            yield from self._document(text, ends, packer)

    def _document(self, text: str, ends: bool, packer: Packer) -> Iterator[Row]:
        if ends and not packer.inside_document and len(text.strip()) < self.recipe.min_length:
            self._counts["dropped"] += 1
            return
        self._counts["records"] += ends
        yield from packer.add(text, ends=ends)

    def _records(self, reader: Reader, packer: Packer) -> Iterator[Row]:
        for record in reader.records():
            try:
                yield from self._record(record, packer)
            except BadRecord as error:
                if not self.recipe.skip_bad:
                    raise WaggleError(f"{reader.where}: {error}. Correct it, or pass --skip-bad.") from error
                self._counts["skipped"] += 1

    def _record(self, record: Any, packer: Packer) -> Iterator[Row]:
        if not isinstance(record, Mapping):
            raise record if isinstance(record, BadRecord) else BadRecord(NOT_AN_OBJECT)
        if self.template and self.recipe.answer:
            segments = [(self.template.fill(record), False), (field_text(record, self.recipe.answer), True)]
        elif not self.template and find(record, "messages") is not None:
            segments = chat_segments(record, self.tokenizer)
        elif self.template or find(record, "text") is not None:
            yield from self._document((self.template or Template("{text}")).fill(record), True, packer)
            return
        else:
            raise BadRecord(f"it has no field 'text' or 'messages'; name its fields {list(record)[:8]} in --template")
        row = answer_row(segments, self.tokenizer, self.length, add_eos=self.template is not None)
        if not row.targets or sum(len(text) for text, _ in segments) < self.recipe.min_length:
            self._counts["dropped"] += 1
            return
        self.has_answers = True
        self._counts["records"] += 1
        self._counts["truncated"] += bool(row.flags[0] & CUT)
        yield row


def prepare(
    files: Names,
    out: Path,
    recipe: Recipe,
    *,
    validation: Names = (),
    test: Names = (),
    progress: Progress = lambda done, total: None,
) -> tuple[DataIndex, Counts]:
    """Write shards and their index to the new folder `out`. Raises WaggleError, and then leaves nothing behind."""
    splits = {
        split: find_sources([os.fspath(name) for name in names], records_only=recipe.template is not None)
        for split, names in (("train", files), ("validation", validation), ("test", test))
    }
    held_out = {source.identity for source in splits["validation"] + splits["test"]}
    splits["train"] = [source for source in splits["train"] if source.identity not in held_out]
    if not splits["train"]:
        raise WaggleError("Every training file is also a held-out one. Name other files for --validation and --test.")
    total = sum(source.size for sources in splits.values() for source in sources)
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        progress(done := done + size, total)

    with ShardWriter.open(out) as writer:
        converter = _Converter(recipe)
        tokenizer = converter.tokenizer
        for split, sources in splits.items():
            for row in converter.rows(sources, advance):
                writer.add(split, row)
            counts = converter.counts
            if sources and writer.rows[split] < (2 if split == "train" and not validation else 1):
                raise WaggleError(
                    f"The {split} input gives {writer.rows[split]} rows, too few to use ({counts.dropped} records were "
                    f"dropped and {counts.skipped} skipped). Add data, or check --max-length and --min-length."
                )
        index = DataIndex(
            tokenizer=tokenizer.name,
            tokenizer_files={name: writer.put(data) for name, data in tokenizer.files().items()},
            vocabulary=vocabulary_digest(tokenizer.loaded) if isinstance(tokenizer, Pretrained) else None,
            vocab_size=tokenizer.size,
            max_length=converter.length,
            answers=converter.has_answers,
            **writer.write_shards(recipe.held_out, converter.length),
        )
        writer.write_index(index)
    return index, counts
