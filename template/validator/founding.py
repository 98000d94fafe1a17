"""Bringing the owner's charter into force when there is no run to join: the first, or one whose run is lost."""

import time
from dataclasses import replace

from template import consensus
from template.averaging.parts import Layout
from template.averaging.state import State
from template.errors import Setback, WaggleError
from template.metagraph import Metagraph
from template.node.head import Head
from template.node.node import Node
from template.node.recovery import Search
from template.node.run import Run
from template.node.seals import Lead
from template.protocol import Charter, Kind
from template.validator.first_weights import first_weights
from template.validator.sealing import seal_genesis

FINALITY_BLOCKS = 2  # by which the finalized block is older than the newest, at least
QUIET_ROUNDS = 2  # with no seal by another validator, before its run counts as lost


def turn_to_found(metagraph: Metagraph, hotkey: str) -> int:
    """The rounds to wait. Each better-ranked validator gets one to go first, and all that have not shown up get one."""
    better = [neuron.hotkey for neuron in consensus.validators(metagraph)]
    better = better[: better.index(hotkey)]
    announced = {claim.neuron.hotkey for claim in consensus.claims(metagraph)}
    return len(announced.intersection(better)) + (not announced.issuperset(better))


class SealDates:
    """When each seal on the chain was committed, as nearly as this node can tell.

    A validator that gets a new peer ID commits its last seal again. That must not make the seal look any newer.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._dates: dict[str, float] = {}  # seconds since 1970, by digest
        self.latest()

    def latest(self) -> float:
        """Of those that the node sees now."""
        metagraph = self._node.metagraph
        final_at = time.time() - FINALITY_BLOCKS * self._node.chain.block_time
        dates = {}
        for neuron, commitment in consensus.commitments(metagraph):
            if commitment.kind is Kind.SEAL and commitment.round and neuron.permit:
                date = final_at - (metagraph.block - neuron.committed_at) * self._node.chain.block_time
                dates[commitment.digest] = self._dates.get(commitment.digest, date)
        self._dates = dates
        return max(dates.values(), default=0.0)


class Founding:
    """One try at it. A trained model is given up only for a charter that the owner signed later than the run's."""

    def __init__(self, node: Node, charter: Charter, since: int, last_sealed: float) -> None:
        self._node = node
        self._charter = charter
        self._since = since  # the block at which the charter came
        self._last_sealed = last_sealed  # as `SealDates` has it

    async def attempt(self) -> None:
        """Raises Setback with what stands in the way."""
        node = self._node
        charter = self._charter
        if not consensus.may_seal(node.metagraph, charter.spec, node.wallet.hotkey, newcomer=node.wallet.hotkey):
            share = charter.spec.scoring.min_stake_share
            raise Setback(f"this validator needs a permit, and {share:.0%} of the stake that seals. Add stake")
        if not self._is_its_turn():
            return
        if consensus.has_had_a_run(node.metagraph):
            await self._in_place_of_a_lost_run()
        elif not charter.amends:
            await self._as_the_first_run()

    def _is_its_turn(self) -> bool:
        metagraph = self._node.metagraph
        me = self._node.wallet.hotkey
        length = self._charter.spec.timing.blocks
        others = [claim.neuron for claim in consensus.claims(metagraph) if claim.has_seal and claim.neuron.hotkey != me]
        sealed_at = [n.committed_at for n in others if consensus.may_seal(metagraph, self._charter.spec, n.hotkey, me)]
        since = max([self._since, *(block + QUIET_ROUNDS * length for block in sealed_at)])
        return metagraph.block >= since + turn_to_found(metagraph, me) * length

    async def _as_the_first_run(self) -> None:
        node = self._node
        charter = self._charter
        others = len(consensus.claims(node.metagraph)) > 1
        if node.settings.charter and charter.data not in node.blobs and not (charter.data_url or others):
            raise WaggleError("The validator that starts a run needs the data that it names. Correct --neuron.data.")
        run = await Run.preview(node, charter)
        await seal_genesis(node, run, State.at_rest(run.layout, await first_weights(node, run, None)))

    async def _in_place_of_a_lost_run(self) -> None:
        node = self._node
        charter = self._charter
        search = await Search.begin(node)
        leads = await search.leads()
        if not self._is_later_than(leads[0] if leads else None):
            return
        run = await Run.preview(node, charter)
        last = await self._last_head(search, leads, run) if charter.amends or charter.state else None
        number = max(consensus.last_round_named(node.metagraph), leads[0].seal.round if leads else 0) + 1
        if not charter.amends:
            weights = await first_weights(node, run, last.state if last else None, search.sources)
            await seal_genesis(node, run, State.at_rest(run.layout, weights), number)
        elif last is None:
            raise Setback("no one can supply the state that the amendment goes on from. Start a new run in its place")
        else:
            await seal_genesis(node, run, replace(last.state, layout=run.layout), number, last.seal)

    def _is_later_than(self, last: Lead | None) -> bool:
        """With no seal to be had, the charter must have been signed after the last that could hold any training."""
        node = self._node
        if last is not None:
            untrained = last.charter == self._charter and not (last.seal.steps or last.charter.amends)
            return untrained or self._charter.supersedes(last.charter, node.metagraph.owner)
        if self._charter.issued <= 1000 * self._last_sealed:
            raise Setback("the charter at hand is older than the lost run's last seal. The owner must sign another")
        return True

    async def _last_head(self, search: Search, leads: list[Lead], run: Run) -> Head | None:
        """The old run's state needs none of its data, which may be what was lost."""

        async def as_under(old: Charter) -> Run:
            return replace(run, charter=old, spec=old.spec, layout=Layout(old.spec.codec, run.layout.size))

        amends = self._charter.amends
        return await search.newest((lead for lead in leads if amends in (None, lead.seal.run)), as_under)
