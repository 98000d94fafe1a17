"""Text as rows of tokens: packed documents, and prompts with their answers."""

from collections.abc import Iterator, Sequence

import numpy as np

from template.data.prepare.records import Segment
from template.data.shards import CUT, STARTS, TRAINED, Row
from template.data.tokenizers import Tokenizer


def _opened(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """With the one BOS that the tokenizer wants, which a template may have written already."""
    return tokens if tokens[:1] == tokenizer.bos else tokenizer.bos + tokens


def _row(tokens: Sequence[int], flags: Sequence[int]) -> Row:
    return Row(np.array(tokens, np.int32), np.array(flags, np.uint8))


class Packer:
    """Joins documents end to end, and cuts them into full rows."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._tokens: list[int] = []
        self._flags: list[int] = []
        self.inside_document = False

    def add(self, text: str, *, ends: bool) -> Iterator[Row]:
        tokens = self._tokenizer.encode(text)
        if ends and tokens[-1:] != [self._tokenizer.eos]:
            tokens.append(self._tokenizer.eos)
        tokens = tokens if self.inside_document else _opened(tokens, self._tokenizer)
        self._flags += ([TRAINED if self.inside_document else STARTS] + [TRAINED] * len(tokens))[: len(tokens)]
        self._tokens += tokens
        self.inside_document = not ends
        full = len(self._tokens) - len(self._tokens) % self._length
        for at in range(0, full, self._length):
            yield _row(self._tokens[at : at + self._length], self._flags[at : at + self._length])
        del self._tokens[:full], self._flags[:full]

    def rest(self) -> Row:
        return _row(self._tokens, self._flags)


def answer_row(segments: Sequence[Segment], tokenizer: Tokenizer, length: int, *, add_eos: bool) -> Row:
    """One record as one row, cut to `length`. It has no targets if the prompt alone fills it."""
    tokens: list[int] = []
    flags: list[int] = []
    text = ""
    for segment, trained in segments:
        # Joined text tokenizes as the model saw it in pretraining. But where one token would span a prompt and its
        # answer, they are taken apart, so that all of the answer is trained and none of the prompt.
        joined = tokenizer.encode(text := text + segment)
        added = joined[len(tokens) :] if joined[: len(tokens)] == tokens else tokenizer.encode(segment)
        tokens += added
        flags += [TRAINED * trained] * len(added)
    if add_eos and tokens[-1:] != [tokenizer.eos]:
        tokens = [*tokens, tokenizer.eos]
        flags = [*flags, TRAINED]
    tokens = _opened(tokens, tokenizer)
    flags = [0] * (len(tokens) - len(flags)) + flags
    return _row(tokens[:length], [STARTS | CUT * (len(tokens) > length), *flags[1:length]])
