"""The weights that a new run starts from."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from template.averaging.state import State
from template.errors import BadMessage, Setback, WaggleError
from template.node.catching_up import CatchUp
from template.node.node import Node
from template.node.run import Run
from template.protocol import Peer
from template.storage.blobs import round_shelf
from template.storage.checkpoints import read_group


async def first_weights(node: Node, run: Run, current: State | None, sources: Sequence[Peer] = ()) -> Tensor:
    """`current` is the state of the run before. Raises Setback if the one that the charter names is not to be had."""
    if (wanted := run.charter.state) is None:
        weights = run.learner.weights()
    elif current is not None and wanted in ("latest", current.hash):
        weights = current.weights
    elif wanted == "latest":
        raise Setback("no one can supply the latest state. The owner can name an earlier one, or start from none")
    elif path := (await asyncio.to_thread(node.checkpoints.by_state)).get(wanted):
        weights = await asyncio.to_thread(_saved_weights, run, path)
    else:
        weights = await _fetched_weights(node, run, wanted, sources)
    if len(weights) != run.layout.size:
        raise Setback(f"the earlier state has {len(weights)} weights, and the new model {run.layout.size}")
    return weights


def _saved_weights(run: Run, path: Path) -> Tensor:
    try:
        return run.learner.flat(read_group(path, "weights"))
    except WaggleError as error:
        raise Setback(f"{path}: {error}") from error


async def _fetched_weights(node: Node, run: Run, state_hash: str, sources: Sequence[Peer]) -> Tensor:
    try:
        return (await CatchUp(node, run, sources).whole(state_hash, round_shelf(0))).weights
    except (Setback, BadMessage) as error:
        folder = node.checkpoints.folder
        raise Setback(f"no peer, and no checkpoint in {folder}, has the state {state_hash}. Copy one there") from error
