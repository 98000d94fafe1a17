"""`waggle data publish`: uploading prepared data to the operator's bucket."""

import asyncio

from template.data.dataset import Dataset
from template.data.paths import PathName
from template.data.progress import ProgressMeter, Report, unreported
from template.protocol import Blob, PagedSet
from template.settings import Storage
from template.storage.bucket import Bucket
from template.tasks import each

SHARD_UPLOADS = 8  # at once


class _Upload:
    """The upload of one folder's blobs, but for the held-out ones. What the bucket has already is not sent again."""

    def __init__(self, dataset: Dataset, bucket: Bucket, report: Report) -> None:
        self._dataset = dataset
        self._bucket = bucket
        index = dataset.index
        self._blobs = (*index.train, *index.tokenizer_files.values())
        self._meter = ProgressMeter("Uploading", len(self._blobs) + sum(paged.shards for paged in index.sets), report)

    async def _put(self, blob: Blob) -> bool:
        """Returns whether the bucket had these very bytes. Reading them checks their digest."""
        data = await asyncio.to_thread(self._dataset.read, blob)
        if not (earlier := await self._bucket.holds(blob.digest, data)):
            await self._bucket.put(blob.digest, data)
        return earlier

    async def _blob(self, blob: Blob) -> None:
        self._meter.add(1, earlier=await self._put(blob))

    async def _withdraw(self, held_out: Blob) -> None:
        """Earlier releases uploaded these too."""
        if await self._bucket.has(held_out.digest):
            await self._bucket.delete(held_out.digest)

    async def _set(self, number: int, paged: PagedSet) -> None:
        for at, page in enumerate(paged.pages):
            await each(self._blob, await asyncio.to_thread(self._dataset.page, number, at), SHARD_UPLOADS)
            await self._put(page)

    async def run(self) -> None:
        index = self._dataset.index
        await each(self._withdraw, index.held_out, SHARD_UPLOADS)
        await each(self._blob, self._blobs, SHARD_UPLOADS)
        for number, paged in enumerate(index.sets):
            await self._set(number, paged)
        await self._bucket.put(index.digest, index.encode())


async def publish_data(folder: PathName, storage: Storage, *, report: Report = unreported) -> str:
    """Upload what is not there yet, the index last, and return the public base URL.

    All blends and large sets share one prefix, so a blend with other weights uploads little.
    """
    dataset = await asyncio.to_thread(Dataset.open, folder)
    index = dataset.index
    async with Bucket.open(storage, f"waggle/data/{'sets' if index.sets else index.digest}") as bucket:
        await _Upload(dataset, bucket, report).run()
        return bucket.url
