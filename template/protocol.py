"""Every message and digest that crosses a process boundary. docs/protocol.md says how they fit together."""

import hashlib
import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Final, Literal, Self, get_args

import base58
from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError, model_validator

from template import __version__
from template.errors import BadMessage, describe
from template.spec import Digest, Spec, Url

VERSION = 1
RECEIPT_VERSION: Final = 3
NO_DIGEST = "0" * 64
PEER_ID_PREFIX = bytes.fromhex("002408011220")  # libp2p's wrapping of an Ed25519 public key

Hotkey = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,48}$")]
PeerId = Annotated[str, Field(pattern=r"^12D3KooW[1-9A-HJ-NP-Za-km-z]{44}$")]
Signature = Annotated[str, Field(pattern=r"^([0-9a-f]{128})?$")]
Count = Annotated[int, Field(ge=0, lt=2**32)]
Uid = Annotated[int, Field(ge=0, lt=2**16)]
Sign = Callable[[bytes], bytes]
Verify = Callable[[str, bytes, bytes], bool]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


class Record(BaseModel):
    """A frozen value that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def added_later(default: Any) -> Any:
    """A field that earlier versions lack. It is left out at its default, so that their signatures still hold."""
    return Field(default, exclude_if=lambda value: value == default)


class Message(Record):
    """A record with a version, a size limit, and one encoding that its digest names."""

    MAX_BYTES: ClassVar[int] = 4096
    version: Literal[1] = 1

    def encode(self) -> bytes:
        return _canonical(self.model_dump(mode="json"))

    @property
    def digest(self) -> str:
        return digest_of(self.encode())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse anyone's bytes. Raises BadMessage."""
        what = cls.__name__.lower()
        if len(data) > cls.MAX_BYTES:
            raise BadMessage(f"the {what} has {len(data)} bytes; the limit is {cls.MAX_BYTES}")
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            if any(problem["loc"] == ("version",) for problem in error.errors()):
                known = " or ".join(map(str, get_args(cls.model_fields["version"].annotation)))
                raise BadMessage(f"the {what} is not of version {known}; one side must upgrade Waggle") from error
            if all(problem["type"] == "extra_forbidden" for problem in error.errors()):
                field = str(error.errors()[0]["loc"][-1])[:40]
                later = f"the {what} has a field {field!r} that Waggle {__version__} does not know"
                raise BadMessage(f"{later}. If it is from a later release, upgrade") from error
            raise BadMessage(f"the {what} is malformed: {describe(error)}") from error


class Signed(Message):
    """A message that a hotkey vouches for.

    The signature covers just the fields that were sent, so it still verifies once a later release has added
    fields with defaults.
    """

    signer: Hotkey
    signature: Signature = ""

    def encode(self) -> bytes:
        return _canonical(self.model_dump(mode="json", exclude_unset=True))

    def _content(self) -> bytes:
        fields = self.model_dump(mode="json", exclude_unset=True, exclude={"signature"})
        return self._to_sign(fields)

    @classmethod
    def _to_sign(cls, fields: dict[str, Any]) -> bytes:
        return f"waggle/{cls.__name__}/".encode() + _canonical(fields)

    @classmethod
    def vouched(cls, data: bytes, verify: Verify, signer: str) -> bool:
        """Whether `signer` signed these bytes, even if they are from a later release and do not decode."""
        try:
            fields = TypeAdapter(dict[str, JsonValue]).validate_json(data[: cls.MAX_BYTES])
            signature = bytes.fromhex(str(fields.pop("signature", "")))
        except ValueError:
            return False
        return verify(signer, cls._to_sign(fields), signature)

    def signed(self, sign: Sign) -> Self:
        complete = self.model_validate(self.model_dump(mode="json"))
        return complete.model_copy(update={"signature": sign(complete._content()).hex()})

    def verified(self, verify: Verify, signer: str) -> Self:
        """Return the message if `signer` signed it. Raises BadMessage."""
        if self.signer != signer or not verify(signer, self._content(), bytes.fromhex(self.signature)):
            raise BadMessage(f"the {type(self).__name__.lower()} is not signed by hotkey {signer}")
        return self


class Kind(IntEnum):
    """What a commitment on chain is for."""

    UPDATE = 1
    SEAL = 2
    AUXILIARY = 3  # a peer that offers to reduce, and has no update


