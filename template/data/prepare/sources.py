"""Finding the input files, on this machine, in S3, on the Hub and inside zip archives."""

import glob
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fsspec.utils import glob_translate
from upath import UPath

from template.data.paths import about_file, as_path, open_to_read, remote_errors, stamp_in, stamp_of
from template.data.prepare.formats import DEFAULT_ENCODING, RECORD_FORMATS, TEXT, compression_of, ending_of
from template.errors import Setback, WaggleError

SAVED_DATASET = "dataset_info.json"  # which `datasets` saves beside its Arrow files, with the next
SAVED_STATE = "state.json"
SAVED_SPLITS = "dataset_dict.json"
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|citation)(\.\w+)?|_success", re.IGNORECASE)

Note = Callable[[str], None]
Listing = Mapping[str, Mapping[str, Any]]  # what is known of each file, by its path


@dataclass(frozen=True)
class Source:
    """One input file, or one `member` of a zip archive."""

    file: str
    size: int
    stamp: str  # of the file, when it was found
    within: str  # its path in the folder that was named, or else just its name
    member: str | None = None
    given_format: str | None = None
    encoding: str = DEFAULT_ENCODING

    @property
    def name(self) -> str:
        return self.file if self.member is None else f"{self.file}/{self.member}"

    @property
    def identity(self) -> str:
        """A name that is the same for any two paths to one local file."""
        return self.name if "://" in self.name else str(Path(self.name).resolve())

    @property
    def format(self) -> str:
        return self.given_format or RECORD_FORMATS.get(ending_of(self.name), TEXT)

    @property
    def packed(self) -> bool:
        """Whether it can be read only from its start."""
        return self.member is not None or compression_of(self.name) is not None

    def open(self) -> IO[bytes]:
        raw = open_to_read(as_path(self.file))
        return raw if self.member is None else zipfile.ZipFile(raw).open(self.member)

    def check_unchanged(self) -> None:
        if stamp_of(as_path(self.file)) != self.stamp:
            raise Setback(f"{self.file} changed while it was read. Once it is finished, run this again.")


def _is_hidden(path: str) -> bool:
    return any(step.startswith((".", "__MACOSX")) for step in PurePosixPath(path).parts)


def _members(archive: Source) -> Iterator[Source]:
    try:
        with archive.open() as raw, zipfile.ZipFile(raw) as opened:
            members = sorted(opened.infolist(), key=lambda member: member.filename)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise WaggleError(f"{archive.name} is not a whole zip archive. Fetch it again, or leave it out.") from error
    for member in members:
        if member.flag_bits & 1:
            raise WaggleError(f"{archive.name} has a password. Unpack it, and name its files.")
        if not member.is_dir() and not _is_hidden(member.filename):
            within = f"{archive.within}/{member.filename}"
            yield replace(archive, size=member.file_size, within=within, member=member.filename)


def _fail(error: OSError) -> None:
    raise error


def _walk(root: str, *, hidden: bool) -> Iterator[str]:
    """The files under a local folder. A linked folder is entered once, and after the real ones."""
    seen = set()
    tops = [root]
    for top in tops:
        for folder, inner, files in os.walk(top, onerror=_fail):
            if (real := Path(folder).resolve()) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(name for name in inner if hidden or not _is_hidden(name))
            tops += [str(path) for name in inner if (path := Path(folder, name)).is_symlink()]
            yield from (str(Path(folder, name)) for name in files if hidden or not _is_hidden(name))


def _local_matches(pattern: str) -> list[str]:
    """The library's own `**` would go round a loop of links."""
    fixed = str(Path(*takewhile(lambda step: "**" not in step, Path(pattern).parts)))
    found = glob.glob(fixed, include_hidden=True)  # noqa: PTH207 - the pattern is absolute
    if fixed != pattern:
        found = [file for top in found if Path(top).is_dir() for file in _walk(top, hidden=True)]
    return [file for file in found if not Path(file).is_dir() and re.match(glob_translate(pattern), file)]


def _local_files(where: Path) -> Listing:
    """Each file once, however many links lead to it. A broken link raises OSError."""
    path = str(where.absolute())
    found = _walk(path, hidden=False) if where.is_dir() else _local_matches(path)
    once = {Path(file).resolve(): file for file in sorted(found, reverse=True)}
    return {file: about_file(Path(file)) for file in once.values() if not Path(file).exists() or Path(file).is_file()}


def _remote_files(where: UPath) -> Listing:
    found = where.fs.find(where.path, detail=True) if where.is_dir() else where.fs.glob(where.path, detail=True)
    return {file: about for file, about in found.items() if about["type"] == "file"}


def _files(name: str) -> tuple[list[Source], bool]:
    """The files that a name stands for, and whether it names a folder."""
    where = as_path(name)
    if where.is_file():
        about = about_file(where)
        return [Source(name, about["size"], stamp_in(about), where.name)], False
    folder = where.is_dir()
    if isinstance(where, Path):
        scheme, path, found = "", str(where.absolute()), _local_files(where)
    else:
        scheme, path, found = f"{where.protocol}://", where.path, _remote_files(where)
    steps = PurePosixPath(path).parts
    fixed = len(steps if folder else list(takewhile(lambda step: not glob.has_magic(step), steps)))
    sources = [
        Source(scheme + file, about["size"], stamp_in(about), "/".join(PurePosixPath(file).parts[fixed:]))
        for file, about in sorted(found.items())
    ]
    return [source for source in sources if not (folder and _is_hidden(source.within))], folder


def _data_among(sources: list[Source], records_only: bool, note: Note) -> list[Source]:
    """A folder's files, less those that only describe its records."""
    paths = [PurePosixPath(source.name) for source in sources]
    saved = {path.parent for path in paths if path.name == SAVED_DATASET}
    has_records = any(source.format != TEXT for source in sources)
    kept = []
    for source, path in zip(sources, paths, strict=True):
        if path.name == SAVED_SPLITS or (path.parent in saved and path.name in (SAVED_DATASET, SAVED_STATE)):
            continue
        if (has_records and _NOT_DATA.fullmatch(path.name)) or (records_only and source.format == TEXT):
            note(source.name)
        else:
            kept.append(source)
    return kept


def find_sources(
    names: Sequence[str],
    *,
    records_only: bool,
    given_format: str | None = None,
    encoding: str = DEFAULT_ENCODING,
    note: Note = lambda name: None,
) -> list[Source]:
    """The files that these files, folders and patterns name. `note` is told of each visible one that is left out."""
    sources = []
    for name in names:
        with remote_errors(name, "list"):
            files, folder = _files(name)
            found = [each for file in files for each in (_members(file) if ending_of(file.name) == ".zip" else [file])]
        found = [replace(source, given_format=given_format, encoding=encoding) for source in found]
        if folder or any(source.member for source in found):
            found = _data_among(found, records_only, note)
        if not found:
            raise WaggleError(f"{name} does not exist, or holds no data. Name a file, a folder or hf://datasets/….")
        sources += found
    return sources
