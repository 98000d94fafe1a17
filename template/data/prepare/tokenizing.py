"""Tokenizing one piece into its files of cells, and counting what became of its records."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import IO

import numpy as np

from template.data.paths import AnyPath, open_to_write
from template.data.prepare.chat_templates import render_chat
from template.data.prepare.encoder import Encoder
from template.data.prepare.examples import Answer, Broken, Chat, Example, RecordParser, Unwanted
from template.data.prepare.holding_out import (
    KINDS,
    PASSAGE,
    CellCounts,
    CellFiles,
    Passage,
    record_passage,
    text_passages,
)
from template.data.prepare.pieces import Piece, Where, refusal
from template.data.prepare.records import BadRecord, Document
from template.data.prepare.rows import AnswerRow, Cells, Draft, answer_rows, document_cells
from template.data.prepare.workers import StageTask, key_of

FILES = (*KINDS, "passages")
MUCH = 0.05  # of the records
ADVISED_SHARE = 0.99  # of the rows, which the length that a warning names would hold whole
LOST_REPLIES = "replies that do not fit in a row"
MARKED_BAD = "answers that are marked as bad"
EMPTY_ANSWERS = "empty answers"
COPIES = "copies of held-out records"
REMARKS = {
    LOST_REPLIES: "Raise --max-length",
    MARKED_BAD: "If a false label means something else, rename that field",
    EMPTY_ANSWERS: "They would teach the model to say nothing",
    COPIES: "Training on them would falsify the held-out loss",
}
BATCH_CHARACTERS = 1 << 18


@dataclass
class Counts:
    """What became of the input."""

    records: int = 0  # documents and records that were kept
    dropped: int = 0  # too short, marked as bad, with nothing to train, or with a prompt that fills the row
    skipped: int = 0  # broken
    truncated: int = 0
    tokens: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # files, and parts of chats, by what they are
    warnings: list[str] = field(default_factory=list)


@dataclass
class PieceCounts:
    """What became of one piece, with the detail that the warnings need. Those of several pieces add up."""

    records: int = 0
    short: int = 0
    too_long: int = 0
    unwanted: int = 0
    skipped: int = 0
    truncated: int = 0
    text_tokens: int = 0
    answer_tokens: int = 0
    answer_rows: int = 0
    first_skipped: str = ""
    left_out: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # rows of answers, by the power of two that holds them

    def __add__(self, other: "PieceCounts") -> "PieceCounts":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["first_skipped"] = self.first_skipped or other.first_skipped
        return PieceCounts(**sums)

    @property
    def cells(self) -> CellCounts:
        return CellCounts(self.text_tokens, self.answer_tokens, self.answer_rows)

    def _advised_length(self) -> int:
        held = 0
        for length in sorted(self.lengths):
            held += self.lengths[length]
            if held >= ADVISED_SHARE * self.lengths.total():
                break
        return length

    def warnings(self, length: int) -> Iterator[str]:
        total = self.records + self.short + self.too_long + self.unwanted + self.skipped
        if self.too_long + self.truncated > MUCH * total:
            yield (
                f"Of {total:,} records, {self.too_long:,} were dropped and {self.truncated:,} cut, as a row holds "
                f"{length:,} tokens. Pass --max-length {max(self._advised_length(), length + 1)} to keep nearly all."
            )
        if self.short > MUCH * total:
            yield (
                f"Of {total:,} records, {self.short:,} were dropped as too short or with nothing to train. "
                "Check --min-length, and that the right fields are read."
            )
        if self.skipped > MUCH * total:
            yield f"Of {total:,} records, {self.skipped:,} were skipped. Correct the first: {self.first_skipped}."
        for what, number in sorted(self.left_out.items()):
            yield f"Left out {number:,} {what}. {REMARKS.get(what, 'Use a --tokenizer whose template has them')}."

    def counts(self, length: int, tokens: int, files: list[str]) -> Counts:
        """The counts for the user, with their warnings. `files` are those that were left out."""
        what = "files that hold no records"
        said = [f"Left out {len(files):,} {what}, such as {files[0]}. To read one, name it."] if files else []
        left_out = dict(sorted(self.left_out.items())) | ({what: len(files)} if files else {})
        dropped = self.short + self.too_long + self.unwanted
        warnings = [*self.warnings(length), *said]
        return Counts(self.records, dropped, self.skipped, self.truncated, tokens, left_out, warnings)


@dataclass(frozen=True)
class TokenizeOptions:
    """All that decides a piece's cells, besides the piece."""

    parser: RecordParser
    encoder: Encoder
    length: int
    min_length: int


