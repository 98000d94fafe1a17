"""The local chain's state, and the rules of the real runtime that a subnet meets.

It departs from the real chain on purpose: nothing costs TAO, a loopback address may be published, emission adds to no
one's stake, and timelocked weights come with their plain text, since there is no drand beacon to open them.
It has no clock and no randomness.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from template.chain.limits import COMMITMENT_FLOOR, COMMITMENT_SPACE, UNREVEALED_COMMITS
from template.chain.local.lines import block_of
from template.devnet.chain.epoch import Pay, Vote, pay_out

RAO = 10**9
COMMITMENT_FIELD = 128
SHIELD_BLOCKS = 3  # for which a key that shields calls can be used, from the block that shows it
REVEAL_OFFSET = 3  # blocks into an epoch, for which the SDK times the beacon's pulse


class Rejected(Exception):
    """The message starts with the runtime's own name for the error."""


def _require(condition: object, error: str) -> None:
    if not condition:
        raise Rejected(error)


class Rules(BaseModel, frozen=True):
    """The subnet's hyperparameters, and how the local chain keeps time."""

    netuid: int = 1
    block_time: float = 12.0
    finality_lag: int = 2
    history: int = 256
    tempo: int = 360
    max_uids: int = 256
    max_validators: int = 64
    stake_threshold: int = 1000 * RAO
    burn: int = 0  # what a registration is said to cost
    immunity: int = 4096
    commitment_space: int = COMMITMENT_SPACE
    weights_interval: int = 100
    serving_interval: int = 50
    min_weights: int = 1
    weights_version: int = 0
    commit_reveal: bool = False
    reveal_epochs: int = 1
    activity_cutoff: int = 5000  # blocks for which a validator's stake counts after its last weights
    started: bool = True  # a new subnet emits nothing until its owner starts it
    emission: int = RAO * 82 // 100  # for each block, after the owner's cut
    price: float = 0.01  # of the subnet's token, in TAO


@dataclass(frozen=True)
class Slot:
    """One UID."""

    hotkey: str
    coldkey: str
    registered_at: int
    last_update: int
    stake: int = 0
    permit: bool = False
    axon: dict[str, int] | None = None
    weights: tuple[tuple[int, int], ...] = ()
    commitment: dict[str, Any] | None = None
    space_used: tuple[int, int] = (0, 0)  # an epoch, and the commitment bytes charged in it


@dataclass(frozen=True)
class Timelocked:
    """Weights that have been committed, and wait to be revealed."""

    hotkey: str
    reveal_at: int
    plain: dict[str, Any] | None  # the arguments of plain weights; None if the commit cannot be opened
    committed_at: int = 0


@dataclass(frozen=True)
class BlockFacts:
    """What a block left, beside its slots."""

    owner: str | None
    pay: Mapping[str, Pay]
    timelocked: tuple[Timelocked, ...]
    weights_set: tuple[int, ...]  # the UIDs whose weights were set in it


