"""The local chain's state, and the rules of the real runtime that a subnet meets.

It departs from the real chain on purpose in three ways: nothing costs TAO, a loopback address may be published,
and timelocked weights are taken but never revealed, since that needs the drand beacon.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

RAO = 10**9
COMMITMENT_FLOOR = 100  # bytes that even the smallest commitment is charged
COMMITMENT_FIELD = 128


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
    commitment_space: int = 3100
    weights_interval: int = 100
    serving_interval: int = 50
    min_weights: int = 1
    weights_version: int = 0
    commit_reveal: bool = False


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


@dataclass
class Ledger:
    """One subnet, owned by UID 0. `history` holds the slots as each recent block left them."""

    rules: Rules
    slots: list[Slot]
    head: int = 0
    salt: str = ""  # makes block hashes differ between chains
    nonces: dict[str, int] = field(default_factory=dict)
    history: dict[int, tuple[Slot, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for block in range(max(0, self.head + 1 - self.rules.history), self.head + 1):
            self.history.setdefault(block, tuple(self.slots))

    @property
    def finalized(self) -> int:
        return max(0, self.head - self.rules.finality_lag)

    def hash_of(self, block: int) -> str:
        """The last four bytes are the height, so that a hash leads back to its block with no table."""
        _require(0 <= block <= self.head, f"UnknownBlock: {block}")
        return f"0x{hashlib.sha256(f'{self.salt}{block}'.encode()).hexdigest()[:56]}{block:08x}"

    def at(self, block_hash: str | None) -> tuple[int, tuple[Slot, ...]]:
        block = self.head if block_hash is None else int(block_hash[-8:], 16)
        _require(block in self.history, f"StateDiscarded: only the last {self.rules.history} blocks are kept")
        return block, self.history[block]

    def open_block(self) -> None:
        self.head += 1
        if self.head % self.rules.tempo == 0:
            self.grant_permits()

    def close_block(self) -> None:
        self.history[self.head] = tuple(self.slots)
        self.history.pop(self.head - self.rules.history, None)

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
        calls: dict[str, Callable[..., None]] = {
            "SubtensorModule.burned_register": self._register,
            "SubtensorModule.serve_axon": self._serve_axon,
            "SubtensorModule.set_mechanism_weights": self._set_weights,
            "SubtensorModule.commit_timelocked_mechanism_weights": self._commit_weights,
            "Commitments.set_commitment": self._set_commitment,
        }
        _require(function in calls, f"CallFiltered: the local chain has no {function}")
        _require(params.pop("netuid") == self.rules.netuid, "SubnetNotExists")
        calls[function](signer, **params)

    def _register(self, coldkey: str, hotkey: str) -> None:
        _require(all(slot.hotkey != hotkey for slot in self.slots), "HotKeyAlreadyRegisteredInSubNet")
        newcomer = Slot(hotkey, coldkey, registered_at=self.head, last_update=self.head)
        if len(self.slots) < self.rules.max_uids:
            self.slots.append(newcomer)
            return
        exposed = [
            uid
            for uid, slot in enumerate(self.slots)
            if uid and not slot.permit and self.head - slot.registered_at >= self.rules.immunity
        ]
        _require(exposed, "NoNeuronIdAvailable")
        pruned = min(exposed, key=lambda uid: sum(dict(slot.weights).get(uid, 0) * slot.stake for slot in self.slots))
        self.slots[pruned] = newcomer
        for uid, slot in enumerate(self.slots):
            self.change(uid, weights=tuple(pair for pair in slot.weights if pair[0] != pruned))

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
        epoch = self.head // self.rules.tempo
        last_epoch, used = self.slots[uid].space_used
        used = used * (epoch == last_epoch) + max(COMMITMENT_FLOOR, sum(sizes))
        _require(used <= self.rules.commitment_space, "SpaceLimitExceeded")
        self.change(uid, commitment={"deposit": 0, "block": self.head, "info": info}, space_used=(epoch, used))

    def _due(self, hotkey: str, error: str) -> int:
        uid = self.uid_of(hotkey)
        last = self.slots[uid].last_update
        _require(last == 0 or self.head - last >= self.rules.weights_interval, error)
        return uid

    def _set_weights(self, hotkey: str, dests: list[int], weights: list[int], version_key: int, **_: int) -> None:
        _require(not self.rules.commit_reveal, "CommitRevealEnabled")
        uid = self._due(hotkey, "SettingWeightsTooFast")
        _require(version_key >= self.rules.weights_version, "IncorrectWeightVersionKey")
        _require(len(dests) == len(weights), "WeightVecNotEqualSize")
        _require(len(set(dests)) == len(dests), "DuplicateUids")
        _require(all(dest < len(self.slots) for dest in dests), "UidVecContainInvalidOne")
        if dests != [uid]:
            _require(self.slots[uid].permit, "NeuronNoValidatorPermit")
            _require(len(dests) >= self.rules.min_weights, "WeightVecLengthIsLow")
        self.change(uid, weights=tuple(zip(dests, weights, strict=True)), last_update=self.head)

    def _commit_weights(self, hotkey: str, **_: object) -> None:
        _require(self.rules.commit_reveal, "CommitRevealDisabled")
        self.change(self._due(hotkey, "CommittingWeightsTooFast"), last_update=self.head)
