"""Text as cells, a batch at a time. A cell is a token with its flags in the top byte."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from template.data.prepare.records import Document, Segment
from template.data.shards import CUT, STARTS, TRAINED

CELL_BYTES = 4
FLAG_SHIFT = 24
TOKEN_MASK = (1 << FLAG_SHIFT) - 1
ANCHORS = "0a\n."  # one of which no tokenizer joins to the text after it

Cells = NDArray[np.uint32]


@dataclass(frozen=True)
class Draft:
    """A row's text, and whether it needs the tokenizer's opening and an end token. A chat template writes its own."""

    segments: Sequence[Segment]
    add_bos: bool = True
    add_eos: bool = True


def tokens_of(cells: Cells) -> Cells:
    return cells & np.uint32(TOKEN_MASK)


def flags_of(cells: Cells) -> NDArray[np.uint8]:
    return (cells >> FLAG_SHIFT).astype(np.uint8)


def _cells(tokens: Sequence[int], flags: Cells) -> Cells:
    return np.asarray(tokens, np.uint32) | flags << np.uint32(FLAG_SHIFT)


@dataclass(frozen=True)
class Vocabulary:
    """What making rows needs of a tokenizer."""

    encode: Callable[[list[str]], list[list[int]]]  # with no tokens added
    bos: list[int]  # what the tokenizer puts before a text
    eos: int

    def opening(self, tokens: list[int]) -> list[int]:
        """What the tokenizer wants first, unless a template has written it already."""
        return [] if tokens[: len(self.bos)] == self.bos else self.bos

    def continuing(self, text: str) -> list[int]:
        """The tokens of text that follows other text. SentencePiece would put a space before it, were it alone."""
        for anchor in ANCHORS:
            before, joined = self.encode([anchor, anchor + text])
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.encode([text])[0]


def document_cells(documents: Sequence[Document], vocabulary: Vocabulary) -> Iterator[Cells]:
    """The cells of each document, or chunk of one."""
    beginnings = iter(vocabulary.encode([each.text for each in documents if each.starts]))
    for document in documents:
        tokens = next(beginnings) if document.starts else vocabulary.continuing(document.text)
        if document.ends and tokens[-1:] != [vocabulary.eos]:
            tokens.append(vocabulary.eos)
        if document.starts:
            tokens = vocabulary.opening(tokens) + tokens
        flags = np.full(len(tokens), TRAINED, np.uint32)
        flags[: int(document.starts)] = STARTS
        yield _cells(tokens, flags)


@dataclass(frozen=True)
class AnswerRow:
    """One row of prompts and answers."""

    cells: Cells
    needed: int  # tokens, to hold all of it; an estimate if it was cut before its last segment
    lost: int  # answers that start past its end

    @property
    def has_targets(self) -> bool:
        return bool((flags_of(self.cells) == TRAINED).any())

    @property
    def cut(self) -> bool:
        return self.needed > len(self.cells)


class _RowBuilder:
    """A row that takes one segment at a time."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._segments = draft.segments
        self._taken = 0
        self._text = ""
        self._joined: list[int] = []  # that text, as the tokenizer gives it
        self._tokens: list[int] = []
        self._flags: list[int] = []
        self._answer_starts: list[int] = []

    def wants_more(self, length: int) -> bool:
        return self._taken < len(self._segments) and len(self._tokens) <= length

    def next_text(self) -> str:
        return self._text + self._segments[self._taken][0]

    def take(self, joined: list[int], vocabulary: Vocabulary) -> None:
        """Add the next segment, given the tokens of all the text so far, as the model saw it in pretraining.

        But where one token would span a prompt and its answer, they are taken apart, so that all of the answer is
        trained and none of the prompt.
        """
        segment, trained = self._segments[self._taken]
        known = len(self._joined)
        added = joined[known:] if joined[:known] == self._joined else vocabulary.continuing(segment)
        self._joined = joined
        self._answer_starts += [len(self._tokens)] * trained
        self._tokens += added
        self._flags += [TRAINED * trained] * len(added)
        self._text += segment
        self._taken += 1

    def row(self, vocabulary: Vocabulary, length: int) -> AnswerRow:
        closing = [vocabulary.eos] * (self._draft.add_eos and self._tokens[-1:] != [vocabulary.eos])
        opening = vocabulary.opening(self._tokens + closing) if self._draft.add_bos else []
        tokens = opening + self._tokens + closing
        flags = np.array(([0] * len(opening) + self._flags + [TRAINED] * len(closing))[:length], np.uint32)
        flags[:1] = STARTS | CUT * (len(tokens) > length)
        untaken = self._segments[self._taken :]
        more = len(tokens) * sum(len(text) for text, _ in untaken) // max(1, len(self._text))
        lost = sum(len(opening) + start >= length for start in self._answer_starts)
        return AnswerRow(_cells(tokens[:length], flags), len(tokens) + more, lost + sum(each for _, each in untaken))


def answer_rows(drafts: Sequence[Draft], vocabulary: Vocabulary, length: int) -> list[AnswerRow]:
    """Tokenize each draft as a row, cut to `length`. A row whose prompt fills it has no targets."""
    rows = [_RowBuilder(draft) for draft in drafts]
    while growing := [row for row in rows if row.wants_more(length)]:
        for row, joined in zip(growing, vocabulary.encode([row.next_text() for row in growing]), strict=True):
            row.take(joined, vocabulary)
    return [row.row(vocabulary, length) for row in rows]
