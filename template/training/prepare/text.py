"""Text files and folders as rows of byte tokens."""

import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from template.errors import WaggleError
from template.protocol import DataIndex
from template.training.prepare.writer import ShardWriter
from template.training.shards import STARTS, TRAINED, Row

END = 256  # the one token of the `bytes` tokenizer that is not a byte
CHUNK = 1 << 20  # characters read at a time


@dataclass(frozen=True)
class Prepared:
    records: int
    dropped: int
    tokens: int
    index: DataIndex


def list_files(paths: Iterable[Path]) -> list[Path]:
    """The named files, and all that are not hidden in the named folders, in a fixed order."""
    found = []
    for path in paths:
        if not path.exists():
            raise WaggleError(f"{path} does not exist. Name a text file or a folder of them.")
        inside = (p for p in path.rglob("*") if not any(s.startswith(".") for s in p.relative_to(path).parts))
        found += sorted(filter(Path.is_file, inside)) if path.is_dir() else [path]
    return found


def python_library() -> list[Path]:
    """Real text that every machine has: the top-level modules of Python's standard library."""
    return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def _read(path: Path) -> Iterator[Row]:
    """One file as one document, in pieces. Yields nothing for an empty file."""
    first = STARTS
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.read(CHUNK):
                tokens = np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int32)
                flags = np.full(len(tokens), TRAINED, dtype=np.uint8)
                flags[0], first = first, TRAINED
                yield Row(tokens, flags)
    except UnicodeDecodeError as error:
        raise WaggleError(f"{path} is not UTF-8 text. Save it as UTF-8, or leave it out.") from error
    if first != STARTS:
        yield Row(np.array([END], dtype=np.int32), np.array([TRAINED], dtype=np.uint8))


def _pack(pieces: Iterable[Row], length: int) -> Iterator[Row]:
    """Join pieces end to end, and cut them into rows of `length`."""
    tokens, flags = np.empty(0, np.int32), np.empty(0, np.uint8)
    for piece in pieces:
        tokens, flags = np.concatenate([tokens, piece.tokens]), np.concatenate([flags, piece.flags])
        while len(tokens) >= length:
            yield Row(tokens[:length], flags[:length])
            tokens, flags = tokens[length:], flags[length:]
    yield Row(tokens, flags)


def prepare_text(paths: Sequence[Path], out: Path, max_length: int = 128) -> Prepared:
    """Write shards and their index to the new folder `out`. Nothing is left behind on an error."""
    files = list_files(paths)
    with ShardWriter.open(out) as writer:
        for row in _pack((piece for path in files for piece in _read(path)), max_length):
            if row.targets:
                writer.add(row)
        index = writer.finish(tokenizer="bytes", vocab_size=END + 1, max_length=max_length)
    empty = sum(next(_read(path), None) is None for path in files)
    return Prepared(len(files) - empty, empty, writer.tokens, index)
