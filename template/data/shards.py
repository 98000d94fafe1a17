"""Rows of tokens, and the shard files that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from template.errors import BadMessage
from template.protocol import DataIndex

TRAINED = 1  # the loss counts the prediction of this token
STARTS = 2  # this token starts a document, and attends to nothing before it
CUT = 4  # on a row's first token: the record was too long, so its answer is incomplete
SHARD_ROWS = 256  # at most
SHARD_TOKENS = 1 << 19  # at most
HELD_OUT_ROWS = 2048  # at most, when they are split off the training input or blended


@dataclass(frozen=True, eq=False)
class Row:
    """One row of tokens, with a byte of flags for each."""

    tokens: NDArray[np.int32]
    flags: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> int:
        """How many tokens the loss counts."""
        return int(np.count_nonzero(self.flags[1:] == TRAINED))

    def documents(self) -> list["Row"]:
        """Each of its documents that has a token to train, as a row of its own."""
        starts = np.flatnonzero(self.flags[1:] & STARTS) + 1
        return [row for row in map(Row, np.split(self.tokens, starts), np.split(self.flags, starts)) if row.targets]


def encode_shard(rows: Sequence[Row]) -> bytes:
    tokens = np.concatenate([row.tokens for row in rows])
    flags = np.concatenate([row.flags for row in rows])
    return encode_joined(tokens, flags, np.array([len(row) for row in rows]))


def encode_joined(tokens: NDArray[Any], flags: NDArray[np.uint8], lengths: NDArray[Any]) -> bytes:
    """A shard of rows that lie end to end."""
    return safetensors.numpy.save(
        {
            "tokens": tokens.astype(np.uint16 if tokens.max() < 1 << 16 else np.uint32),
            "flags": flags,
            "lengths": lengths.astype(np.uint32),
        }
    )


def rows_in_a_shard(length: int) -> int:
    return max(1, min(SHARD_ROWS, SHARD_TOKENS // length))


def decode_shard(data: bytes, count: int, index: DataIndex) -> list[Row]:
    """Raises BadMessage unless `data` holds `count` rows that fit `index`."""
    try:
        arrays = safetensors.numpy.load(data)
        tokens = arrays["tokens"]
        flags = arrays["flags"]
        lengths = arrays["lengths"]
    except (safetensors.SafetensorError, KeyError) as error:
        raise BadMessage(f"a shard cannot be read ({error}); prepare the data again") from error
    sound = (
        tokens.dtype in (np.uint16, np.uint32)
        and flags.dtype == np.uint8
        and lengths.dtype == np.uint32
        and lengths.shape == (count,)
        and tokens.shape == flags.shape == (lengths.sum(),)
        and 2 <= lengths.min() <= lengths.max() <= index.max_length
        and tokens.max() < index.vocab_size
    )
    if not sound:
        raise BadMessage("a shard does not match its index; prepare the data again")
    tokens = tokens.astype(np.int32)
    return [Row(tokens[start:stop], flags[start:stop]) for start, stop in pairwise([0, *np.cumsum(lengths).tolist()])]
