"""A job's tokenizer, as its workers load and call it."""

import json
import re
import tempfile
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

from template.data.paths import AnyPath, write
from template.data.prepare.chat_templates import reply_ends
from template.data.prepare.examples import Message
from template.data.prepare.rows import Vocabulary
from template.data.tokenizers import Pretrained, Tokenizer, load_folder
from template.errors import WaggleError
from template.protocol import digest_of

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
BACKEND_FILE = "backend"
TEMPLATES_TODAY = date(2025, 1, 1)
# Arguments of `apply_chat_template` itself. A record must not set them, and least of all bring a template of its own.
RESERVED = {
    *("self", "conversation", "conversations", "messages", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors"),
    *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
}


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
    """Tokenizes each distinct word once, since most of a tokenizer's time goes into the same words again.

    It gives the same tokens as `backend`, if `goes_word_by_word(backend)`.
    """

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


@lru_cache(maxsize=1)
def _backend_encoder(folder: AnyPath) -> Callable[[list[str]], list[list[int]]]:
    """The batch call of the tokenizer's Rust backend, which loads ten times faster than transformers imports."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_buffer((folder / BACKEND_FILE).read_bytes())
    backend.no_truncation()
    backend.no_padding()
    if goes_word_by_word(backend):
        return WordByWord(backend).encode
    return lambda texts: [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


@lru_cache(maxsize=1)
def _transformers_tokenizer(folder: AnyPath, files: tuple[str, ...]) -> Any:
    with tempfile.TemporaryDirectory() as here:
        for name in files:
            Path(here, name).write_bytes((folder / name).read_bytes())
        return load_folder(Path(here))


@lru_cache(maxsize=4)
def _with_fixed_date(template: str) -> str:
    """The chat template with a fixed date for today's, which would change the digest from day to day."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: found[1] + TEMPLATES_TODAY.strftime(found[2]) + found[1], template)


@dataclass(frozen=True)
class Encoder:
    """A tokenizer's description, small enough to send with each task. A worker loads its files once, from `folder`."""

    name: str
    folder: AnyPath  # named for what it holds
    files: tuple[str, ...]  # none for `bytes`
    has_backend: bool
    has_template: bool
    ends_replies: bool  # whether that template ends each with a token at which a model can be stopped
    bos: tuple[int, ...]
    eos: int

    @classmethod
    def stored(cls, tokenizer: Tokenizer, files: Mapping[str, bytes], scratch: AnyPath) -> Self:
        loaded = tokenizer.loaded if isinstance(tokenizer, Pretrained) else None
        backend = None if getattr(loaded, "split_special_tokens", False) else getattr(loaded, "backend_tokenizer", None)
        stored = {**files, BACKEND_FILE: backend.to_str().encode()} if backend else files
        folder = scratch / f"tokenizer-{digest_of(repr([digest_of(data) for data in stored.values()]).encode())}"
        for name, data in stored.items():
            write(folder / name, data)
        has_template = bool(getattr(loaded, "chat_template", None))
        about = bool(backend), has_template, bool(reply_ends(loaded))
        return cls(tokenizer.name, folder, tuple(files), *about, tuple(tokenizer.bos), tokenizer.eos)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._encode, list(self.bos), self.eos)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.has_backend:
            return _backend_encoder(self.folder)(texts)
        if self.files:
            tokenizer = _transformers_tokenizer(self.folder, self.files)
            return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [list(text.encode()) for text in texts]

    def render(self, messages: Sequence[Message], then_prompt: bool, extras: dict[str, Any]) -> str:
        if not self.has_template:
            raise WaggleError(
                f"The tokenizer {self.name} has no chat template. Pass --tokenizer with a chat model's name, "
                "or name the fields in --template."
            )
        tokenizer = _transformers_tokenizer(self.folder, self.files)
        options = {name: value for name, value in extras.items() if name not in RESERVED}
        options["chat_template"] = _with_fixed_date(tokenizer.get_chat_template(tools=extras.get("tools")))
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=then_prompt, **options)
        )
