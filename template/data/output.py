"""Writing a folder of prepared data: its blobs, pages and index. The folder appears only once it is whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from template.data.dataset import INDEX_FILE, SHARD_FOLDER
from template.data.paths import HUB, AnyPath, PathName, as_path, names_in, remote_errors, remove, write
from template.data.progress import ProgressMeter, Report
from template.data.shards import Row, encode_shard
from template.errors import Setback, WaggleError
from template.files import remove_leftovers, sole_use
from template.protocol import Blob, DataIndex, DataPage, PagedSet, Shard, digest_of

PAGE_SHARDS = 2048
MOST_LISTED = 1 << 14  # training shards in an index of version 1, which every release reads
PARTIAL = ".partial"
HUB_FOLDER_FILES = 10_000  # that the Hub takes in one folder
COMMIT_FILES = 100


def put_blob(folder: AnyPath, data: bytes) -> Blob:
    blob = Blob(digest=digest_of(data), size=len(data))
    write(folder / SHARD_FOLDER / blob.digest, data)
    return blob


def holds(folder: AnyPath, blob: Blob) -> bool:
    try:
        return digest_of((folder / SHARD_FOLDER / blob.digest).read_bytes()) == blob.digest
    except FileNotFoundError:
        return False


def put_rows(folder: AnyPath, rows: list[Row], shard_rows: int) -> tuple[Shard, ...]:
    groups = (rows[at : at + shard_rows] for at in range(0, len(rows), shard_rows))
    return tuple(Shard(**put_blob(folder, encode_shard(group)).model_dump(), rows=len(group)) for group in groups)


def put_pages(folder: AnyPath, shards: Iterable[Shard]) -> PagedSet:
    """Write the list of shards as pages, holding one page in memory at a time."""
    pages = []
    rows = 0
    full = 0
    left = iter(shards)
    while page := tuple(islice(left, PAGE_SHARDS)):
        full = full or page[0].rows
        for shard in page:
            if rows % full or shard.rows > full:
                raise WaggleError("The training shards differ in their number of rows. Prepare the data again.")
            rows += shard.rows
        pages.append(put_blob(folder, DataPage(shards=page).encode()))
    return PagedSet(share=PagedSet.WHOLE, rows=rows, shard_rows=full, page_shards=PAGE_SHARDS, pages=tuple(pages))


def training_fields(folder: AnyPath, shards: Iterable[Shard]) -> dict[str, Any]:
    """The fields of an index that has these training shards."""
    left = iter(shards)
    first = tuple(islice(left, MOST_LISTED + 1))
    if len(first) <= MOST_LISTED:
        return {"train": first}
    return {"version": 2, "train": (), "sets": (put_pages(folder, chain(first, left)),)}


def put_index(folder: AnyPath, index: DataIndex) -> None:
    """Write the index, which must be the last file written."""
    encoded = index.encode()
    if len(encoded) > DataIndex.MAX_BYTES:
        raise WaggleError(
            f"The index would take {len(encoded) >> 20} MiB, and nodes take {DataIndex.MAX_BYTES >> 20}. "
            "Use less data or fewer held-out files, or a larger --max-length."
        )
    write(folder / INDEX_FILE, encoded)


def _check_all_there(folder: AnyPath, index: DataIndex) -> None:
    """Each blob's bytes were checked when this job wrote it or took it up. One may have been removed since."""
    there = names_in(folder / SHARD_FOLDER)
    pages = [page for each in index.sets for page in each.pages]
    paged = (DataPage.decode((folder / SHARD_FOLDER / page.digest).read_bytes()).shards for page in pages)
    for blob in chain(index.blobs, pages, chain.from_iterable(paged)):
        if blob.digest not in there:
            raise Setback(f"The shard {blob.digest} was removed from {folder} while the job ran. Run it again.")


def _on_the_hub(out: AnyPath) -> bool:
    return str(out).startswith(HUB)


@dataclass(frozen=True)
class Output:
    """The folders of one job.

    `work` lies beside `out`, and outlasts a failure so that the job can go on. `scratch` holds the bulk of it.
    """

    out: AnyPath
    work: AnyPath
    scratch: AnyPath

    @classmethod
    def at(cls, name: PathName, scratch: PathName | None = None) -> Self:
        out = as_path(name)
        out = out.resolve() if isinstance(out, Path) else out
        elsewhere = (
            None if scratch is None else as_path(scratch).absolute() / f"waggle-{digest_of(str(out).encode())[:16]}"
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
        """Keep any other job on this machine out of `work`. Raises WaggleError if `out` is taken."""
        with remote_errors(self.out, "write"):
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

    def staged(self, job: str) -> AnyPath:
        """Where a job writes its shards. S3 cannot rename, so there they go straight to their place."""
        return self.out if self.work.parent == self.out else self.work / f"data-{job}"

    def finish(self, staged: AnyPath, index: DataIndex, report: Report) -> None:
        _check_all_there(staged, index)
        if not isinstance(self.out, Path):
            put_blob(staged, index.encode())  # a --data-url must have it among the shards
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


def _hub_repository(out: AnyPath) -> tuple[str, str]:
    """The name of the Hub repository that holds `out`, and the path within it. A missing one is made, private."""
    from huggingface_hub import HfApi

    kind, *steps = str(out).removeprefix(HUB).strip("/").split("/")
    if kind != "datasets" or len(steps) < 2 or "@" in steps[1]:
        raise WaggleError(f"{out} is not a place to write. Name hf://datasets/OWNER/NAME, or a folder within it.")
    repository = "/".join(steps[:2])
    HfApi().create_repo(repository, repo_type="dataset", private=True, exist_ok=True)
    return repository, "".join(f"{step}/" for step in steps[2:])


def _push(staged: AnyPath, out: AnyPath, report: Report) -> None:
    """Upload to the Hub, many files to a commit and the index last. fsspec would make a commit of each file."""
    from huggingface_hub import CommitOperationAdd, HfApi

    repository, prefix = _hub_repository(out)
    blobs = names_in(staged / SHARD_FOLDER)
    if len(blobs) > HUB_FOLDER_FILES:
        raise WaggleError(
            f"The data has {len(blobs):,} files, and the Hub takes {HUB_FOLDER_FILES:,} in a folder. "
            f"It is whole in {staged}: move it from there."
        )
    names = [f"{SHARD_FOLDER}/{name}" for name in sorted(blobs - names_in(out / SHARD_FOLDER))] + [INDEX_FILE]
    meter = ProgressMeter("Uploading", len(names), report)
    for at in range(0, len(names), COMMIT_FILES):
        some = names[at : at + COMMIT_FILES]
        additions = [CommitOperationAdd(prefix + name, (staged / name).read_bytes()) for name in some]
        HfApi().create_commit(repository, additions, commit_message="Add prepared data", repo_type="dataset")
        meter.add(len(some))
