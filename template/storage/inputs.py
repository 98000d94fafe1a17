"""A run's inputs: those that its folder keeps, so that it can be evaluated and exported, and its data in a bucket."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from template.data.dataset import SHARD_FOLDER, Dataset
from template.protocol import DataIndex
from template.settings import Storage
from template.spec import Spec
from template.storage.blobs import KEPT, PUBLIC, Blobs
from template.storage.bucket import UPLOADS, Bucket
from template.tasks import each


def keep_inputs(blobs: Blobs, dataset: Dataset) -> None:
    index = dataset.index
    blobs.put(index.encode(), PUBLIC)
    for blob in (*index.validation, *index.test, *index.tokenizer_files.values()):
        blobs.put(dataset.read(blob), KEPT)


def kept_inputs(blobs: Blobs, spec: Spec) -> Dataset:
    """The spec's data, with only its held-out rows and its tokenizer."""
    return Dataset(DataIndex.decode(blobs.get(str(spec.data.digest))), lambda blob: blobs.get(blob.digest))


async def publish_data(folder: Path, storage: Storage, progress: Callable[[int, int], None]) -> str:
    """Upload what is not there yet, the index last, and return the public base URL."""
    index = Dataset.open(folder).index
    async with Bucket.open(storage, f"waggle/data/{index.digest}") as bucket:
        missing = sorted({blob.digest for blob in index.blobs}.difference(await bucket.names()))
        done = count(1)

        async def upload(digest: str) -> None:
            await bucket.upload(digest, folder / SHARD_FOLDER / digest)
            progress(next(done), len(missing))

        await each(upload, missing, UPLOADS)
        await bucket.put(index.digest, index.encode())
        return bucket.url
