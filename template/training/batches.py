"""Rows as the tensors that a causal LM takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from template.training.shards import STARTS, TRAINED, Row


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows, length]
    places: Tensor  # where, in the flattened tokens, the next token is trained
    labels: Tensor  # those next tokens
    positions: Tensor | None  # None when every row is one document, so that attention needs no mask


def collate(rows: Sequence[Row], device: torch.device) -> Batch:
    """Pad on the right, where causal attention never looks. Padding is masked by place, never by token."""
    shape = (len(rows), max(map(len, rows)))
    tokens, flags = np.zeros(shape, np.int64), np.zeros(shape, np.uint8)
    for at, row in enumerate(rows):
        tokens[at, : len(row)], flags[at, : len(row)] = row.tokens, row.flags
    trained, starts = flags[:, 1:] == TRAINED, (flags[:, :-1] & STARTS) > 0
    positions = None
    if starts[:, 1:].any():  # transformers keeps documents apart wherever the positions restart
        places = np.arange(shape[1] - 1)
        positions = torch.from_numpy(places - np.maximum.accumulate(starts * places, axis=1)).to(device)
    arrays = np.ascontiguousarray(tokens[:, :-1]), np.flatnonzero(trained), tokens[:, 1:][trained]
    inputs, trained_places, labels = (torch.from_numpy(array).to(device) for array in arrays)
    return Batch(inputs, trained_places, labels, positions)
