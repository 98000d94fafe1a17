"""`waggle audit`: checking a validator's folder against its own signatures, seals and kept updates."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from template.averaging.parts import Layout
from template.averaging.state import State
from template.chain.keys import verify
from template.data.dataset import SHARD_FOLDER, Dataset
from template.errors import BadMessage, WaggleError
from template.incentive.judge import Case, Judge, Submission
from template.incentive.signals import Estimate, Signals, least_gain
from template.incentive.standings import Standings, evidence_of
from template.metagraph import Neuron
from template.operator.replay import Replay
from template.protocol import Charter, DataIndex, Manifest, Receipt, Seal, Signed, Tally, Verdict
from template.report.journal import read_events, read_receipts
from template.settings import Compute
from template.storage.blobs import PUBLIC, Blobs
from template.swarm.identity import signed_by_peer
from template.training.inputs import located
from template.training.learner import Learner

TOLERANCE = 0.05  # standard errors by which another device may measure differently in fp32
HALF_TOLERANCE = 0.25  # and by which a receipt in 16 bits may differ from fp32, in which every audit measures
M = TypeVar("M", bound=Signed)
Receipts = Mapping[int, Receipt]  # one round's, by UID


@dataclass(frozen=True)
class Fault:
    """Something in a validator's folder that does not hold up."""

    round: int
    uid: int | None
    what: str

    def __str__(self) -> str:
        return f"Round {self.round}{'' if self.uid is None else f', UID {self.uid}'}: {self.what}"


def _signals(receipt: Receipt) -> Signals | None:
    work = None if receipt.work is None else Estimate(receipt.work, receipt.work_error or 0)
    if receipt.gain is None:
        return None
    return Signals(Estimate(receipt.gain, receipt.gain_error or 0), work, receipt.precision or "fp32")


def _miners(receipts: Receipts) -> list[Neuron]:
    return [Neuron(receipt.uid, receipt.hotkey, receipt.registered_at) for receipt in receipts.values()]


def _signed(message: Signed, signer: str) -> bool:
    with suppress(BadMessage):
        return bool(message.verified(verify, signer))
    return False


