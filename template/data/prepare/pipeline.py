"""`waggle data prepare`, from sources to shards."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from template.data.output import Output, put_blob, training_fields
from template.data.paths import AnyPath, PathName, full_disk_errors, names_in, remote_errors, remove
from template.data.prepare.encoder import Encoder
from template.data.prepare.examples import RecordParser
from template.data.prepare.formats import DEFAULT_ENCODING, FORMATS
from template.data.prepare.holding_out import Split, hold_out
from template.data.prepare.pieces import cut, piece_bytes_for
from template.data.prepare.records import Template
from template.data.prepare.shuffle import CellFile, ShuffledSplit
from template.data.prepare.sources import Note, Source, find_sources
from template.data.prepare.splits import by_split
from template.data.prepare.tokenizing import COPIES, Counts, PieceCounts, TokenizeOptions, TokenizeTask
from template.data.prepare.workers import StageRunner, Workers, key_of
from template.data.progress import Report, unreported
from template.data.tokenizers import BYTES, Pretrained, open_tokenizer, vocabulary_digest
from template.errors import WaggleError, suggest
from template.protocol import DataIndex

LIMITS = {"max_length": (8, 131_072), "min_length": (1, 65_536), "held_out": (0, 0.5)}
ALL_CORES = Workers()
ROOM = "about 16 bytes a token while it is made"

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
    format: str | None = None  # of every file, whatever its ending
    encoding: str = DEFAULT_ENCODING

    def check(self) -> None:
        """Raises WaggleError for a value that is out of range."""
        for name, (least, most) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise WaggleError(f"{name} is {value}. Choose from {least} to {most}.")
        if self.format is not None and self.format.lower() not in FORMATS:
            raise WaggleError(f"There is no format {self.format!r}. {suggest(self.format, FORMATS)}")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise WaggleError(f"There is no encoding {self.encoding!r}. Try utf-16, cp1252 or latin-1.") from error

    def parser(self) -> RecordParser:
        if self.answer and not self.template:
            raise WaggleError("--answer needs a prompt before it. Add --template, such as 'Q: {question} A:'.")
        return RecordParser(
            None if self.template is None else Template.parse(self.template), self.answer, self.paragraphs
        )


def _find_splits(names: Mapping[str, Names], recipe: Recipe, note: Note) -> tuple[dict[str, list[Source]], list[str]]:
    """The input files of each split that has any, and what to say of those that are held out for their names."""
    find = partial(
        find_sources,
        records_only=recipe.template is not None,
        given_format=recipe.format and recipe.format.lower(),
        encoding=recipe.encoding,
        note=note,
    )
    given = {split: find([os.fspath(name) for name in own]) for split, own in names.items()}
    held_out = {source.identity for source in given["validation"] + given["test"]}
    if not (others := [source for source in given.pop("train") if source.identity not in held_out]):
        raise WaggleError("Every training file is also a held-out one. Name other files for --validation and --test.")
    named = by_split(others)
    said = [
        f"Not trained on, but put in the {split} split for its name: {own[0].name}"
        + f", and {len(own) - 1:,} more" * (len(own) > 1)
        + ". Rename a file to train on it."
        for split in given
        if (own := named[split])
    ]
    return {split: found for split, own in named.items() if (found := given.get(split, []) + own)}, said


class _Preparation:
    """One job, stage by stage. Whatever an earlier try has finished is taken as it is."""

    def __init__(self, recipe: Recipe, parser: RecordParser, output: Output, runner: StageRunner) -> None:
        self._recipe = recipe
        self._output = output
        self._runner = runner
        self._tokenizer = open_tokenizer(recipe.tokenizer)
        self._files = self._tokenizer.files()
        self._length = recipe.max_length or (512 if self._files else 128)
        encoder = Encoder.stored(self._tokenizer, self._files, output.scratch)
        self._options = TokenizeOptions(parser, encoder, self._length, recipe.min_length)

    def _tokenized(self, splits: Mapping[str, Sequence[Source]]) -> dict[str, list[tuple[TokenizeTask, PieceCounts]]]:
        scratch = self._output.scratch
        skip_bad = self._recipe.skip_bad
        size = piece_bytes_for(splits["train"])
        tasks = {
            split: [
                TokenizeTask(piece, self._options, skip_bad, scratch)
                for piece in cut(sources, self._options.parser, size, skip_bad, self._runner, scratch)
            ]
            for split, sources in splits.items()
        }
        every = [task for own in tasks.values() for task in own]
        counted = self._runner.run("Tokenizing", every, sum(task.weight for task in every), scratch)
        return {split: [(task, next(counted)) for task in own] for split, own in tasks.items()}

    def _shuffled(self, pieces: Split, folder: AnyPath) -> ShuffledSplit:
        text = [CellFile(files.file("text"), range(n.text_tokens)) for files, n in pieces if n.text_tokens]
        answers = [
            CellFile(files.file("answers"), range(n.answer_tokens), n.answer_rows)
            for files, n in pieces
            if n.answer_rows
        ]
        return ShuffledSplit(text, answers, self._length, self._runner, folder)

    def _check_rows(self, shuffled: Mapping[str, ShuffledSplit], counts: Counts) -> None:
        for split, own in shuffled.items():
            if not own.rows:
                raise WaggleError(
                    f"The input has too few records to give the {split} split a row ({counts.dropped} were "
                    f"dropped and {counts.skipped} skipped). "
                    + (" ".join(counts.warnings) or "Add data, or check --max-length and --min-length.")
                )

    def _shard_fields(self, shuffled: Mapping[str, ShuffledSplit], staged: AnyPath) -> dict[str, Any]:
        """Write the shards, and return their fields of the index."""
        work = self._output.work
        held_out = {split: tuple(own.shards(staged, work)) for split, own in shuffled.items() if split != "train"}
        return held_out | training_fields(staged, shuffled["train"].shards(staged, work))

    def _drop_other_shuffles(self, job: str) -> None:
        """Remove the shuffles and shards that earlier tries made from other input."""
        for folder in (self._output.scratch, self._output.work):
            for name in names_in(folder):
                if name.startswith(("shuffle-", "data-")) and not name.endswith(job):
                    remove(folder / name)

    def _cells(self, splits: Mapping[str, Sequence[Source]]) -> tuple[str, dict[str, Split], PieceCounts]:
        """The job's name, each split's cells, and what became of the records."""
        tokenized = self._tokenized(splits)
        keys = {split: [task.key for task, _ in pieces] for split, pieces in tokenized.items()}
        cells = {split: [(task.files, counted.cells) for task, counted in own] for split, own in tokenized.items()}
        total = sum((counted for pieces in tokenized.values() for _, counted in pieces), PieceCounts())
        return key_of(self._recipe.held_out, keys), cells, total

    def run(self, splits: Mapping[str, Sequence[Source]], left_out: list[str]) -> tuple[DataIndex, Counts]:
        job, cells, total = self._cells(splits)
        self._drop_other_shuffles(job)
        folder = self._output.scratch / f"shuffle-{job}"
        cells, copies = hold_out(cells, self._recipe.held_out, self._length, self._runner, folder)
        total += PieceCounts(left_out=Counter({COPIES: copies}))
        shuffled = {split: self._shuffled(pieces, folder / split) for split, pieces in sorted(cells.items())}
        counts = total.counts(self._length, sum(own.tokens for own in shuffled.values()), left_out)
        self._check_rows(shuffled, counts)
        staged = self._output.staged(job)
        tokenizer = self._tokenizer
        index = DataIndex(
            tokenizer=tokenizer.name,
            tokenizer_files={name: put_blob(staged, data) for name, data in self._files.items()},
            vocabulary=vocabulary_digest(tokenizer.loaded) if isinstance(tokenizer, Pretrained) else None,
            vocab_size=tokenizer.size,
            max_length=self._length,
            answers=bool(total.answer_rows),
            **self._shard_fields(shuffled, staged),
        )
        self._output.finish(staged, index, self._runner.report)
        return index, counts


def prepare(
    files: Names,
    out: PathName,
    recipe: Recipe,
    *,
    validation: Names = (),
    test: Names = (),
    workers: Workers = ALL_CORES,
    report: Report = unreported,
) -> tuple[DataIndex, Counts]:
    """Write shards and their index to the new folder `out`, which appears only once it is whole.

    Raises WaggleError. Unless the input is small, the work so far is then kept, and the same call goes on from it.
    """
    recipe.check()
    parser = recipe.parser()
    left_out: list[str] = []
    splits, held_by_name = _find_splits(
        {"train": files, "validation": validation, "test": test}, recipe, left_out.append
    )
    output = Output.at(out, workers.scratch)
    with full_disk_errors(out, ROOM), output.claimed(), remote_errors(output.scratch, "use"):
        earlier = bool(names_in(output.scratch) & {"cells", "unpacked"})
        try:
            with ExitStack() as stack:
                runner = StageRunner(workers.engine(stack), report)
                index, counts = _Preparation(recipe, parser, output, runner).run(splits, left_out)
        except Exception:
            small = sum(source.size for source in splits["train"]) <= piece_bytes_for(splits["train"])
            if not earlier and (small or not (output.scratch / "done").exists()):
                output.discard()
            raise
    return index, replace(counts, warnings=[*counts.warnings, *held_by_name])
