"""Folders and files that are on this machine, in S3 or on the Hub."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from upath import UPath

from template.data.hub import hub_errors
from template.errors import Setback, WaggleError, first_line
from template.files import replacing

HUB = "hf://"
S3 = "s3://"
S3_CURE = "Check the name, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
STAMPS = ("size", "mtime", "ETag", "blob_id")  # here, in S3 and on the Hub
READ_AHEAD = 4 << 20  # bytes

AnyPath = Path | UPath
PathName = str | os.PathLike[str] | UPath


def as_path(name: PathName) -> AnyPath:
    if isinstance(name, UPath):
        return name
    text = os.fspath(name)
    if text.startswith(S3):
        return UPath(text, use_listings_cache=False)  # other processes write there too
    if text.startswith(HUB):
        return UPath(text)
    if "://" in text and not Path(text).exists():
        raise WaggleError(f"{text.partition('://')[0]}:// is not supported. Name a path, s3://… or hf://datasets/….")
    return Path(text)


def open_to_read(file: AnyPath, *, ahead: bool = True) -> IO[bytes]:
    """Open a file. Without `ahead`, a remote file fetches just the bytes that are asked for."""
    if isinstance(file, Path):
        return file.open("rb")
    return file.open("rb", block_size=READ_AHEAD, cache_type="readahead" if ahead else "none")


@contextmanager
def open_to_write(file: AnyPath) -> Iterator[IO[bytes]]:
    """Open a file that appears only once it is whole."""
    with replacing(file) if isinstance(file, Path) else nullcontext(file) as target, target.open("wb") as opened:
        yield opened


def write(file: AnyPath, data: bytes) -> None:
    with open_to_write(file) as opened:
        opened.write(data)


def link_or_write(source: AnyPath, target: AnyPath, data: bytes) -> None:
    """Copy a file that holds `data` and never changes. Within one disk this is a hard link, which takes no room."""
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # as on another disk
            return target.hardlink_to(source)
    return write(target, data)


def stamp_in(about: Mapping[str, Any]) -> str:
    """What changes when a file does, from what fsspec says of it."""
    return repr([about.get(key) for key in STAMPS])


def about_file(file: AnyPath) -> dict[str, Any]:
    if isinstance(file, Path):
        found = file.stat()
        return {"size": found.st_size, "mtime": found.st_mtime_ns}
    file.fs.invalidate_cache(file.path)
    return dict(file.fs.info(file.path))


def stamp_of(file: AnyPath) -> str:
    return stamp_in(about_file(file))


def names_in(folder: AnyPath) -> set[str]:
    return {each.name for each in folder.iterdir()} if folder.is_dir() else set()


def remove(folder: AnyPath) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        folder.fs.rm(folder.path, recursive=True)


@contextmanager
def _s3_errors(doing: str) -> Iterator[None]:
    """Turn S3's errors into refusals. The server's own words are left out: they can quote the key."""
    from botocore.exceptions import BotoCoreError, NoCredentialsError

    try:
        yield
    except (NoCredentialsError, PermissionError, FileNotFoundError) as error:
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else "no key was given, or it was refused"
        raise WaggleError(f"Could not {doing}: {cause}. {S3_CURE}.") from error
    except BotoCoreError as error:
        raise Setback(f"Could not {doing}: {first_line(error)}. {S3_CURE}.") from error


@contextmanager
def remote_errors(name: object, verb: str) -> Iterator[None]:
    """Turn a failure to reach S3 or the Hub into a refusal that names the cause."""
    errors = {HUB: hub_errors, S3: _s3_errors}.get(str(name)[: len(HUB)])
    with errors(f"{verb} {name}") if errors else nullcontext():
        yield


@contextmanager
def full_disk_errors(out: object, need: str) -> Iterator[None]:
    """Turn a full disk into a Setback, since it may pass. `need` says how much room the job takes."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cure = "Free some space, or name a folder on another disk"
        raise Setback(f"Could not write {out}: {error.strerror}. It takes {need}. {cure}.") from error
