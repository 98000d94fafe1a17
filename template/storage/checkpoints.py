"""Checkpoints: one safetensors file each, with `latest` and `best` as links."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
from torch import Tensor

from template.errors import BadMessage, WaggleError
from template.files import link_atomically, replacing
from template.protocol import Message
from template.spec import MAX_SPEC_BYTES, Digest, Spec

Keep = int | Literal["all"]


class About(Message):
    """What a checkpoint holds. It is kept in the file's header."""

    MAX_BYTES = 2 * MAX_SPEC_BYTES
    spec: Spec
    round: int  # rounds that are complete
    extra_steps: int = 0  # inner steps past that, when training was interrupted
    loss: float | None = None  # held out, where it was measured
    state_hash: Digest | None = None  # in a swarm

    @property
    def name(self) -> str:
        return f"round-{self.round:08d}" + (f"_{self.extra_steps:05d}" if self.extra_steps else "") + ".safetensors"

    def beats(self, best: "About | None") -> bool:
        """Whether its held-out loss is the lower. The first loss of a new run is that run's best."""
        if self.loss is None:
            return False
        return best is None or best.loss is None or not best.spec.same_run(self.spec) or self.loss < best.loss


class Checkpoints:
    """A folder's checkpoints: the latest few, and the best."""

    def __init__(self, folder: Path, keep: Keep = "all") -> None:
        self.folder = folder / "checkpoints"
        self._keep = keep
        self.latest = self.folder / "latest.safetensors"
        self.best = self.folder / "best.safetensors"

    def saved(self) -> list[Path]:
        return sorted(self.folder.glob("round-*.safetensors"))

    def due(self, about: About) -> bool:
        """At the spec's interval, and whenever the held-out loss is the best so far."""
        return about.round % about.spec.save_every == 0 or self.improves(about)

    def improves(self, about: About) -> bool:
        return about.loss is not None and about.beats(read_about(self.best) if self.best.exists() else None)

    def save(self, about: About, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
        """`groups` holds "weights" by parameter name, and whatever else a restart needs."""
        path = self.folder / about.name
        best = self.improves(about)
        tensors = {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}
        for leftover in self.folder.glob(".*"):
            leftover.unlink()
        with replacing(path) as scratch:
            try:
                safetensors.torch.save_file(tensors, scratch, {"waggle": about.encode().decode()})
            except safetensors.SafetensorError as error:
                raise WaggleError(
                    f"Could not write {path}: {error}. Free some space; older ones are intact."
                ) from error
        for link in [self.latest] + [self.best] * best:
            link_atomically(link, path.name)
        linked = {self.latest.resolve().name, self.best.resolve().name}
        for old in [] if self._keep == "all" else self.saved()[: -self._keep]:
            if old.name not in linked:
                old.unlink()

    def choose(self, *, best: bool = False, round_number: int | None = None) -> Path:
        """The latest, unless another is asked for. Raises WaggleError."""
        if not (saved := self.saved()):
            raise WaggleError(f"{self.folder} holds no checkpoint. Name the folder of a run that has saved one.")
        if best and round_number is not None:
            raise WaggleError("--best and --round each name a checkpoint. Give one.")
        if best and not self.best.exists():
            raise WaggleError("No checkpoint here has a held-out loss, as miners measure none. Leave out --best.")
        if round_number is None:
            return self.best if best else self.latest if self.latest.exists() else saved[-1]
        if not (path := self.folder / f"round-{round_number:08d}.safetensors").exists():
            kept = sorted({about.round for about in map(read_about, saved) if not about.extra_steps})
            raise WaggleError(f"Round {round_number} has no checkpoint. Choose from: {kept}.")
        return path


def read_about(path: Path) -> About:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return About.decode((file.metadata() or {}).get("waggle", "").encode())
    except (safetensors.SafetensorError, BadMessage) as error:
        raise WaggleError(
            f"{path.resolve()} cannot be read: {error}. Remove it, and the one before is used."
        ) from error


def read_group(path: Path, group: str) -> dict[str, Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(f"{group}/")]  # noqa: SIM118 - it is no dict
        return {name.partition("/")[2]: file.get_tensor(name) for name in names}