@dataclass
class Ledger:
    """One subnet. `history` holds the slots as each recent block left them."""

    rules: Rules
    slots: list[Slot]
    head: int = 0
    salt: str = ""  # makes block hashes differ between chains
    nonces: dict[str, int] = field(default_factory=dict)
    history: dict[int, tuple[Slot, ...]] = field(default_factory=dict)
    owner: str | None = None  # a hotkey; that of UID 0 if None
    timelocked: list[Timelocked] = field(default_factory=list)
    pay: Mapping[str, Pay] = field(default_factory=dict)  # by hotkey, in the last epoch

    def __post_init__(self) -> None:
        self._weights_set: list[int] = []  # in the open block
        self._held = range(0)  # the heights through which finality stands still
        for block in range(max(0, self.head + 1 - self.rules.history), self.head + 1):
            self.history.setdefault(block, tuple(self.slots))
        self.facts = dict.fromkeys(self.history, self._present_facts())  # by block

    def _present_facts(self) -> BlockFacts:
        return BlockFacts(self.owner, self.pay, tuple(self.timelocked), tuple(self._weights_set))

    @property
    def finalized(self) -> int:
        return max(0, (self._held.start if self.head in self._held else self.head) - self.rules.finality_lag)

    @property
    def is_finality_held(self) -> bool:
        """Whether the newest block has left the finalized one as it was."""
        return self.head in self._held[1:]

    def hold_finality(self, blocks: int) -> None:
        """That many blocks are made with none finalized. The next makes up for them all at once."""
        self._held = range(self.head, self.head + blocks + 1)

    @property
    def epoch(self) -> int:
        return self.head // self.rules.tempo

    def hash_of(self, block: int) -> str:
        """The last four bytes are the height, so that a hash leads back to its block with no table."""
        _require(0 <= block <= self.head, f"UnknownBlock: {block}")
        return f"0x{hashlib.sha256(f'{self.salt}{block}'.encode()).hexdigest()[:56]}{block:08x}"

    def shield_key(self, block: int) -> bytes:
        """A well-formed ML-KEM-768 key, which ends in its seed. Each block has another."""
        return bytes(1152) + bytes.fromhex(self.hash_of(block).removeprefix("0x"))

    @property
    def shield_keys(self) -> list[bytes]:
        """Those with which a call that is sent now can be opened."""
        return [self.shield_key(block) for block in range(max(0, self.head + 1 - SHIELD_BLOCKS), self.head + 1)]

    def at(self, block_hash: str | None) -> tuple[int, tuple[Slot, ...]]:
        block = self.head if block_hash is None else block_of(block_hash)
        _require(block in self.history, f"StateDiscarded: only the last {self.rules.history} blocks are kept")
        return block, self.history[block]

    def owner_at(self, block: int) -> str:
        return self.facts[block].owner or self.history[block][0].hotkey

    def open_block(self) -> None:
        self.head += 1
        self._weights_set = []
        self._reveal()
        if self.head % self.rules.tempo == 0:
            self._run_epoch()
            self.grant_permits()

    def close_block(self) -> None:
        self.history[self.head] = tuple(self.slots)
        self.facts[self.head] = self._present_facts()
        for kept in (self.history, self.facts):
            kept.pop(self.head - self.rules.history, None)

    @property
    def paid_out_at(self) -> int:
        """The first epoch that will pay by all the weights that have been sent."""
        shown_at = max([self.head, *(commit.reveal_at for commit in self.timelocked)])
        return shown_at - shown_at % self.rules.tempo + self.rules.tempo

    def set_stake(self, hotkey: str, stake: int) -> None:
        """In rao. It shows from the next block, and permits follow at the next epoch."""
        self.change(self.uid_of(hotkey), stake=stake)

    def set_owner(self, hotkey: str) -> None:
        """It shows from the next block. The hotkey need not have a UID."""
        self.owner = hotkey

    def trim(self, most: int) -> None:
        """As the owner can: evict those that earn least until `most` are left. The rest move down to close the gaps.

        Weights that are still hidden keep the old UIDs, as on the real chain.
        """
        exposed = sorted(self._exposed(), key=lambda uid: (self._worth(uid)[0], -uid))
        excess = max(0, len(self.slots) - most)
        _require(excess <= len(exposed), "TrimmingWouldExceedMaxImmunePercentage")
        kept = [uid for uid in range(len(self.slots)) if uid not in exposed[:excess]]
        moved = {old: new for new, old in enumerate(kept)}
        self.slots = [
            replace(slot, weights=tuple((moved[dest], weight) for dest, weight in slot.weights if dest in moved))
            for slot in map(self.slots.__getitem__, kept)
        ]
        self.rules = self.rules.model_copy(update={"max_uids": most})

    def _is_owner(self, hotkey: str) -> bool:
        return hotkey == (self.owner or self.slots[0].hotkey)

    def _has_enough_stake(self, slot: Slot) -> bool:
        return slot.stake >= self.rules.stake_threshold or self._is_owner(slot.hotkey)

    def _reveal(self) -> None:
        """Weights are checked only now, and no one is told of a failure."""
        due = [commit for commit in self.timelocked if commit.reveal_at <= self.head]
        self.timelocked = [commit for commit in self.timelocked if commit.reveal_at > self.head]
        for commit in due:
            if commit.plain is not None:
                with suppress(Rejected):
                    self._apply_weights(self._staked(commit.hotkey), **commit.plain)

    def _vote(self, uid: int) -> Vote:
        """Weight on oneself does not count, but for the owner.

        Nor does that on a UID that has changed hands since the last weights, or since any that are still hidden.
        """
        slot = self.slots[uid]
        since = min([slot.last_update, *(c.committed_at for c in self.timelocked if c.hotkey == slot.hotkey)])
        weights = {
            dest: weight
            for dest, weight in slot.weights
            if (dest != uid or self._is_owner(slot.hotkey)) and self.slots[dest].registered_at < since
        }
        is_active = self.head - slot.last_update <= self.rules.activity_cutoff
        return Vote(uid, slot.stake if is_active and self._has_enough_stake(slot) else 0, weights)

    def _run_epoch(self) -> None:
        rules = self.rules
        votes = [self._vote(uid) for uid, slot in enumerate(self.slots) if slot.permit or self._is_owner(slot.hotkey)]
        emission = rules.emission * rules.tempo if rules.started else 0
        self.pay = {self.slots[uid].hotkey: pay for uid, pay in pay_out(votes, emission).items()}

    def grant_permits(self) -> None:
        """Each epoch, permits go to the highest stakes that reach the threshold."""
        staked = [slot for slot in self.slots if slot.stake >= self.rules.stake_threshold]
        best = {slot.hotkey for slot in sorted(staked, key=lambda slot: -slot.stake)[: self.rules.max_validators]}
        self.slots = [replace(slot, permit=slot.hotkey in best) for slot in self.slots]

    def uid_of(self, hotkey: str, error: str = "HotKeyNotRegisteredInSubNet") -> int:
        for uid, slot in enumerate(self.slots):
            if slot.hotkey == hotkey:
                return uid
        raise Rejected(error)

    def change(self, uid: int, **changes: Any) -> None:
        self.slots[uid] = replace(self.slots[uid], **changes)

    def dispatch(self, signer: str, nonce: int, function: str, params: dict[str, Any]) -> None:
        """Apply one call in the open block. Raises Rejected."""
        _require(nonce == self.nonces.get(signer, 0), "Stale: the nonce has been used")
        self.nonces[signer] = nonce + 1
        if function == "MevShield.submit_encrypted":  # what it carries is a call of its own
            return
        calls: dict[str, Callable[..., None]] = {
            "SubtensorModule.burned_register": self._register,
            "SubtensorModule.register_limit": self._register_within,
            "SubtensorModule.serve_axon": self._serve_axon,
            "SubtensorModule.set_mechanism_weights": self._set_weights,
            "SubtensorModule.commit_timelocked_mechanism_weights": self._commit_weights,
            "Commitments.set_commitment": self._set_commitment,
        }
        _require(function in calls, f"CallFiltered: the local chain has no {function}")
        _require(params.pop("netuid") == self.rules.netuid, "SubnetNotExists")
        calls[function](signer, **params)

    def _register_within(self, coldkey: str, hotkey: str, limit_price: int) -> None:
        _require(self.rules.burn <= limit_price, "RegistrationPriceLimitExceeded")
        self._register(coldkey, hotkey)

    def _register(self, coldkey: str, hotkey: str) -> None:
        _require(all(slot.hotkey != hotkey for slot in self.slots), "HotKeyAlreadyRegisteredInSubNet")
        newcomer = Slot(hotkey, coldkey, registered_at=self.head, last_update=self.head)
        if len(self.slots) < self.rules.max_uids:
            self.slots.append(newcomer)
            return
        exposed = self._exposed()
        _require(exposed, "NoNeuronIdAvailable")
        pruned = min(exposed, key=self._worth)
        self.slots[pruned] = newcomer
        for uid, slot in enumerate(self.slots):
            self.change(uid, weights=tuple(pair for pair in slot.weights if pair[0] != pruned))

    def _exposed(self) -> list[int]:
        """The UIDs that can be evicted."""
        return [
            uid
            for uid, slot in enumerate(self.slots)
            if not (self._is_owner(slot.hotkey) or slot.permit)
            if self.head - slot.registered_at >= self.rules.immunity
        ]

    def _worth(self, uid: int) -> tuple[int, int]:
        """Its emission, and then the weight on it."""
        weight = sum(dict(slot.weights).get(uid, 0) * slot.stake for slot in self.slots)
        return self.pay.get(self.slots[uid].hotkey, Pay()).emission, weight

    def _serve_axon(self, hotkey: str, **axon: int) -> None:
        uid = self.uid_of(hotkey, "HotKeyNotRegisteredInNetwork")
        _require(axon["ip"], "InvalidIpAddress")
        _require(axon["port"], "InvalidPort")
        last = self.slots[uid].axon
        _require(last is None or self.head - last["block"] >= self.rules.serving_interval, "ServingRateLimitExceeded")
        self.change(uid, axon=axon | {"block": self.head})

    def _set_commitment(self, hotkey: str, info: dict[str, Any]) -> None:
        uid = self.uid_of(hotkey, "AccountNotAllowedCommit")
        sizes = [len(value) // 2 - 1 for entry in info["fields"] for value in entry.values()]
        _require(all(size <= COMMITMENT_FIELD for size in sizes), "BadEncoding: a raw field holds at most 128 bytes")
        epoch = self.epoch
        last_epoch, used = self.slots[uid].space_used
        used = used * (epoch == last_epoch) + max(COMMITMENT_FLOOR, sum(sizes))
        _require(used <= self.rules.commitment_space, "SpaceLimitExceeded")
        self.change(uid, commitment={"deposit": 0, "block": self.head, "info": info}, space_used=(epoch, used))

    def _staked(self, hotkey: str) -> int:
        uid = self.uid_of(hotkey)
        _require(self._has_enough_stake(self.slots[uid]), "NotEnoughStakeToSetWeights")
        return uid

    def _due(self, hotkey: str, error: str) -> int:
        uid = self._staked(hotkey)
        last = self.slots[uid].last_update
        _require(last == 0 or self.head - last >= self.rules.weights_interval, error)
        return uid

    def _apply_weights(self, uid: int, dests: list[int], weights: list[int], version_key: int, **_: int) -> None:
        slot = self.slots[uid]
        _require(version_key >= self.rules.weights_version, "IncorrectWeightVersionKey")
        _require(len(dests) == len(weights), "WeightVecNotEqualSize")
        _require(len(set(dests)) == len(dests), "DuplicateUids")
        _require(all(dest < len(self.slots) for dest in dests), "UidVecContainInvalidOne")
        if dests != [uid]:
            _require(slot.permit or self._is_owner(slot.hotkey), "NeuronNoValidatorPermit")
            _require(len(dests) >= min(self.rules.min_weights, len(self.slots)), "WeightVecLengthIsLow")
        self.change(uid, weights=tuple(zip(dests, weights, strict=True)))
        self._weights_set.append(uid)

    def _set_weights(self, hotkey: str, **plain: Any) -> None:
        _require(not self.rules.commit_reveal, "CommitRevealEnabled")
        uid = self._due(hotkey, "SettingWeightsTooFast")
        self._apply_weights(uid, **plain)
        self.change(uid, last_update=self.head)

    def _commit_weights(self, hotkey: str, plain: dict[str, Any] | None = None, **_: object) -> None:
        rules = self.rules
        _require(rules.commit_reveal, "CommitRevealDisabled")
        uid = self._due(hotkey, "CommittingWeightsTooFast")
        reveal_at = (self.epoch + rules.reveal_epochs) * rules.tempo + REVEAL_OFFSET
        earlier = sum(commit.hotkey == hotkey and commit.reveal_at == reveal_at for commit in self.timelocked)
        _require(earlier < UNREVEALED_COMMITS, "TooManyUnrevealedCommits")
        self.timelocked.append(Timelocked(hotkey, reveal_at, plain, committed_at=self.head))
        self.change(uid, last_update=self.head)
