"""Working out a validator's standings again, from its receipts and the openings that it signed."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from template.metagraph import Neuron
from template.operator.records import is_signed
from template.protocol import Receipt, Tally, Verdict
from template.report.journal import OPENINGS_FILE, messages_in
from template.report.segments import Log, Position
from template.scoring.signals import Estimate, Signals
from template.scoring.standings import Opening, Standings
from template.spec import Inner, Spec

Receipts = Mapping[int, Receipt]  # one round's, by UID
MEASURED = (Verdict.MERGED, Verdict.HELD, Verdict.NO_WORK, Verdict.HARMFUL)  # with no signals, these overflowed
OVERFLOWED = Signals(Estimate(math.nan, math.nan), None)


@dataclass(frozen=True)
class Fault:
    """Something in a validator's folder that does not hold up."""

    round: int
    uid: int | None
    what: str

    def __str__(self) -> str:
        return f"Round {self.round}{'' if self.uid is None else f', UID {self.uid}'}: {self.what}"


@dataclass(frozen=True)
class FreshStart:
    """A round that a validator counted without all the evidence that came before it."""

    round: int
    restored: int | None = None  # the round whose standings it went back to, unless it had none

    def __str__(self) -> str:
        held = "no standings" if self.restored is None else f"the standings of round {self.restored}"
        return f"Round {self.round}: the validator signed a fresh start, with {held}"


def signals_of(receipt: Receipt) -> Signals | None:
    work = None if receipt.work is None else Estimate(receipt.work, receipt.work_error or 0)
    if receipt.gain is None:
        return None
    gain = Estimate(receipt.gain, receipt.gain_error or 0)
    return Signals(gain, work, receipt.precision or "fp32", likeness=receipt.likeness or 0.0)


def _counted_signals(receipts: Receipts, inner: Inner) -> dict[int, Signals]:
    counted = {}
    for uid, receipt in receipts.items():
        if stated := signals_of(receipt):
            counted[uid] = replace(stated, size=inner.size_of(receipt.rows or 0))
        elif receipt.verdict in MEASURED:
            counted[uid] = OVERFLOWED
    return counted


def miners_of(receipts: Receipts) -> list[Neuron]:
    return [Neuron(receipt.uid, receipt.hotkey, receipt.registered_at) for receipt in receipts.values()]


def _alike(one: Standings, other: Standings) -> bool:
    """Whether the standings are equal but for the last bits, in which two machines may differ."""

    def shape(standings: Standings) -> object:
        counts = {
            key: (len(each.rounds), each.earlier.rounds, each.missed, each.probation)
            for key, each in standings.miners.items()
        }
        return counts, standings.hotkeys, [vote.hotkey for vote in standings.votes]

    def figures(standings: Standings) -> Iterator[float]:
        for vote in standings.votes:
            yield from (vote.size, vote.work, vote.error, vote.likeness)
        for key in sorted(standings.miners):
            yield standings.miners[key].earlier.total
            for evidence in standings.miners[key].rounds:
                yield from dict(evidence).values()

    pairs = zip(figures(one), figures(other), strict=True)
    return shape(one) == shape(other) and all(math.isclose(a, b, abs_tol=1e-9) for a, b in pairs)


class _OpeningEntry(NamedTuple):
    start: Position
    after: int | None  # the last round that its standings count


class Recount:
    """Recomputes a run's weights, round by round. After a missed round it has no standings until the next opening."""

    def __init__(
        self, folder: Path, run: str, signer: str, tallies: Mapping[int, str], first_step: float, first_kept: int
    ) -> None:
        """`tallies` has their digests, by round. Those from before round `first_kept` may have been dropped.

        Up to round `first_step`, the run has no past to leave behind.
        """
        self._log = Log(folder / OPENINGS_FILE)
        self._run = run
        self._first_step = first_step
        self._openings: dict[int, _OpeningEntry] = {}  # by round
        for block in self._log.forwards():
            for opening in messages_in(block, Opening):
                if tallies.get(opening.round) == opening.tally and is_signed(opening, signer):
                    after = opening.standings.round if opening.standings.counted else None
                    self._openings[opening.round] = _OpeningEntry(block.start, after)
        self._tallies = tallies
        self._previous = dict(zip(sorted(tallies), [None, *sorted(tallies)], strict=False))
        self._first_kept = first_kept
        self._edge = self._after_dropped_tallies()
        if self._edge in self._openings and (after := self._openings[self._edge].after) and after < first_kept:
            self._previous[self._edge] = after
        self._gone_back_to: dict[int | None, Standings | None] = {
            entry.after: None for number, entry in self._openings.items() if entry.after != self._previous[number]
        }
        self._standings: Standings | None = Standings(run=run)
        self.unchecked: list[int] = []  # the rounds whose weights it could not work out

    def _after_dropped_tallies(self) -> int | None:
        """The round of the first tally after those that were dropped, if any were."""
        edge = min((number for number in self._tallies if number >= self._first_kept), default=None)
        return edge if self._first_kept and edge and self._previous[edge] != edge - 1 else None

    @property
    def began_empty(self) -> bool:
        """Whether the validator has signed that it had no standings before its first tally."""
        entry = self._openings.get(min(self._tallies))
        return entry is not None and entry.after is None

    @property
    def fresh_starts(self) -> list[FreshStart]:
        return [
            FreshStart(number, entry.after)
            for number, entry in sorted(self._openings.items())
            if entry.after != self._previous[number] or (entry.after is None and number > self._first_step)
        ]

    def miss_a_round(self) -> None:
        self._standings = None

    def leave_unweighed(self, number: int) -> None:
        self.miss_a_round()
        self.unchecked.append(number)

    def _stated(self, number: int) -> Standings | None:
        entry = self._openings.get(number)
        if entry is None or (block := self._log.block_at(entry.start)) is None:
            return None
        openings = messages_in(block, Opening, re.compile(self._tallies[number].encode()))
        return next((opening.standings.migrated() for opening in openings if opening.round == number), None)

    def _open(self, number: int) -> Iterator[Fault]:
        """Stated standings are taken on trust only where the receipts that led to them are no longer kept."""
        if (stated := self._stated(number)) is None:
            return
        if not stated.counted:
            self._standings = Standings(run=self._run)
            return
        goes_on = stated.round == self._previous[number]
        found = self._standings if goes_on else self._gone_back_to[stated.round]
        counted_before = (stated.round in self._tallies or stated.round < self._first_kept) and stated.round < number
        if not counted_before or (found is not None and not _alike(stated, found)):
            yield Fault(number, None, "the standings that it began with do not follow from its receipts")
        self._standings = found or stated

    def check(self, tally: Tally, receipts: Receipts, spec: Spec) -> Iterator[Fault]:
        if tally.round == self._edge:
            self.miss_a_round()
        yield from self._open(tally.round)
        if (before := self._standings) is None:
            self.unchecked.append(tally.round)
            return
        miners = miners_of(receipts)
        signals = _counted_signals(receipts, spec.inner)
        verdicts = {uid: receipt.verdict for uid, receipt in receipts.items()}
        gain = Estimate(*tally.reference_gain)
        self._standings = before.after(tally.round, miners, verdicts, signals, gain, spec)
        if tally.round in self._gone_back_to:
            self._gone_back_to[tally.round] = self._standings
        for uid, share in self._standings.shares(miners).items():
            if not math.isclose(share, receipts[uid].weight, abs_tol=1e-9):
                yield Fault(tally.round, uid, f"its weight is {receipts[uid].weight:.6f}; the signals give {share:.6f}")