class Audit:
    """Audits the run that the validator scored last."""

    def __init__(self, folder: Path, data: Path | None, compute: Compute) -> None:
        self._blobs = Blobs(folder / "blobs")
        receipts = list(read_receipts(folder))
        tallies = sorted(self._public(Tally), key=lambda tally: tally.round)
        joins = read_events(folder, "join")
        if not (tallies and joins):
            raise WaggleError(f"{folder} is not the folder of a validator that has scored a round. Name one that is.")
        self._signer = joins[-1]["hotkey"]
        run = tallies[-1].run
        self._tallies = {tally.round: tally for tally in tallies if tally.run == run}
        self._seals = {seal.digest: seal for seal in self._public(Seal)}
        self._receipts: defaultdict[int, dict[int, Receipt]] = defaultdict(dict)
        self._repeated = []
        for receipt in (receipt for receipt in receipts if receipt.run == run):
            if self._receipts[receipt.round].setdefault(receipt.uid, receipt) != receipt:
                self._repeated.append(Fault(receipt.round, receipt.uid, "the log has two receipts that differ"))
        self._compute = compute.model_copy(update={"score_precision": "fp32"})
        self._charter = ""
        self._model = compute.model or (joins[-1]["model"] and Path(joins[-1]["model"]))
        if shards := data or joins[-1]["data"]:
            Dataset.open(Path(shards))
            self._blobs.include(Path(shards, SHARD_FOLDER))
        self._standings = Standings(run=run)
        self.rounds = sorted({*self._tallies, *self._receipts})
        self.measured: list[int] = []  # the rounds whose updates were still there to measure again

    def _work_under(self, digest: str) -> None:
        """Take up a charter, of which an amended run has several."""
        charter = Charter.decode(self._blobs.get(digest))
        self._charter = digest
        self._spec = located(charter.spec, self._model)
        self._dataset = Dataset(DataIndex.decode(self._blobs.get(charter.data)), lambda b: self._blobs.get(b.digest))
        learner = Learner(self._spec, self._dataset.index, self._compute)
        self._judge = Judge(learner, self._dataset)
        self._layout = Layout(self._spec.codec, learner.size)
        self._replay = Replay(self._blobs, self._seals, self._spec, self._layout)

    def _public(self, kind: type[M]) -> Iterator[M]:
        for path in (self._blobs.folder / PUBLIC).glob("[0-9a-f]*"):
            with suppress(BadMessage):  # a message of another kind
                yield kind.decode(self._blobs.find(path.name) or b"")

    def check_seals(self) -> Iterator[Fault]:
        yield from self._repeated
        for seal in self._seals.values():
            parent = self._seals.get(seal.parent or "")
            if not _signed(seal, seal.signer):
                yield Fault(seal.round, None, "a seal's signature is wrong")
            if parent and not (parent.state_after == seal.state_before and parent.round < seal.round):
                yield Fault(seal.round, None, "a seal does not go on from its parent")
            if seal.signer == self._signer and seal.parent and not parent:
                yield Fault(seal.round, None, "the parent of this validator's seal is missing or altered")
            if seal.signer == self._signer and seal.tally and self._blobs.find(seal.tally) is None:
                yield Fault(seal.round, None, "the tally that its seal names is missing or altered")

    def check_round(self, number: int) -> Iterator[Fault]:
        """Rounds must be checked in order, since each builds on the standings of the last."""
        receipts = self._receipts[number]
        tally = self._tallies.get(number)
        if tally is None or not _signed(tally, self._signer):
            yield Fault(number, None, "no signed tally covers its receipts")
            return
        if not signed_by_peer(tally.peer_id, Tally.seeding(tally.deadline_hash), bytes.fromhex(tally.seed)):
            yield Fault(number, None, "its seed does not follow from the deadline block")
        for uid in sorted({*receipts, *tally.receipts}):
            if uid not in receipts:
                yield Fault(number, uid, "its receipt is missing from the log")
            elif not _signed(receipts[uid], self._signer) or receipts[uid].digest != tally.receipts.get(uid):
                yield Fault(number, uid, "its receipt is not the one that the validator signed and tallied")
        if tally.charter != self._charter:
            self._work_under(tally.charter)
        yield from self._check_weights(tally, receipts)
        if not all(digest in self._blobs for digest in tally.reference):
            return
        try:
            state = self._replay.to(tally.base)
        except BadMessage as error:
            yield Fault(number, None, f"its base state cannot be replayed: {error}")
            return
        if state is not None:
            yield from self._measure_again(tally, receipts, state)
            self.measured.append(number)

    def _check_weights(self, tally: Tally, receipts: Receipts) -> Iterator[Fault]:
        miners = _miners(receipts)
        before = self._standings
        signals = {uid: stated for uid, receipt in receipts.items() if (stated := _signals(receipt))}
        evidence = evidence_of(signals, Estimate(*tally.reference_gain), before.shares(miners))
        skipped = {uid for uid, receipt in receipts.items() if receipt.verdict is Verdict.SKIPPED}
        self._standings = before.after(tally.round, miners, evidence, self._spec.scoring.window, skipped)
        for uid, share in self._standings.shares(miners).items():
            if not math.isclose(share, receipts[uid].weight, abs_tol=1e-9):
                yield Fault(tally.round, uid, f"its weight is {receipts[uid].weight:.6f}; the signals give {share:.6f}")

    def _measure_again(self, tally: Tally, receipts: Receipts, state: State) -> Iterator[Fault]:
        blobs = self._blobs
        entries = {}
        for uid, receipt in receipts.items():
            # Work can overflow after the seal. That leaves an update that was merged with no signals.
            if _signals(receipt) is None and receipt.verdict is not Verdict.MERGED:
                continue
            if (raw := blobs.find(receipt.manifest or "")) is None:
                yield Fault(tally.round, uid, "the update that its receipt names is missing")
                continue
            manifest = Manifest.decode(raw)
            if not _signed(manifest, receipt.hotkey) or manifest.round != tally.round:
                yield Fault(tally.round, uid, "its receipt names an update that its hotkey did not send in that round")
            stream = self._dataset.stream(self._spec, tally.rows_hash, manifest.signer, tally.round)
            entries[uid] = Submission.of(manifest, stream, blobs.get)
        case = Case(tally.round, state, _miners(receipts), entries, list(map(blobs.get, tally.reference)), tally.seed)
        stated = {uid: signals for uid in entries if (signals := _signals(receipts[uid]))}
        measured = self._judge.measure(case, with_work=[uid for uid in stated if stated[uid].work])
        reference = measured.reference_gain
        loosest = max(map(_tolerance, stated.values()), default=TOLERANCE)
        if stated and not _close(reference, Estimate(*tally.reference_gain), loosest):
            yield Fault(tally.round, None, "the reference's gain measures differently")
        for uid, finding in measured.findings.items():
            if uid in stated:
                agrees = finding.signals is not None and _agree(stated[uid], finding.signals, reference)
            else:
                agrees = finding.signals is not None and not finding.signals.finite
            if not agrees:
                yield Fault(tally.round, uid, "its gain or work measures differently from its receipt")
        for seal in self._seals.values():
            if (seal.signer, seal.round) == (self._signer, tally.round):
                yield from self._check_average(seal, receipts, entries, state)

    def _check_average(
        self, seal: Seal, receipts: Receipts, entries: Mapping[int, Submission], state: State
    ) -> Iterator[Fault]:
        """That what was scored is what was averaged."""
        sealed = {member.peer.uid: member.manifest for member in seal.roster}
        merged = {uid: receipts[uid].manifest for uid in entries if receipts[uid].verdict is Verdict.MERGED}
        for uid in sorted(uid for uid in {*sealed, *merged} if sealed.get(uid) != merged.get(uid)):
            yield Fault(seal.round, uid, "its receipt and the seal's roster disagree")
        if sealed == merged:
            scales = [member.scale for member in seal.roster]
            layout = self._layout.at(seal.round)
            parts = (layout.reduce(i, (entries[u].part(i) for u in sealed), scales) for i in range(len(layout)))
            if (state.step(parts, self._spec.outer, seal.round) if sealed else state.halted()).hash != seal.state_after:
                yield Fault(seal.round, None, "the scored updates do not average to the sealed state")


def _tolerance(stated: Signals) -> float:
    return TOLERANCE if stated.precision == "fp32" else HALF_TOLERANCE


def _close(one: Estimate, other: Estimate, tolerance: float) -> bool:
    return max(abs(one.value - other.value), abs(one.error - other.error)) <= tolerance * min(one.error, other.error)


def _agree(stated: Signals, found: Signals, reference: Estimate) -> bool:
    """A gain at the very edge of what has its work measured may have fallen on either side of it."""
    tolerance = _tolerance(stated)
    # `least_gain` moves with the reference's gain, and with up to five times its error.
    edge = tolerance * (found.gain.error + 6 * reference.error)
    above = found.gain.value - least_gain(reference)
    if not _close(stated.gain, found.gain, tolerance):
        return False
    if stated.work is None:
        return above <= edge
    return above >= -edge and found.work is not None and _close(stated.work, found.work, tolerance)