@lru_cache(maxsize=1024)  # every look at the metagraph reads every neuron's, many times
def _peer_id_of(key: bytes) -> str:
    return base58.b58encode(PEER_ID_PREFIX + key).decode()


@dataclass(frozen=True)
class Commitment:
    """What a neuron puts on chain: its peer ID, and the digest of its manifest or seal for one round."""

    kind: Kind
    round: int
    peer_id: str
    digest: str

    LAYOUT: ClassVar[struct.Struct] = struct.Struct(">2sBBI32s32s")
    MAGIC: ClassVar[bytes] = b"\xf7W"

    def encode(self) -> bytes:
        key = base58.b58decode(self.peer_id).removeprefix(PEER_ID_PREFIX)
        return self.LAYOUT.pack(self.MAGIC, VERSION, self.kind, self.round, key, bytes.fromhex(self.digest))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse anyone's bytes. Raises BadMessage."""
        if len(data) != cls.LAYOUT.size or not data.startswith(cls.MAGIC):
            raise BadMessage("the commitment is not in Waggle's format")
        _, version, kind, number, key, digest = cls.LAYOUT.unpack(data)
        if version != VERSION or kind not in list(Kind):
            raise BadMessage(f"the commitment is of version {version} and kind {kind}, which this node does not know")
        return cls(Kind(kind), number, _peer_id_of(key), digest.hex())


class Binding(Signed):
    """A hotkey and a peer key, each vouching for the other."""

    netuid: Uid
    peer_id: PeerId
    peer_signature: Signature
    bucket: Url | None = None  # where its blobs are too, each under its digest


class Charter(Signed):
    """A spec, signed by the subnet's owner. The digest of the one that starts a run names that run."""

    MAX_BYTES = 16_000
    netuid: Uid
    spec: Spec
    issued: int = Field(0, ge=0, lt=2**53)  # milliseconds since 1970; a charter replaces all earlier ones
    amends: Digest | None = None  # the run that it changes, unless it starts one
    ends: bool = False
    from_round: Count = 0
    state: Digest | Literal["latest"] | None = None  # whose weights a new run starts from
    data_url: Url | None = None  # where `waggle data publish` put the shards

    @property
    def run(self) -> str:
        return self.amends or self.digest

    def supersedes(self, other: "Charter", owner: str) -> bool:
        """Whether it is the later word. Any by the subnet's `owner` is later than all by those who owned it before."""
        return (self.signer == owner, self.issued) > (other.signer == owner, other.issued)

    @model_validator(mode="after")
    def _portable(self) -> Self:
        if not self.spec.portable:
            raise ValueError("a signed spec names its inputs by digest or commit, never by a local path")
        return self

    @property
    def data(self) -> str:
        """The digest of the data's index."""
        return str(self.spec.data.digest)


class Blob(Record):
    """Bytes that are named by their digest."""

    digest: Digest
    size: int = Field(ge=0, le=1 << 26)


class Shard(Blob):
    """A blob of rows."""

    rows: int = Field(ge=1, le=1 << 16)


class DataPage(Message):
    """Some of a set's training shards."""

    MAX_BYTES = 1 << 20
    shards: tuple[Shard, ...]


