"""Rows as the tensors that a causal LM takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from template.training.shards import STARTS, TRAINED, Row


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows, length]
    places: Tensor  # where, in the flattened tokens, the next token is trained
    labels: Tensor  # those next tokens
    positions: Tensor | None  # None when every row is one document, so that attention needs no mask


def _send(array: NDArray[np.integer], device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the work that the device has queued."""
    values = torch.from_numpy(array)
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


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
        positions = _send(places - np.maximum.accumulate(starts * places, axis=1), device)
    arrays = np.ascontiguousarray(tokens[:, :-1]), np.flatnonzero(trained), tokens[:, 1:][trained]
    inputs, trained_places, labels = (_send(array, device) for array in arrays)
    return Batch(inputs, trained_places, labels, positions)
