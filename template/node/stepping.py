"""From a round's seal to its state: the all-reduce, and the outer step as the parts arrive."""

import asyncio

from template.averaging.state import State, Step
from template.consensus import Round
from template.node.catching_up import as_sealed, check_shape
from template.node.head import Head
from template.node.node import Node
from template.node.run import validator_peers
from template.protocol import Peer, Seal
from template.report.journal import write_event
from template.swarm.allreduce import AllReduce


class Stepping:
    """One node's part in the end of one round. `seal` builds on `head`. Raises BadMessage if it does not fit."""

    def __init__(self, node: Node, head: Head, sealer: Peer, seal: Seal, round_: Round) -> None:
        check_shape(seal, len(head.run.layout))
        self._node = node
        self._sealer = sealer
        self._seal = seal
        seconds = (round_.end - round_.seal) * node.chain.block_time
        self.all_reduce = AllReduce(node.swarm, head.run.layout, seal, [sealer, *validator_peers(node)], seconds)

    async def state_after(self, head: Head, proposal: State | None, *, validating: bool) -> State:
        """`proposal` is the state that this node has sealed in the round. Raises Setback or BadMessage."""
        node = self._node
        seal = self._seal
        step = self._step_from(head, proposal)
        checking = validating and seal.signer != node.wallet.hotkey
        take = step.take if isinstance(step, Step) else None
        with node.phases.timing("all-reduce"):
            await self.all_reduce.run(check_all=checking, publish=node.publish, take=take)
        if self.all_reduce.wrong:
            write_event(node.folder, "wrong-average", round=seal.round, uid=self._sealer.uid, seal=seal.digest)
        with node.phases.timing("step"):
            state = step.state() if isinstance(step, Step) else step
            await asyncio.to_thread(as_sealed, head.state, state, seal)
        if validating:
            await self.all_reduce.test_reducers()
        return state

    def _step_from(self, head: Head, proposal: State | None) -> Step | State:
        """The step that is to be taken, or its end if that is known."""
        if not self._seal.roster:
            return head.state.halted()
        if proposal is not None:
            if proposal.hash == self._seal.state_after:
                return proposal
            proposal.leave_device()  # which has room for two states
        return Step(head.state, head.run.spec.outer, self._seal.round)
