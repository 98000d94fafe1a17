"""Tokenizing each distinct word once. Most of a tokenizer's time goes into finding the words, again and again."""

import json
import re
from array import array
from itertools import chain
from typing import Any

MOST_WORDS = 1 << 18  # that are remembered
LONGEST_WORD = 40  # characters, in one that is
_BREAK = re.compile(r" (?<=[^\s\u180e] )")  # a space that follows no other kind of space

# The patterns by which Llama 3, Qwen 2 and Qwen 3.5 split text. Like GPT-2's, none matches or looks across a break.
_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_END = r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = (
    _START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]" + _END,
    _START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]" + _END,
    _START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]" + _END,
)


def _splits_at_breaks(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        return step["pattern"].get("Regex") in PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
    return step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]


def _changes_no_break(step: dict[str, Any]) -> bool:
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])


def goes_word_by_word(backend: Any) -> bool:
    """Whether a text's tokens are surely those of its words, one after another. For most tokenizers it is not known."""
    described = json.loads(backend.to_str())
    splitter = described["pre_tokenizer"] or {"type": None}
    steps = splitter.get("pretokenizers", [splitter])
    return (
        described["model"]["type"] == "BPE"
        and not described["model"]["dropout"]
        and described["normalizer"] in (None, {"type": "NFC"})
        and any(map(_splits_at_breaks, [step for step in steps if step["type"] != "Digits"][:1]))
        and all(_splits_at_breaks(step) or _changes_no_break(step) for step in steps)
        and not any(t["rstrip"] or t["single_word"] or _BREAK.search(t["content"]) for t in described["added_tokens"])
    )


class WordByWord:
    """Gives the very tokens that `backend` does, if that `goes_word_by_word`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._known: dict[str, bytes] = {}  # each word's tokens, with the space before it

    def _packed(self, texts: list[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", each.ids).tobytes() for each in encodings]

    def encode(self, texts: list[str]) -> list[list[int]]:
        known = self._known = self._known if len(self._known) < MOST_WORDS else {}
        split = [_BREAK.split(text) for text in texts]
        firsts = self._packed([words.pop(0) for words in split])
        new = list(set(chain.from_iterable(split)).difference(known))
        known.update(zip(new, self._packed([f" {word}" for word in new]), strict=True))
        joined = [first + b"".join(map(known.__getitem__, words)) for first, words in zip(firsts, split, strict=True)]
        for word in new:
            if len(word) > LONGEST_WORD:
                del known[word]
        return [array("I", tokens).tolist() for tokens in joined]