class _Batcher:
    """Takes examples, tokenizes them a batch at a time, and counts what becomes of each."""

    def __init__(
        self, options: TokenizeOptions, skip_bad: bool, text: IO[bytes], answers: IO[bytes], passages: IO[bytes]
    ) -> None:
        self._options = options
        self._skip_bad = skip_bad
        self._text = text
        self._answers = answers
        self._passages = passages
        self._documents: list[Document] = []
        self._records: list[list[Draft]] = []  # each with its rows
        self._characters = 0
        self._counts: Counter[str] = Counter()  # by the fields of PieceCounts
        self._left_out: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()
        self._first_skipped = ""

    @property
    def counts_so_far(self) -> PieceCounts:
        return PieceCounts(
            **self._counts, first_skipped=self._first_skipped, left_out=self._left_out, lengths=self._lengths
        )

    def add(self, example: Example, where: Where) -> None:
        if isinstance(example, Document):
            self._add_document(example)
        elif isinstance(example, Unwanted):
            self._drop(MARKED_BAD)
        elif isinstance(example, Answer):
            self._add_answer(example)
        elif isinstance(example, Chat):
            self._add_chat(example, where)
        else:
            self._skip(example, where)
        if self._characters >= BATCH_CHARACTERS:
            self.flush()

    def _skip(self, broken: Broken, where: Where) -> None:
        if not self._skip_bad:
            raise refusal(where(), broken)
        self._counts["skipped"] += 1
        self._first_skipped = self._first_skipped or broken.reason.encode(errors="replace").decode()

    def _drop(self, what: str) -> None:
        self._counts["unwanted"] += 1
        self._left_out[what] += 1

    def _add_answer(self, example: Answer) -> None:
        if example.answer.strip():
            self._add_record([Draft([(example.prompt, False), (example.answer, True)])])
        else:
            self._drop(EMPTY_ANSWERS)

    def _add_document(self, document: Document) -> None:
        if document.starts and document.ends and len(document.text.strip()) < self._options.min_length:
            self._counts["short"] += 1
            return
        self._counts["records"] += document.ends
        self._documents.append(document)
        self._characters += len(document.text)

    def _add_chat(self, chat: Chat, where: Where) -> None:
        """If the template gives a model nothing to stop at, each reply gets a row and an end token."""
        encoder = self._options.encoder
        try:
            found = render_chat(chat, encoder.render, apart=not encoder.ends_replies)
        except BadRecord as error:
            self._skip(Broken(str(error)), where)
        else:
            self._left_out.update(found.left_out + [EMPTY_ANSWERS] * chat.empty_replies)
            self._add_record([Draft(row, add_bos=False, add_eos=not encoder.ends_replies) for row in found.rows])

    def _add_record(self, drafts: list[Draft]) -> None:
        sizes = [sum(len(text) for text, _ in draft.segments) for draft in drafts]
        if max(sizes, default=0) < self._options.min_length:
            self._counts["short"] += 1
            return
        self._records.append(drafts)
        self._characters += sum(sizes)

    def flush(self) -> None:
        vocabulary = self._options.encoder.vocabulary
        length = self._options.length
        passages: list[Passage] = []
        for cells in document_cells(self._documents, vocabulary):
            self._text.write(cells.astype("<u4").tobytes())
            self._counts["text_tokens"] += len(cells)
            passages += text_passages(cells, length)
        rows = iter(answer_rows([draft for record in self._records for draft in record], vocabulary, length))
        for record in self._records:
            if kept := self._write_record(list(islice(rows, len(record)))):
                passages.append(record_passage(kept))
        self._passages.write(np.array(passages, PASSAGE).tobytes())
        self._documents = []
        self._records = []
        self._characters = 0

    def _write_record(self, rows: Sequence[AnswerRow]) -> list[Cells]:
        """Returns the rows that are kept."""
        self._lengths.update(1 << (row.needed - 1).bit_length() for row in rows)
        cut = any(row.cut for row in rows)
        if not (kept := [row for row in rows if row.has_targets]):
            self._counts["too_long" if cut else "short"] += 1
            return []
        self._counts["records"] += 1
        self._counts["truncated"] += cut
        self._left_out += {LOST_REPLIES: sum(row.lost for row in rows)}
        for row in kept:
            self._answers.write(row.cells.astype("<u4").tobytes())
            self._counts["answer_rows"] += 1
            self._counts["answer_tokens"] += len(row.cells)
        return [row.cells for row in kept]


@dataclass(frozen=True)
class TokenizeTask(StageTask[PieceCounts]):
    """Tokenizes one piece. A piece that was done before a broken record stopped the job is kept for `skip_bad`."""

    RESULT = PieceCounts
    piece: Piece
    options: TokenizeOptions
    skip_bad: bool
    scratch: AnyPath

    @property
    def key(self) -> str:
        return key_of("tokenize", [part.terms for part in self.piece], self.options)

    @property
    def weight(self) -> int:
        return sum(part.size for part in self.piece)

    @property
    def files(self) -> CellFiles:
        return CellFiles(self.scratch / "cells", self.key)

    def written(self, result: PieceCounts) -> list[AnyPath]:
        return list(map(self.files.file, FILES))

    def accepts(self, kept: PieceCounts) -> bool:
        return self.skip_bad or not kept.skipped

    def run(self) -> PieceCounts:
        with ExitStack() as stack:
            files = (stack.enter_context(open_to_write(self.files.file(kind))) for kind in FILES)
            batcher = _Batcher(self.options, self.skip_bad, *files)
            for part in self.piece:
                with part.unchanged():
                    for example, where in part.examples(self.options.parser):
                        batcher.add(example, where)
            batcher.flush()
        return batcher.counts_so_far
