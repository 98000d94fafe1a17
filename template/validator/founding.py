"""Bringing the owner's charter into force when there is no run to join: the first, or one whose run is lost."""

from dataclasses import replace
from functools import partial

from template import consensus
from template.averaging.state import State
from template.errors import Setback, WaggleError
from template.metagraph import Metagraph
from template.node.head import Head
from template.node.node import Node
from template.node.recovery import Search
from template.node.run import Run
from template.node.seals import Lead
from template.protocol import Charter
from template.validator.first_weights import first_weights
from template.validator.sealing import seal_genesis

QUIET_ROUNDS = 2  # with no seal, before a run counts as lost


def turn_to_found(metagraph: Metagraph, hotkey: str) -> int:
    """The rounds to wait. Each better-ranked validator gets one to go first, and all that have not shown up get one."""
    better = [neuron.hotkey for neuron in consensus.validators(metagraph)]
    better = better[: better.index(hotkey)]
    announced = {claim.neuron.hotkey for claim in consensus.claims(metagraph)}
    return len(announced.intersection(better)) + (not announced.issuperset(better))


class Founding:
    """One try at it. A trained model is given up only for a charter that the owner signed later than the run's."""

    def __init__(self, node: Node, charter: Charter, started: int, since: int, last_sealed: float) -> None:
        self._node = node
        self._charter = charter
        self._started = started  # the block at which this node did
        self._since = since  # and at which the charter came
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
        spec = self._charter.spec
        length = spec.timing.blocks
        sealing = [claim for claim in consensus.claims(metagraph) if claim.has_seal]
        waits = [self._since]
        if consensus.has_had_a_run(metagraph):
            waits.append(self._started + length)  # for those who hold it to come back
        for claim in (claim for claim in sealing if consensus.may_seal(metagraph, spec, claim.neuron.hotkey, me)):
            rounds_to_go = self._charter.from_round - 1 - claim.commitment.round
            waits.append(claim.neuron.committed_at + max(QUIET_ROUNDS, rounds_to_go) * length)
        return metagraph.block >= max(waits) + turn_to_found(metagraph, me) * length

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
        last = await self._last_head(search, leads) if charter.amends or charter.state else None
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

    async def _last_head(self, search: Search, leads: list[Lead]) -> Head | None:
        wanted = (lead for lead in leads if self._charter.amends in (None, lead.seal.run))
        return await search.newest(wanted, partial(Run.outline, self._node))
