"""A run's spec: everything that all nodes must agree on. docs/spec.md lists each field."""

import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from template.errors import WaggleError, describe, suggest

MAX_SPEC_BYTES = 64 * 1024
MAX_LAYERS = 1024
LONGEST_ROUND = 7200  # blocks, which make a day
SHIPPED = Path(str(files("template"))) / "runs"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Url = Annotated[str, Field(pattern=r"^https?://[A-Za-z0-9.:\[\]-]+(/[A-Za-z0-9._~%-]+)*$", max_length=300)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
ConfigValue = bool | int | float | str


class Section(BaseModel):
    """One table of a spec's file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        lowered = {key.lower(): value for key, value in given.items()}
        if len(lowered) < len(given):
            raise ValueError("two keys differ only in letter case. Keep one.")
        for key in lowered.keys() - cls.model_fields.keys():
            raise ValueError(f"there is no field {key[:40]!r}. {suggest(key, cls.model_fields)}")
        return lowered


class Lora(Section):
    """The adapter that is trained in place of the model's own weights."""

    rank: int = Field(8, ge=1, le=1024)
    alpha: int = Field(16, ge=1)
    dropout: Fraction = 0.0
    targets: tuple[Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")], ...] = Field(("all-linear",), min_length=1)
    # Whose rows of the embedding and the head are trained too. If unset, they are found when the run starts.
    tokens: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(
        None, max_length=1024, exclude_if=lambda t: t is None
    )

    @model_validator(mode="after")
    def _all_or_some(self) -> Self:
        if "all-linear" in self.targets and len(self.targets) > 1:
            raise ValueError('"all-linear" stands alone in targets. Name the layers instead.')
        return self


class Model(Section):
    """The model: an architecture to train from scratch, or pretrained weights."""

    architecture: Annotated[str, AnyCase, Field(pattern=r"^[a-z0-9_-]{1,64}$")] | None = None
    hub: Annotated[str, Field(pattern=r"^(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}$")] | None = None
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]{0,99}$")] | None = None
    path: str | None = None
    digest: Digest | None = None
    config: dict[str, ConfigValue | dict[str, ConfigValue]] = {}
    lora: Lora | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [bool(self.architecture), bool(self.hub), bool(self.path or self.digest)].count(True) != 1:
            raise ValueError("give exactly one of architecture, hub and path")
        if self.revision and not self.hub:
            raise ValueError("revision is for a model on the Hub. Set hub, or remove it.")
        if self.lora and self.architecture:
            raise ValueError("LoRA adapts a pretrained model. Set hub or path in place of architecture.")
        return self

    @model_validator(mode="after")
    def _few_layers(self) -> Self:
        for key, value in self.config.items():
            if re.fullmatch(r"(n|num|decoder)_\w*layers?", key) and isinstance(value, int) and value > MAX_LAYERS:
                raise ValueError(f"config.{key[:40]} is {value}. Give the model at most {MAX_LAYERS} layers.")
        return self


class Data(Section):
    """Where the run's rows come from."""

    corpus: Annotated[Literal["python"], AnyCase] | None = None
    path: str | None = None
    digest: Digest | None = None
    public: bool = Field(False, exclude_if=lambda public: not public)  # whether strangers may have training rows

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.corpus and self.path:
            raise ValueError("give corpus or path, not both")
        return self


class Inner(Section):
    """The steps that a miner takes in a round."""

    optimizer: Annotated[Literal["muon", "adamw"], AnyCase] = "muon"
    lr: float = Field(gt=0, le=1)
    steps: int = Field(ge=1, le=10_000)
    batch: int = Field(ge=1, le=65_536)
    max_batch: int = Field(ge=1, le=65_536)
    ramp_steps: int = Field(0, ge=0)
    momentum: Fraction = 0.9
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    epsilon: float = Field(1e-8, gt=0)
    weight_decay: float = Field(0.0, ge=0, le=1)
    decay_exempt: tuple[Annotated[Literal["vectors", "embeddings"], AnyCase], ...] = ("vectors", "embeddings")
    clip: float = Field(1.0, ge=0)

    @model_validator(mode="after")
    def _batch_fits(self) -> Self:
        if self.batch > self.max_batch:
            raise ValueError(f"batch ({self.batch}) is over max_batch ({self.max_batch}). Raise max_batch.")
        return self

    @property
    def stock_rows(self) -> int:
        """The rows that a stock miner trains in a round."""
        return self.steps * self.batch

    @property
    def max_rows(self) -> int:
        """The most rows that a miner may claim in a round."""
        return self.steps * self.max_batch

    def size_of(self, rows: int) -> float:
        """The size of an update that claims so many rows, where a stock miner's is 1."""
        return max(1, rows) / self.stock_rows


class Schedule(Section):
    """How the inner learning rate moves over the run."""

    shape: Annotated[Literal["constant", "cosine", "linear", "wsd"], AnyCase] = "constant"
    warmup_steps: int = Field(0, ge=0)
    decay_share: float = Field(0.2, gt=0, le=1)
    floor: float = Field(0.1, ge=0, le=1)


class Outer(Section):
    """The step that all nodes take along the averaged update."""

    lr: float = Field(1.0, gt=0, le=10)
    momentum: Fraction = 0.7


class CodecChoice(Section):
    """How values are packed for the wire."""

    name: Annotated[Literal["quant", "topk", "slice", "dense"], AnyCase] = "quant"
    bits: int = 2
    keep: Literal[16, 32, 64, 128, 256, 512, 1024] = 256

    @model_validator(mode="after")
    def _bits_exist(self) -> Self:
        allowed = {"topk": (1, 2), "dense": (16, 32)}.get(self.name, (2, 4, 8))
        if self.bits not in allowed:
            raise ValueError(f"the {self.name} codec has no {self.bits}-bit form. Set bits to one of {allowed}.")
        return self


class AverageCodec(CodecChoice):
    """The codec of the average, which by default is finer than that of an update."""

    bits: int = 4


class Codecs(Section):
    """The run's two codecs, and the size of a part."""

    update: CodecChoice = CodecChoice()
    average: AverageCodec = AverageCodec()
    part_size: int = Field(1 << 20, ge=64, le=1 << 23, multiple_of=64)

    @model_validator(mode="after")
    def _slices_match(self) -> Self:
        if self.average.name == "slice" and (self.update.name, self.update.keep) != ("slice", self.average.keep):
            raise ValueError("a sliced average would drop what was scored. Give the update the same codec and keep.")
        return self


class Timing(Section):
    """The blocks in each phase. The least values leave room for finality, which runs about three blocks late."""

    train: int = Field(12, ge=6)
    reveal: int = Field(3, ge=1)
    screen: int = Field(9, ge=5)
    reduce: int = Field(6, ge=2)

    @property
    def blocks(self) -> int:
        return self.train + self.reveal + self.screen + self.reduce

    @model_validator(mode="after")
    def _within_a_day(self) -> Self:
        if self.blocks > LONGEST_ROUND:
            raise ValueError(f"a round of {self.blocks} blocks lasts over a day. Keep it within {LONGEST_ROUND}.")
        return self


def _not_for_work(rule: Any) -> Any:
    if rule == "work":
        raise ValueError('every run pays for compute, and the rule "work" is gone. Delete this line')
    return rule


class Scoring(Section):
    """How validators test updates."""

    step: float = Field(0.25, gt=0, le=1)
    fresh_rows: int = Field(64, ge=8, le=65_536)
    own_rows: int = Field(64, ge=8, le=65_536)
    validation_rows: int = Field(128, ge=8, le=65_536)
    window: int = Field(12, ge=2, le=256)
    max_screened: int = Field(256, ge=1, le=4096)
    min_stake_share: float = Field(0.05, ge=0, le=1)
    unearned: Annotated[Literal["burn", "share"], AnyCase] = "burn"
    pay: Annotated[Literal["compute"], BeforeValidator(_not_for_work), AnyCase] = "compute"
    work_power: float = Field(2.0, ge=2, le=4)  # has no effect, but stored charters are signed with it
    receipt_delay: int = Field(0, ge=0, le=256)
    burn: float = Field(0.0, ge=0, le=1)
    max_share: float = Field(1.0, gt=0, le=1)


class Spec(Section):
    """All that the nodes of a run agree on."""

    version: Literal[1] = 1
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")
    rounds: int = Field(ge=1, le=10**7)
    seed: int = Field(0, ge=0, lt=2**32)
    eval_every: int = Field(1, ge=1)
    save_every: int = Field(10, ge=1)
    model: Model
    data: Data = Data()
    inner: Inner
    schedule: Schedule = Schedule()
    outer: Outer = Outer()
    codec: Codecs = Codecs()
    timing: Timing = Timing()
    scoring: Scoring = Scoring()

    def changed(self, **changes: Any) -> Self:
        """A checked copy with fields replaced. A dict replaces just the fields of a section that it names."""
        fields = self.model_dump()
        for name, value in changes.items():
            fields[name] = fields[name] | value if isinstance(value, dict) else value
        return self.model_validate(fields)

    def for_other_data(self) -> Self:
        """A spec that calls the built-in corpus public has said nothing of the data that takes its place."""
        return self.changed(data={"public": False}) if self.data.corpus else self

    def same_run(self, other: "Spec") -> bool:
        """Whether two pinned specs differ only in what changes no step, such as their length or who has the data."""
        model, data = {"path": other.model.path}, {"public": other.data.public}
        scoring = {"work_power": other.scoring.work_power}
        return self.changed(rounds=other.rounds, model=model, data=data, scoring=scoring) == other

    @property
    def portable(self) -> bool:
        """Whether the spec means the same on every machine, and so may cross the network."""
        pinned = self.model.hub is None or re.fullmatch("[0-9a-f]{40}", self.model.revision or "") is not None
        local = self.model.path or self.data.path or self.data.corpus
        return pinned and not local and self.data.digest is not None


def spec_file(name: str) -> Path:
    """That file, or the shipped spec of that name. Raises WaggleError."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}
    path = Path(name) if Path(name).is_file() else shipped.get(name.lower())
    if path is None:
        raise WaggleError(f"{name} is neither a spec file nor a shipped run. {suggest(name, shipped)}")
    return path


def load_spec(name: str) -> Spec:
    """Read a TOML file, or a shipped spec by its name. Paths in it are relative to the file."""
    path = spec_file(name)
    if path.stat().st_size > MAX_SPEC_BYTES:
        raise WaggleError(f"{path} is over {MAX_SPEC_BYTES // 1024} KiB, the limit for a spec. Is it the right file?")
    try:
        spec = Spec.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise WaggleError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise WaggleError(f"{path} is not valid TOML: {error}. Correct it there.") from error
    except ValidationError as error:
        raise WaggleError(f"{path}: {describe(error)} (docs/spec.md lists every field)") from error
    paths = {"data": spec.data.path, "model": spec.model.path}
    found = {name: (path.parent / expanduser(given)).resolve() for name, given in paths.items() if given}  # noqa: PTH111
    return spec.changed(**{name: {"path": str(absolute)} for name, absolute in found.items()})


def _toml_value(text: str) -> Any:
    """A word needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text.strip()


def with_settings(spec: Spec, assignments: Sequence[str]) -> Spec:
    """Each is a field's dotted name, `=` and its value. Raises WaggleError."""
    fields = spec.model_dump()
    for assignment in assignments:
        name, is_given, text = assignment.partition("=")
        *sections, key = name.strip().lower().split(".")
        table = fields
        for section in sections:
            table[section] = table.get(section) or {}
            if not isinstance(table := table[section], dict):
                break
        if not is_given or not isinstance(table, dict):
            raise WaggleError(f"--set {assignment[:80]} does not set a field. Write it as in: --set inner.lr=0.01")
        table[key] = _toml_value(text)
    try:
        return Spec.model_validate(fields)
    except ValidationError as error:
        raise WaggleError(f"--set: {describe(error)} (docs/spec.md lists every field)") from error
