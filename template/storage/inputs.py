"""A run's inputs: those that its folder keeps, so that it can be evaluated and exported, and its data in a bucket."""

import asyncio
from collections.abc import Callable

from template.data.dataset import Dataset, kept_blobs
from template.data.pace import Pace, Report, Step, unreported
from template.data.places import Name
from template.protocol import Blob, DataIndex, PagedSet
from template.settings import Storage
from template.spec import Spec
from template.storage.blobs import KEPT, PUBLIC, Blobs
from template.storage.bucket import Bucket
from template.tasks import each

SHARD_UPLOADS = 8  # at once


def keep_inputs(blobs: Blobs, dataset: Dataset) -> None:
    index = dataset.index
    blobs.put(index.encode(), PUBLIC)
    for blob in kept_blobs(index):
        blobs.put(dataset.read(blob), KEPT)


def kept_inputs(blobs: Blobs, spec: Spec) -> Dataset:
    """The spec's data, with only its held-out rows and its tokenizer."""
    return Dataset(DataIndex.decode(blobs.get(str(spec.data.digest))), lambda blob: blobs.get(blob.digest))


class _Upload:
    """Of one folder's blobs. Whatever the bucket has already is left as it is."""

    def __init__(self, dataset: Dataset, bucket: Bucket, report: Report) -> None:
        self._dataset = dataset
        self._bucket = bucket
        index = dataset.index
        self._pace = Pace("Uploading", len(index.blobs) + sum(paged.shards for paged in index.sets), report)

    async def _blob(self, blob: Blob) -> None:
        if not (earlier := await self._bucket.has(blob.digest)):
            data = await asyncio.to_thread(self._dataset.read, blob)
            await self._bucket.put(blob.digest, data)
        self._pace.add(1, earlier=earlier)

    async def _set(self, number: int, paged: PagedSet) -> None:
        """A page goes up after its shards, so one that is there stands for them all."""
        for at, page in enumerate(paged.pages):
            if await self._bucket.has(page.digest):
                self._pace.add(min(paged.page_shards, paged.shards - at * paged.page_shards), earlier=True)
                continue
            await each(self._blob, await asyncio.to_thread(self._dataset.page, number, at), SHARD_UPLOADS)
            await self._bucket.put(page.digest, await asyncio.to_thread(self._dataset.read, page))

    async def run(self) -> None:
        index = self._dataset.index
        await each(self._blob, index.blobs, SHARD_UPLOADS)
        for number, paged in enumerate(index.sets):
            await self._set(number, paged)
        await self._bucket.put(index.digest, index.encode())


async def publish_data(
    folder: Name,
    storage: Storage,
    progress: Callable[[int, int], None] = lambda done, total: None,
    *,
    report: Report = unreported,
) -> str:
    """Upload what is not there yet, the index last, and return the public base URL.

    All blends and large sets share one prefix, so a blend with other weights uploads little.
    """

    def tell(step: Step) -> None:
        report(step)
        progress(step.done, step.total)

    dataset = await asyncio.to_thread(Dataset.open, folder)
    index = dataset.index
    async with Bucket.open(storage, f"waggle/data/{'sets' if index.sets else index.digest}") as bucket:
        await _Upload(dataset, bucket, tell).run()
        return bucket.url
