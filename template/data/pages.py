"""Writing an index, with its training shards on pages when they are many."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from template.data.dataset import INDEX_FILE, SHARD_FOLDER
from template.data.places import Place, write
from template.data.shards import Row, encode_shard
from template.errors import WaggleError
from template.protocol import Blob, DataIndex, DataPage, PagedSet, Shard, digest_of

PAGE_SHARDS = 2048
MOST_LISTED = 1 << 14  # training shards in an index of version 1, which every release reads


def put_blob(folder: Place, data: bytes) -> Blob:
    blob = Blob(digest=digest_of(data), size=len(data))
    write(folder / SHARD_FOLDER / blob.digest, data)
    return blob


def put_rows(folder: Place, rows: list[Row], shard_rows: int) -> tuple[Shard, ...]:
    groups = (rows[at : at + shard_rows] for at in range(0, len(rows), shard_rows))
    return tuple(Shard(**put_blob(folder, encode_shard(group)).model_dump(), rows=len(group)) for group in groups)


def put_pages(folder: Place, shards: Iterable[Shard]) -> PagedSet:
    """Holds one page at a time."""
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


def training_fields(folder: Place, shards: Iterable[Shard]) -> dict[str, Any]:
    """The fields of an index that has these training shards."""
    left = iter(shards)
    first = tuple(islice(left, MOST_LISTED + 1))
    if len(first) <= MOST_LISTED:
        return {"train": first}
    return {"version": 2, "train": (), "sets": (put_pages(folder, chain(first, left)),)}


def put_index(folder: Place, index: DataIndex) -> None:
    """The last thing to be written."""
    encoded = index.encode()
    if len(encoded) > DataIndex.MAX_BYTES:
        raise WaggleError(
            f"The index would take {len(encoded) >> 20} MiB, and nodes take {DataIndex.MAX_BYTES >> 20}. "
            "Use less data or fewer held-out files, or a larger --max-length."
        )
    write(folder / INDEX_FILE, encoded)
