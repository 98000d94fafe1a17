"""The built-in `bytes` tokenizer, and any that transformers can load."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from template.data.hub import TOKENIZER_FILES, download
from template.errors import WaggleError
from template.protocol import Blob, DataIndex, digest_of

BYTES = "bytes"
END_TOKEN = "<|end|>"


class Tokenizer(Protocol):
    """What preparing data needs of a tokenizer."""

    name: str
    size: int
    bos: list[int]  # what starts a document
    eos: int

    def encode(self, text: str) -> list[int]:
        """With no tokens added."""

    def files(self) -> dict[str, bytes]: ...


class Bytes:
    """Each byte of UTF-8 is its own token, and token 256 ends a document."""

    def __init__(self) -> None:
        self.name = BYTES
        self.size = 257
        self.eos = 256
        self.bos: list[int] = []

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def files(self) -> dict[str, bytes]:
        return {}


class Pretrained:
    """A tokenizer of transformers, from the Hub or a folder."""

    def __init__(self, name: str) -> None:
        """`name` is a folder, or a Hub repository with an optional `@revision`."""
        local = Path(name).is_dir()
        repository, _, revision = name.partition("@")
        if not local and name.startswith(("/", ".", "~")):
            raise WaggleError(f"The tokenizer folder {name} does not exist. Name a folder, or a model on the Hub.")
        self.loaded = load_folder(Path(name) if local else download(repository, revision or None, TOKENIZER_FILES))
        self.name = Path(name).resolve().name if local else repository
        self.size = len(self.loaded)
        if self.loaded.eos_token_id is None:
            raise WaggleError(f"The tokenizer {name} has no end-of-text token. Use a causal language model's.")
        self.eos: int = self.loaded.eos_token_id
        opened: list[int] = self.loaded.encode("a")
        self.bos = opened[: opened.index(self.encode("a")[0])]

    def encode(self, text: str) -> list[int]:
        return list(self.loaded.encode(text, add_special_tokens=False, verbose=False))

    def files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            several = isinstance(self.loaded.chat_template, dict)  # which would go in a folder of their own
            self.loaded.save_pretrained(folder, save_jinja_files=not several)
            return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}


def open_tokenizer(name: str) -> Tokenizer:
    return Bytes() if name.lower() == BYTES else Pretrained(name)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


def load_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not has_tokenizer(folder):  # given only a config, transformers makes up an empty one
        raise WaggleError(f"{folder} holds no tokenizer. Name a model that has one.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the Rust tokenizers raise a bare Exception
        raise WaggleError(f"The tokenizer in {folder} cannot be loaded: {error}. Name another.") from error


def stored_tokenizer(index: DataIndex, read: Callable[[Blob], bytes]) -> Any:
    """The tokenizer that data was prepared with, as transformers has it."""
    if not index.tokenizer_files:
        return _bytes_for_transformers()
    with tempfile.TemporaryDirectory() as folder:
        for name, blob in index.tokenizer_files.items():
            Path(folder, name).write_bytes(read(blob))
        return load_folder(Path(folder))


def vocabulary_digest(tokenizer: Any) -> str:
    return digest_of(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())


def _bytes_for_transformers() -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END_TOKEN)
