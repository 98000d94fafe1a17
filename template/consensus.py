"""Round timing and which seal counts, as pure functions of the metagraph."""

from dataclasses import dataclass

from template.errors import BadMessage
from template.metagraph import Metagraph, Neuron
from template.protocol import NO_DIGEST, Commitment, Kind, Peer
from template.spec import Timing

SEALERS = 3
COMMIT_MARGIN = 4  # blocks before a deadline at which a write must leave: the head is ahead of the finalized block


@dataclass(frozen=True)
class Round:
    """The blocks at which one round's phases end."""

    number: int
    start: int
    commit: int
    reveal: int
    seal: int
    end: int

    @property
    def stop(self) -> int:
        """Where training stops, to leave time for the commitment."""
        return self.commit - COMMIT_MARGIN

    @property
    def last_call(self) -> int:
        """Where a validator's commitment to its seal must leave."""
        return self.seal - COMMIT_MARGIN

    @property
    def rows_block(self) -> int:
        """The block whose hash seeds the miners' rows: that at which training stopped in the round before."""
        return self.stop - (self.end - self.start)


@dataclass(frozen=True)
class Calendar:
    """Which blocks each round of a run takes."""

    timing: Timing
    start_block: int

    def round(self, number: int) -> Round:
        start = self.start_block + number * self.timing.blocks
        commit = start + self.timing.train
        reveal = commit + self.timing.reveal
        return Round(number, start, commit, reveal, reveal + self.timing.screen, start + self.timing.blocks)

    def round_at(self, block: int) -> Round:
        return self.round(max(0, block - self.start_block) // self.timing.blocks)


@dataclass(frozen=True)
class Claim:
    """A validator and its commitment to a seal."""

    neuron: Neuron
    commitment: Commitment

    @property
    def peer(self) -> Peer:
        return Peer(uid=self.neuron.uid, peer_id=self.commitment.peer_id, address=self.neuron.address)

    @property
    def has_seal(self) -> bool:
        """False for a validator that has only announced its peer ID."""
        return self.commitment.digest != NO_DIGEST


def validators(metagraph: Metagraph, min_stake_share: float = 0.0) -> list[Neuron]:
    """Permit holders with that share of all their stake: the highest stake first, then the lowest UID."""
    permitted = [neuron for neuron in metagraph.neurons if neuron.permit]
    least = min_stake_share * sum(neuron.stake for neuron in permitted)
    return sorted((n for n in permitted if n.stake >= least), key=lambda neuron: (-neuron.stake, neuron.uid))


def claims(metagraph: Metagraph, min_stake_share: float = 0.0) -> list[Claim]:
    """The validators that have committed as validators, in order of rank."""
    found = []
    for neuron in validators(metagraph, min_stake_share):
        try:
            commitment = Commitment.decode(neuron.commitment or b"")
        except BadMessage:
            continue
        if commitment.kind is Kind.SEAL:
            found.append(Claim(neuron, commitment))
    return found


def winner(metagraph: Metagraph, calendar: Calendar, min_stake_share: float) -> Claim | None:
    """The seal that counts: of the newest round whose deadline has passed, by the best-ranked validator on time."""

    def on_time(claim: Claim) -> bool:
        round_ = calendar.round(claim.commitment.round)
        return claim.has_seal and round_.start <= claim.neuron.committed_at <= round_.seal <= metagraph.block

    candidates = filter(on_time, claims(metagraph, min_stake_share))
    return max(candidates, key=lambda claim: claim.commitment.round, default=None)


def leader(metagraph: Metagraph, calendar: Calendar, min_stake_share: float) -> Claim | None:
    """The best-ranked validator that committed a seal within the last round's length, on time or not."""
    since = metagraph.block - calendar.timing.blocks
    return next((c for c in claims(metagraph, min_stake_share) if c.has_seal and c.neuron.committed_at > since), None)


def should_seal(metagraph: Metagraph, hotkey: str, round_number: int, min_stake_share: float) -> bool:
    """Whether `hotkey` is among the three best-ranked validators that are live, which means sealed of late."""
    live = {
        claim.neuron.hotkey
        for claim in claims(metagraph, min_stake_share)
        if claim.has_seal and claim.commitment.round >= round_number - 2
    }
    ranked = [n.hotkey for n in validators(metagraph, min_stake_share) if n.hotkey in live or n.hotkey == hotkey]
    return hotkey in ranked[:SEALERS]


def miners(metagraph: Metagraph) -> list[Neuron]:
    """Everyone who is owed a receipt: all but the owner and the validators."""
    others = {metagraph.owner, *(claim.neuron.hotkey for claim in claims(metagraph))}
    return [neuron for neuron in metagraph.neurons if neuron.hotkey not in others]
