"""Rows as the tensors that a causal LM takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from template.data.shards import STARTS, TRAINED, Row


@dataclass(frozen=True)
class Batch:
    """Rows as tensors on a device."""

    tokens: Tensor  # [rows, length]
    places: Tensor  # where, in the flattened tokens, the next token is trained
    labels: Tensor  # those next tokens
    positions: Tensor | None  # within each document; None when every row is one
    bounds: Tensor | None = None  # int32, on the host: where each document starts in the flattened tokens, and the end
    real: Tensor | None = None  # where, in the flattened tokens, there is no padding; only for whole rows


def send(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the work that the device has queued."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def collate(rows: Sequence[Row], device: torch.device, *, whole: bool = False) -> Batch:
    """Pad on the right, where causal attention never looks. Padding is masked by place, never by token.

    The longest row's last token predicts nothing, so it is left out unless the rows must be `whole`.
    """

    def sent(array: NDArray[np.integer]) -> Tensor:
        return send(torch.from_numpy(np.ascontiguousarray(array)), device)

    shape = (len(rows), max(map(len, rows)) + whole)
    tokens = np.zeros(shape, np.int64)
    flags = np.zeros(shape, np.uint8)
    for at, row in enumerate(rows):
        tokens[at, : len(row)] = row.tokens
        flags[at, : len(row)] = row.flags
    trained = flags[:, 1:] == TRAINED
    starts = (flags[:, :-1] & STARTS) > 0
    places = np.arange(shape[1] - 1)
    positions = places - np.maximum.accumulate(starts * places, axis=1)
    bounds = np.append(np.flatnonzero(positions == 0), positions.size)
    return Batch(
        tokens=sent(tokens[:, :-1]),
        places=sent(np.flatnonzero(trained)),
        labels=sent(tokens[:, 1:][trained]),
        positions=sent(positions) if starts[:, 1:].any() else None,
        bounds=torch.from_numpy(bounds.astype(np.int32)),
        real=sent(np.flatnonzero(places < np.array([[len(row)] for row in rows]))) if whole else None,
    )
