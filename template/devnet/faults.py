"""Faults, each set off by the block at a named point in a round. As a program, a miner that lies when told to."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

import psutil

from template.consensus import Calendar, Round
from template.devnet.cheats import BadReducer
from template.devnet.history import calendar_of
from template.devnet.processes import Member, signal_group
from template.devnet.subnet import Devnet
from template.node.node import launch
from template.tasks import together

LIE_FILE = "lie"


class Harm(StrEnum):
    KILL = "kill"  # the neuron and its daemon, which are then started again from `argv`
    FREEZE = "freeze"
    CUT = "cut"  # the neuron goes on, but no byte passes between it and any peer
    KILL_DAEMON = "kill-daemon"
    LIE = "lie"
    STALL = "stall"  # the chain, which also stops answering on every open connection


class Point(StrEnum):
    TRAINING = "training"
    COMMITTED = "committed"
    REVEALING = "revealing"
    SCREENING = "screening"
    SEALED = "sealed"  # the seal is on chain, and no one has fetched it
    REDUCING = "reducing"

    def block(self, round_: Round) -> int:
        """The finalized height that marks it."""
        blocks = (round_.start + 1, round_.commit - 1, round_.commit, round_.reveal, round_.seal - 1, round_.seal)
        return blocks[list(Point).index(self)]


@dataclass(frozen=True)
class Fault:
    round: int
    point: Point
    harm: Harm
    target: str  # a member's name, or "chain"
    blocks: int  # how long it lasts


async def able_to_lie(members: Sequence[Member]) -> None:
    for member in members:
        member.argv = [__name__ if word == "neurons.miner" else word for word in member.argv]


class Saboteur:
    def __init__(self, net: Devnet) -> None:
        self._net, self._ledger = net, net.local.ledger
        self._alarms: list[tuple[int, asyncio.Event]] = []
        self.done: list[Fault] = []  # those that found their target
        net.local.on_block.append(self._ring)

    def _ring(self, _: bool) -> None:
        for block, alarm in self._alarms:
            if block <= self._ledger.finalized:
                alarm.set()
        self._alarms = [(block, alarm) for block, alarm in self._alarms if not alarm.is_set()]

    async def until(self, block: int) -> None:
        """Those who wait here wake before any neuron hears of the block."""
        if block > self._ledger.finalized:
            self._alarms.append((block, alarm := asyncio.Event()))
            await alarm.wait()

    async def calendar(self) -> Calendar:
        while (calendar := calendar_of(self._ledger.slots, self._net.members)) is None:
            await self.until(self._ledger.finalized + 1)
        return calendar

    async def run(self, faults: Sequence[Fault]) -> None:
        """Returns once the last fault is over."""
        calendar = await self.calendar()
        await together(self._inflict(fault, fault.point.block(calendar.round(fault.round))) for fault in faults)

    async def _inflict(self, fault: Fault, block: int) -> None:
        await self.until(block)
        local, crew = self._net.local, self._net.crew
        if fault.harm is Harm.STALL:
            local.stall(fault.blocks * self._ledger.rules.block_time)
            self.done.append(fault)
            return
        (member,) = (member for member in self._net.members if member.name == fault.target)
        process = crew.processes[member.name]
        with suppress(psutil.NoSuchProcess, IndexError):  # it is down, or has no daemon yet
            daemon = psutil.Process(process.pid).children()[0]
            self.done.append(fault)
            match fault.harm:
                case Harm.KILL:
                    signal_group(process, signal.SIGKILL)
                    await asyncio.gather(process.wait(), self.until(block + fault.blocks))
                    await crew.start(member)
                    local.quorum = len(self._net.members)  # blocks take their full time while it starts
                case Harm.FREEZE:
                    signal_group(process, signal.SIGSTOP)
                    await self.until(block + fault.blocks)
                    signal_group(process, signal.SIGCONT)
                case Harm.CUT:
                    daemon.suspend()
                    await self.until(block + fault.blocks)
                    daemon.resume()
                case Harm.KILL_DAEMON:
                    daemon.kill()
                case Harm.LIE:
                    (member.dir / LIE_FILE).touch()
                    await self.until(block + fault.blocks)
                    (member.dir / LIE_FILE).unlink(missing_ok=True)


if __name__ == "__main__":
    launch("miner", lambda node: BadReducer(node, (node.folder / LIE_FILE).exists).run(), sys.argv[1:])
