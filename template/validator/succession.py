"""A validator's side of the owner's charters: taking the latest, and bringing it into force when it is due."""

import asyncio
import logging

import torch
from torch import Tensor

from template import consensus
from template.averaging.state import State
from template.consensus import Round
from template.errors import BadMessage, Setback, WaggleError
from template.files import write_atomically
from template.node.charter import TooOld, checked_charter
from template.node.follower import Follower
from template.node.node import Node
from template.node.run import Run
from template.protocol import Charter
from template.storage.checkpoints import Checkpoints, read_about, read_group
from template.validator.sealing import seal_genesis

OFFER_FILE = "offered-charter.json"
log = logging.getLogger(__name__)


class Succession:
    """Holds the owner's latest charter until a seal of this validator's, or another's, brings it into force."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._path = node.folder / OFFER_FILE
        self._since = node.metagraph.block
        self._offered: Charter | None = None
        self._opened: Run | None = None
        self._weights = torch.empty(0)  # that an opened run starts from
        for path in filter(None, [self._path if self._path.exists() else None, node.settings.charter]):
            try:
                self._take(path.read_bytes())
            except (BadMessage, OSError) as error:
                raise WaggleError(f"{path}: {error}. The subnet's owner makes one with: waggle run start") from error
        node.server.accept_charters(self._offer)

    def _take(self, data: bytes) -> bool:
        charter = checked_charter(data, self._node.metagraph.owner, self._node.chain.netuid)
        if self._offered is None or charter.issued > self._offered.issued:
            write_atomically(self._path, data)
            self._offered = charter
            self._opened = None
            log.info("The owner offers charter %s, from round %d", charter.digest[:12], charter.from_round)
        return charter == self._offered

    def _offer(self, data: bytes) -> None:
        try:
            if not self._take(data):
                raise BadMessage("it holds a charter that was signed later")
        except TooOld as error:
            log.error("%s", error)
            raise BadMessage(str(error)) from error

    async def found(self) -> None:
        """Start the offered run, unless another validator has started any."""
        node = self._node
        charter = self._offered
        if charter is None or charter.amends:
            return
        share = charter.spec.scoring.min_stake_share
        ranked = consensus.validators(node.metagraph, share)
        if node.me not in ranked or any(claim.has_seal for claim in consensus.claims(node.metagraph, share)):
            return
        if node.metagraph.block < self._since + ranked.index(node.me) * charter.spec.timing.blocks:
            return  # each better-ranked validator gets a round's time to go first
        if charter.data not in node.blobs and charter.data_url is None:
            raise WaggleError("The validator that starts a run needs the data that it names. Correct --neuron.data.")
        run = await Run.preview(node, charter)
        await seal_genesis(node, run, State.at_rest(run.layout, await self._first_weights(run, None)))

    async def due(self, follower: Follower, round_: Round) -> Run | None:
        """A preview of the run under the offered charter, if this round's seal should bring it in. Raises Setback."""
        offered = self._offered
        current = follower.head.run.charter
        if offered is None or offered.issued <= current.issued or offered.amends not in (None, current.run):
            self._opened = None
            self._weights = torch.empty(0)
        elif round_.number + 1 >= offered.from_round and self._opened is None:
            try:
                run = await Run.preview(self._node, offered)
            except WaggleError as error:  # which must not stop the run that is going
                raise Setback(str(error)) from error
            if offered.amends and run.layout.counts != follower.head.run.layout.counts:
                raise Setback("the amendment changes the shape of the state")
            if not offered.amends:  # a state that cannot be had must leave the old run going
                self._weights = await self._first_weights(run, follower.head.state)
            self._opened = run if offered is self._offered else None
        return self._opened

    def first_state(self, run: Run, current: State) -> State:
        """Of the new run that `due` returned."""
        return State.at_rest(run.layout, current.weights if run.charter.state == "latest" else self._weights)

    async def _first_weights(self, run: Run, current: State | None) -> Tensor:
        """Raises Setback if the earlier state that the charter names is not to be had here."""
        if (wanted := run.charter.state) is None:
            weights = run.learner.weights()
        elif current is not None and wanted in ("latest", current.hash):
            weights = current.weights
        else:
            weights = await asyncio.to_thread(self._saved_weights, run, wanted)
        if len(weights) != run.layout.size:
            raise Setback(f"the earlier state has {len(weights)} weights, and the new model {run.layout.size}")
        return weights

    def _saved_weights(self, run: Run, state_hash: str) -> Tensor:
        for path in Checkpoints(self._node.folder).saved():
            if read_about(path).state_hash == state_hash:
                try:
                    return run.learner.flat(read_group(path, "weights"))
                except WaggleError as error:
                    raise Setback(f"{path}: {error}") from error
        raise Setback(f"no checkpoint in {self._node.folder} has the state {state_hash}. Copy one there")
