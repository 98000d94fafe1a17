"""Where a job works, and how its data comes to appear whole."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from template.data.dataset import INDEX_FILE, SHARD_FOLDER
from template.data.pace import Pace, Report
from template.data.pages import put_blob, put_index
from template.data.places import HUB, Name, Place, names_in, place, reaching, remove, write
from template.errors import WaggleError
from template.files import remove_leftovers, sole_use
from template.protocol import DataIndex, digest_of

PARTIAL = ".partial"
HUB_FOLDER_FILES = 10_000  # that the Hub takes in one folder
COMMIT_FILES = 100


def _on_the_hub(out: Place) -> bool:
    return str(out).startswith(HUB)


@dataclass(frozen=True)
class Output:
    """`work` lies beside `out`, and outlasts a failure so that the job can go on. `scratch` holds the bulk of it."""

    out: Place
    work: Place
    scratch: Place

    @classmethod
    def at(cls, name: Name, scratch: Name | None = None) -> Self:
        out = place(name)
        out = out.resolve() if isinstance(out, Path) else out
        elsewhere = (
            None if scratch is None else place(scratch).absolute() / f"waggle-{digest_of(str(out).encode())[:16]}"
        )
        if elsewhere is not None and _on_the_hub(elsewhere):
            raise WaggleError("The Hub makes a commit of every write. Name a folder or s3://… for --scratch.")
        if _on_the_hub(out):
            work = elsewhere or Path.cwd() / f".{out.name}{PARTIAL}"
        else:
            work = out.with_name(f".{out.name}{PARTIAL}") if isinstance(out, Path) else out / PARTIAL
        return cls(out, work, elsewhere or work)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Raises WaggleError if `out` is taken. On this machine, it keeps any other job out."""
        with reaching(self.out, "write"):
            self._check_free()
            with sole_use(self.work) if isinstance(self.work, Path) else nullcontext():
                write(self.work / "begun", b"")
                yield

    def _check_free(self) -> None:
        if _on_the_hub(self.out):
            _hub_repository(self.out)
            taken = (self.out / INDEX_FILE).exists()
        else:
            own = {PARTIAL, SHARD_FOLDER} if self.work.parent == self.out and self.work.exists() else set()
            taken = self.out.is_file() or bool(names_in(self.out) - own)
        if taken:
            raise WaggleError(
                f"{self.out} already exists and is not an empty folder. Name another, or remove it first."
            )

    def staged(self, job: str) -> Place:
        """Where a job writes its shards. S3 cannot rename, so there they go straight to their place."""
        return self.out if self.work.parent == self.out else self.work / f"data-{job}"

    def finish(self, staged: Place, index: DataIndex, report: Report) -> None:
        if not isinstance(self.out, Path):
            put_blob(staged, index.encode())  # so that its shards folder can serve as a run's --data-url
        if isinstance(staged, Path):
            remove_leftovers(staged)
        put_index(staged, index)
        if _on_the_hub(self.out):
            _push(staged, self.out, report)
        elif isinstance(staged, Path) and isinstance(self.out, Path):
            staged.chmod(0o755)
            staged.replace(self.out)
        self.discard()

    def discard(self) -> None:
        remove(self.scratch)
        remove(self.work)


def _hub_repository(out: Place) -> tuple[str, str]:
    """Its name, and the path within it. A new one is private."""
    from huggingface_hub import HfApi

    kind, *steps = str(out).removeprefix(HUB).strip("/").split("/")
    if kind != "datasets" or len(steps) < 2 or "@" in steps[1]:
        raise WaggleError(f"{out} is not a place to write. Name hf://datasets/OWNER/NAME, or a folder within it.")
    repository = "/".join(steps[:2])
    HfApi().create_repo(repository, repo_type="dataset", private=True, exist_ok=True)
    return repository, "".join(f"{step}/" for step in steps[2:])


def _push(staged: Place, out: Place, report: Report) -> None:
    """Many files to a commit, and the index last. Through fsspec, each file would be a commit of its own."""
    from huggingface_hub import CommitOperationAdd, HfApi

    repository, prefix = _hub_repository(out)
    blobs = names_in(staged / SHARD_FOLDER)
    if len(blobs) > HUB_FOLDER_FILES:
        raise WaggleError(
            f"The data has {len(blobs):,} files, and the Hub takes {HUB_FOLDER_FILES:,} in a folder. "
            f"It is whole in {staged}: move it from there."
        )
    names = [f"{SHARD_FOLDER}/{name}" for name in sorted(blobs - names_in(out / SHARD_FOLDER))] + [INDEX_FILE]
    pace = Pace("Uploading", len(names), report)
    for at in range(0, len(names), COMMIT_FILES):
        some = names[at : at + COMMIT_FILES]
        additions = [CommitOperationAdd(prefix + name, (staged / name).read_bytes()) for name in some]
        HfApi().create_commit(repository, additions, commit_message="Add prepared data", repo_type="dataset")
        pace.add(len(some))