class PagedSet(Record):
    """One corpus's training rows. All its shards but the last are full, so rows can be drawn with no page in hand."""

    WHOLE: ClassVar[int] = 100_000
    share: int = Field(ge=1, le=WHOLE)  # of the rows that are drawn
    origin: Digest | None = None  # in a blend, the data that it came from
    rows: int = Field(ge=1, lt=2**53)
    shard_rows: int = Field(ge=1, le=1 << 16)
    page_shards: int = Field(ge=1, le=1 << 12)
    pages: tuple[Blob, ...]

    @property
    def shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    @model_validator(mode="after")
    def _has_its_pages(self) -> Self:
        if len(self.pages) != -(-self.shards // self.page_shards):
            raise ValueError("a set's pages do not hold its rows")
        return self


class DataIndex(Message):
    """Prepared data. Its digest names the data in a spec. Version 1 lists `train`, and version 2 has `sets` for it."""

    MAX_BYTES = 1 << 26
    MAX_SETS: ClassVar[int] = 32
    version: Literal[1, 2] = 1  # type: ignore[assignment]
    tokenizer: str = Field(max_length=200)
    tokenizer_files: dict[Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")], Blob] = Field({}, max_length=16)
    vocabulary: Digest | None = None  # None for the `bytes` tokenizer
    answers: bool = False  # whether rows are prompts with answers, rather than running text
    vocab_size: int = Field(ge=2, le=1 << 24)
    max_length: int = Field(ge=2, le=1 << 20)
    train: tuple[Shard, ...]
    validation: tuple[Shard, ...] = Field(min_length=1)
    test: tuple[Shard, ...] = ()
    sets: tuple[PagedSet, ...] = Field((), max_length=MAX_SETS, exclude_if=lambda sets: not sets)

    @model_validator(mode="after")
    def _has_training_rows(self) -> Self:
        if (bool(self.train), bool(self.sets)) != (self.version == 1, self.version == 2):
            raise ValueError("version 1 has training shards, and version 2 has sets in their place")
        if self.sets and sum(each.share for each in self.sets) != PagedSet.WHOLE:
            raise ValueError("the sets' shares do not make a whole")
        return self

    @property
    def held_out(self) -> tuple[Shard, ...]:
        """The shards that no miner may have."""
        return (*self.validation, *self.test)

    @property
    def blobs(self) -> tuple[Blob, ...]:
        """Without the pages of its sets, or their shards."""
        return (*self.train, *self.held_out, *self.tokenizer_files.values())


class StateIndex(Message):
    """The parts of a state. Its digest is the state hash."""

    MAX_BYTES = 1 << 23
    parts: tuple[Digest, ...]


class Manifest(Signed):
    """A miner's update for one round."""

    MAX_BYTES = 1 << 23
    run: Digest
    round: Count
    peer_id: PeerId
    base: Digest
    rows: Count
    parts: tuple[Digest, ...]


class Peer(Record):
    """A neuron as the swarm calls it."""

    uid: Uid
    peer_id: PeerId
    address: Annotated[str, Field(pattern=r"^[0-9a-f.:\[\]]{3,53}$")] | None = None
    bucket: Url | None = None

    def __str__(self) -> str:
        return f"UID {self.uid}"


class Member(Record):
    """One update on a seal's roster."""

    peer: Peer
    manifest: Digest
    scale: float = Field(gt=0)


class Reducer(Record):
    """A peer that averages the parts from `start` up to, but not including, `stop`."""

    peer: Peer
    start: Count
    stop: Count


class Seal(Signed):
    """A validator's verdict on a round. Round 0's is the genesis seal, which names the initial state."""

    MAX_BYTES = 1 << 23
    run: Digest
    charter: Digest  # in force from the next round on. This round's step is taken under the parent's.
    start_block: int = Field(gt=-(2**40), lt=2**32)  # where round 0 would begin, under that charter's timing
    round: Count
    steps: Count  # the outer steps behind `state_after`, which place it on the learning-rate schedule
    parent: Digest | None
    state_before: Digest
    state_after: Digest
    roster: tuple[Member, ...] = ()
    parts: tuple[Digest, ...] = ()
    reducers: tuple[Reducer, ...] = ()
    tally: Digest | None = None  # this validator's receipts for the round before


class Verdict(StrEnum):
    """What became of a miner's update in a round."""

    MERGED = "merged"
    HELD = "held"  # passed the screen, but the round's step was taken without it
    NO_WORK = "no-work"
    NO_GAIN = "no-gain"
    HARMFUL = "harmful"
    INVALID = "invalid"
    STALE = "stale"
    WITHHELD = "withheld"
    UNBOUND = "unbound"
    ABSENT = "absent"
    SKIPPED = "skipped"  # the validator had no room for it in the round


FULL_GAIN = 0.9  # a receipt's `mean_gain` under this is paid in proportion


class Receipt(Signed):
    """One miner's line in a round's score log. Signals are None where nothing was measured.

    Version 2 adds the `precision` of the signals. Those of version 1 were all measured in fp32.
    Version 3 adds `likeness`. The weights of earlier versions follow rules that an audit does not repeat.
    """

    version: Literal[1, 2, 3] = 1  # type: ignore[assignment]
    run: Digest
    round: Count
    uid: Uid
    registered_at: Count
    hotkey: Hotkey
    peer_id: PeerId | None
    verdict: Verdict
    reason: str = Field(max_length=500)
    manifest: Digest | None = None
    rows: Count | None = None
    norm: float | None = None
    gain: float | None = None
    gain_error: float | None = None
    work: float | None = None
    work_error: float | None = None
    mean_gain: float
    mean_work: float
    proven: bool
    weight: float = Field(ge=0, le=1)
    precision: Literal["fp32", "fp16", "bf16"] | None = added_later(None)
    likeness: float | None = Field(None, ge=-1, le=1, exclude_if=lambda likeness: likeness is None)


class Tally(Signed):
    """All of one validator's receipts for a round, and what it takes to repeat their measurements.

    Version 2 says that the round was paid by compute. One of version 1 was so only if its charter has `scoring.pay`.
    """

    MAX_BYTES = 1 << 20
    version: Literal[1, 2] = 2  # type: ignore[assignment]
    run: Digest
    charter: Digest
    round: Count
    base: Digest
    rows_hash: Digest  # the block hash that seeded the miners' rows
    deadline_hash: Digest
    peer_id: PeerId
    seed: Signature  # the validator's peer key's signature of `deadline_hash`
    reference: tuple[Digest, ...]  # the parts of the validator's own update
    reference_gain: tuple[float, float]  # and its standard error
    receipts: dict[Uid, Digest]

    @staticmethod
    def seeding(deadline_hash: str) -> bytes:
        """What the peer key signs to make the seed."""
        return f"waggle/seed/{deadline_hash}".encode()


class Survey(Record):
    """Asks a node where it stands, and whether it has what a charter would need."""

    data: Digest | None = None
    state: Digest | None = None


class Report(Message):
    """The answer to a survey. Nothing in it is proven, so a later release may add to it freely."""

    model_config = ConfigDict(extra="ignore")
    seal: Digest | None = None  # its head's
    round: Count = 0  # that seal's
    has_data: bool = False  # all the shards
    has_model: bool = False  # it was given a local base model
    serves_state: bool = False
    saved_state: bool = False  # as a checkpoint
    public_round: Count | None = None  # the newest whose receipts a validator serves to anyone


class RoundFigures(Record):
    """One round of a run, as a validator saw it."""

    model_config = ConfigDict(extra="ignore")
    round: Count
    time: float = Field(ge=0, lt=2**40)  # seconds since 1970, at its end
    loss: float | None  # held out
    merged: Uid  # updates
    tokens: int = Field(ge=0, lt=2**48)  # in those


class Chronicle(Message):
    """What a validator tells anyone of the run that it follows. Nothing in it is proven but the charter."""

    model_config = ConfigDict(extra="ignore")
    MAX_BYTES = 1 << 19
    MOST_ROUNDS: ClassVar[int] = 2000
    run: Digest
    rounds: tuple[RoundFigures, ...] = Field(max_length=MOST_ROUNDS)  # from the one that was asked for
    waiting: str | None = None  # the owner's charter that is not in force yet, as it was signed
    bucket: Url | None = None  # the validator's own
    proposed: tuple[Digest, float] | None = None  # the last state that it sealed, and its loss, before the round ends


class Request(Message):
    """The one message that opens a stream. It asks for one thing, or greets, or offers a charter.

    Peers talk only if their requests are of one version. The older of the two is told to upgrade.
    """

    MAX_BYTES = 2 * Charter.MAX_BYTES + 256
    version: Literal[2] = 2  # type: ignore[assignment]
    hello: Binding | None = None
    charter: str | None = None  # the owner's offer to a validator, as it was signed
    blob: Digest | None = None
    first_part: bool = False  # in place of `blob`, which is a manifest, the first part that it names
    held_out: Digest | None = added_later(None)  # a shard, which `blob` never gives
    take_held_out: Digest | None = added_later(None)  # one to ask the caller for
    receipt: tuple[Count, Uid] | None = None  # by round and UID
    dial_back: int | None = Field(None, ge=1, le=65535)  # a port, at the address from which the caller came
    survey: Survey | None = None
    chronicle: Count | None = None  # from this round on
    receipts: Count | None = None  # all of this round, one a line
    wait: float = Field(0, ge=0, le=10)  # seconds that the server may wait for what it does not have yet

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse anyone's bytes. Raises BadMessage, whose words the caller is sent."""
        try:
            return super().decode(data)
        except BadMessage as error:
            if re.search(rb'"version":1(,"wait":[^,]*)?}$', data):  # keys are sorted
                raise BadMessage(f"your Waggle is too old for this peer's {__version__}. You must upgrade") from error
            raise


class Status(IntEnum):
    """The first byte of a reply."""

    OK = 0
    MISSING = 1
    STRANGER = 2
    BUSY = 3
    MALFORMED = 4
