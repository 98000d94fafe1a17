"""A job's tokenizer, as its workers get it."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from template.data.places import Place, write
from template.data.prepare.examples import Message
from template.data.prepare.rows import Vocabulary
from template.data.prepare.words import WordByWord, goes_word_by_word
from template.data.tokenizers import Pretrained, Tokenizer, load_folder
from template.errors import WaggleError
from template.protocol import digest_of

BACKEND_FILE = "backend"
TEMPLATES_TODAY = date(2025, 1, 1)
# Arguments of `apply_chat_template` itself. A record must not set them, and least of all bring a template of its own.
RESERVED = {
    *("self", "conversation", "conversations", "messages", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors"),
    *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
}


@lru_cache(maxsize=1)
def _batch_call(folder: Place) -> Callable[[list[str]], list[list[int]]]:
    """That of the tokenizer's Rust backend, which loads in a tenth of the time that importing transformers takes."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_buffer((folder / BACKEND_FILE).read_bytes())
    backend.no_truncation()
    backend.no_padding()
    if goes_word_by_word(backend):
        return WordByWord(backend).encode
    return lambda texts: [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


@lru_cache(maxsize=1)
def _whole(folder: Place, files: tuple[str, ...]) -> Any:
    with tempfile.TemporaryDirectory() as here:
        for name in files:
            Path(here, name).write_bytes((folder / name).read_bytes())
        return load_folder(Path(here))


@lru_cache(maxsize=4)
def _on_one_day(template: str) -> str:
    """Some templates write the day's date, which would change the digest from day to day."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: found[1] + TEMPLATES_TODAY.strftime(found[2]) + found[1], template)


@dataclass(frozen=True)
class Encoder:
    """Small enough to send with each task. A worker loads it once, from the job's scratch folder."""

    name: str
    folder: Place  # named for what it holds
    files: tuple[str, ...]  # none for `bytes`
    has_backend: bool
    has_template: bool
    bos: tuple[int, ...]
    eos: int

    @classmethod
    def stored(cls, tokenizer: Tokenizer, files: Mapping[str, bytes], scratch: Place) -> Self:
        loaded = tokenizer.loaded if isinstance(tokenizer, Pretrained) else None
        backend = None if getattr(loaded, "split_special_tokens", False) else getattr(loaded, "backend_tokenizer", None)
        stored = {**files, BACKEND_FILE: backend.to_str().encode()} if backend else files
        folder = scratch / f"tokenizer-{digest_of(repr([digest_of(data) for data in stored.values()]).encode())}"
        for name, data in stored.items():
            write(folder / name, data)
        has_template = bool(getattr(loaded, "chat_template", None))
        return cls(tokenizer.name, folder, tuple(files), bool(backend), has_template, (*tokenizer.bos,), tokenizer.eos)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._encode, list(self.bos), self.eos)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.has_backend:
            return _batch_call(self.folder)(texts)
        if self.files:
            whole = _whole(self.folder, self.files)
            return [whole.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [list(text.encode()) for text in texts]

    def render(self, messages: Sequence[Message], then_prompt: bool, extras: dict[str, Any]) -> str:
        if not self.has_template:
            raise WaggleError(
                f"The tokenizer {self.name} has no chat template. Pass --tokenizer with a chat model's name, "
                "or name the fields in --template."
            )
        whole = _whole(self.folder, self.files)
        options = {name: value for name, value in extras.items() if name not in RESERVED}
        options["chat_template"] = _on_one_day(whole.get_chat_template(tools=extras.get("tools")))
        return str(whole.apply_chat_template(messages, tokenize=False, add_generation_prompt=then_prompt, **options))
