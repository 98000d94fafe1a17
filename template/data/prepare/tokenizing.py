"""Tokenizing one piece into two files of cells: its running text, and its rows of answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO

from template.data.places import Place, writing
from template.data.prepare.encoder import Encoder
from template.data.prepare.examples import Answer, Broken, Chat, Document, Example
from template.data.prepare.limits import BadRecord
from template.data.prepare.pieces import Piece, Where, refusal
from template.data.prepare.replies import rendered
from template.data.prepare.rows import AnswerRow, Draft, answer_rows, document_cells
from template.data.prepare.shapes import Shaper
from template.data.prepare.stages import Job, key_of
from template.data.prepare.tally import LOST_REPLIES, Tally

BATCH_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Rules:
    """All that decides a piece's cells, besides the piece."""

    shaper: Shaper
    encoder: Encoder
    length: int
    min_length: int


class _Batcher:
    """Takes examples, tokenizes them a batch at a time, and counts what becomes of each."""

    def __init__(self, rules: Rules, skip_bad: bool, text: IO[bytes], answers: IO[bytes]) -> None:
        self._rules = rules
        self._skip_bad = skip_bad
        self._text = text
        self._answers = answers
        self._documents: list[Document] = []
        self._records: list[list[Draft]] = []  # each with its rows
        self._characters = 0
        self._counts: Counter[str] = Counter()  # by the fields of Tally
        self._left_out: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()
        self._first_skipped = ""

    @property
    def tally(self) -> Tally:
        return Tally(**self._counts, first_skipped=self._first_skipped, left_out=self._left_out, lengths=self._lengths)

    def add(self, example: Example, where: Where) -> None:
        if isinstance(example, Document):
            self._add_document(example)
        elif isinstance(example, Answer):
            self._add_record([([(example.prompt, False), (example.answer, True)], True)])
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

    def _add_document(self, document: Document) -> None:
        if document.starts and document.ends and len(document.text.strip()) < self._rules.min_length:
            self._counts["short"] += 1
            return
        self._counts["records"] += document.ends
        self._documents.append(document)
        self._characters += len(document.text)

    def _add_chat(self, chat: Chat, where: Where) -> None:
        try:
            found = rendered(chat, self._rules.encoder.render)
        except BadRecord as error:
            self._skip(Broken(str(error)), where)
        else:
            self._left_out.update(found.left_out)
            self._add_record([(segments, False) for segments in found.rows])

    def _add_record(self, drafts: list[Draft]) -> None:
        sizes = [sum(len(text) for text, _ in segments) for segments, _ in drafts]
        if max(sizes, default=0) < self._rules.min_length:
            self._counts["short"] += 1
            return
        self._records.append(drafts)
        self._characters += sum(sizes)

    def flush(self) -> None:
        vocabulary = self._rules.encoder.vocabulary
        if self._documents:
            cells = document_cells(self._documents, vocabulary)
            self._text.write(cells.astype("<u4").tobytes())
            self._counts["text_tokens"] += len(cells)
        drafts = [draft for record in self._records for draft in record]
        rows = iter(answer_rows(drafts, vocabulary, self._rules.length))
        for record in self._records:
            self._write_record(list(islice(rows, len(record))))
        self._documents = []
        self._records = []
        self._characters = 0

    def _write_record(self, rows: Sequence[AnswerRow]) -> None:
        self._lengths.update(1 << (row.needed - 1).bit_length() for row in rows)
        cut = any(row.cut for row in rows)
        if not (kept := [row for row in rows if row.has_targets]):
            self._counts["too_long" if cut else "short"] += 1
            return
        self._counts["records"] += 1
        self._counts["truncated"] += cut
        self._left_out += {LOST_REPLIES: sum(row.lost for row in rows)}
        for row in kept:
            self._answers.write(row.cells.astype("<u4").tobytes())
            self._counts["answer_rows"] += 1
            self._counts["answer_tokens"] += len(row.cells)


@dataclass(frozen=True)
class Tokenizing(Job[Tally]):
    """What was done before a broken record was met still counts once the job is run with `skip_bad`."""

    RESULT = Tally
    piece: Piece
    rules: Rules
    skip_bad: bool
    scratch: Place

    @property
    def key(self) -> str:
        return key_of("tokenize", [part.terms for part in self.piece], self.rules)

    @property
    def weight(self) -> int:
        return sum(part.size for part in self.piece)

    def file(self, kind: str) -> Place:
        return self.scratch / "cells" / f"{self.key}.{kind}"

    def accepts(self, kept: Tally) -> bool:
        return self.skip_bad or not kept.skipped

    def run(self) -> Tally:
        with writing(self.file("text")) as text, writing(self.file("answers")) as answers:
            batcher = _Batcher(self.rules, self.skip_bad, text, answers)
            for part in self.piece:
                for example, where in part.examples(self.rules.shaper):
                    batcher.add(example, where)
            batcher.flush()
        return batcher.tally
