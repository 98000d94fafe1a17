"""Telling transformers where a batch's documents lie. It would ask the device, which makes the host wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from transformers import masking_utils

from template.training.batches import Batch

_batch = ContextVar[Batch | None]("batch", default=None)
_ask_the_device = masking_utils.find_packed_sequence_indices


def _documents(position_ids: Tensor) -> Tensor | None:
    """The number of each token's document in its row, or None if no row has two."""
    if (batch := _batch.get()) is None:
        return _ask_the_device(position_ids)  # type: ignore[no-any-return]
    return None if batch.positions is None else (batch.positions == 0).cumsum(-1) - 1


masking_utils.find_packed_sequence_indices = _documents


@contextmanager
def documents_of(batch: Batch) -> Iterator[None]:
    """For the forward passes of this thread alone."""
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)
