"""The steps by which 0.1.0 turned one record at a time into rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from template.data.prepare.chats import read_chat
from template.data.prepare.examples import Document
from template.data.prepare.limits import BadRecord
from template.data.prepare.records import Segment, find
from template.data.prepare.replies import rendered
from template.data.prepare.rows import Cells, Vocabulary, answer_rows, document_cells, flags_of, tokens_of
from template.data.shards import Row
from template.data.tokenizers import Tokenizer


def _vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(lambda texts: [tokenizer.encode(text) for text in texts], tokenizer.bos, tokenizer.eos)


def _row(cells: Cells) -> Row:
    return Row(tokens_of(cells).astype(np.int32), flags_of(cells))


class Packer:
    """Joins documents end to end, and cuts them into full rows."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._vocabulary = _vocabulary(tokenizer)
        self._length = length
        self._cells: Cells = np.empty(0, np.uint32)
        self.inside_document = False

    def add(self, text: str, *, ends: bool) -> Iterator[Row]:
        added = document_cells([Document(text, not self.inside_document, ends)], self._vocabulary)
        self.inside_document = not ends
        cells = np.concatenate([self._cells, added])
        full = len(cells) - len(cells) % self._length
        self._cells = cells[full:]
        yield from map(_row, cells[:full].reshape(-1, self._length))

    def rest(self) -> Row:
        return _row(self._cells)


def answer_row(segments: Sequence[Segment], tokenizer: Tokenizer, length: int, *, add_eos: bool) -> Row:
    """One record as one row, cut to `length`. It has no targets if the prompt alone fills it."""
    return _row(answer_rows([(segments, add_eos)], _vocabulary(tokenizer), length)[0].cells)


def chat_segments(record: Any, tokenizer: Tokenizer) -> list[Segment]:
    """A chat's last row, which has all its replies unless the template rewrites history."""
    chat = read_chat(record, find(record, "messages"))
    rows = rendered(
        chat, lambda messages, then_prompt, _: tokenizer.render_chat(messages, then_prompt=then_prompt)
    ).rows
    if not rows:
        raise BadRecord("the chat template does not put a reply after its prompt; use --template and --answer")
    return rows[-1]
