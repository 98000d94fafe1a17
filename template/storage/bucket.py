"""One operator's own S3 bucket, under one prefix."""

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import BotoCoreError, ClientError

from template.errors import Setback, WaggleError
from template.settings import Storage
from template.storage.web import THROTTLING, seconds_to_rest

PIECE_BYTES = 16 << 20  # of a multipart upload. S3 takes 10,000 of them, and R2 wants them all of one size.
UPLOADS = 4  # objects at once, each one piece at a time
THROTTLED_TRIES = 10  # of one request, which take over two minutes
LONGEST_BACKOFF = 30  # seconds
CURES = {
    "InvalidAccessKeyId": "Check BUCKET_KEY_ID",
    "SignatureDoesNotMatch": "Check BUCKET_SECRET",
    "AccessDenied": "Let the key list, write and delete in the bucket",
    "NoSuchBucket": "Check --bucket.name",
}
CONFIG = AioConfig(
    retries={"mode": "standard", "max_attempts": 3},  # with backoff
    connect_timeout=10,
    read_timeout=60,
    # R2 and older MinIO refuse the checksum trailers that botocore would add. Readers check digests anyway.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


def _pause_if_throttled(response: tuple[Any, Any] | None, attempts: int, **_: Any) -> float | None:
    """Seconds before botocore tries again, or None for its own rules, which ignore Retry-After and most 429s."""
    if response is None or response[0].status_code not in THROTTLING or attempts >= THROTTLED_TRIES:
        return None
    backoff: float = min(LONGEST_BACKOFF, 2 ** (attempts - 1)) * random.uniform(0.5, 1.5)
    return seconds_to_rest(response[0].headers.get("retry-after")) + backoff


@contextmanager
def _explained() -> Iterator[None]:
    """Turn S3's errors into a Setback with its cure. The server's own words are left out: they can quote the key."""
    try:
        yield
    except ClientError as error:
        if (status := error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")) in THROTTLING:
            raise Setback(f"the bucket is over its rate limit ({status}). Ask its provider for a higher one") from error
        code = str(error.response["Error"].get("Code"))[:40]
        raise Setback(f"the bucket refused ({code}). {CURES.get(code, 'Check the bucket and its keys')}") from error
    except (BotoCoreError, aiohttp.ClientError, TimeoutError) as error:
        raise Setback(f"the bucket cannot be used ({type(error).__name__}). Check --bucket.endpoint") from error


class Bucket:
    """The objects under one prefix of a bucket. No name can reach outside it. Every method raises Setback."""

    def __init__(self, client: Any, settings: Storage, prefix: str) -> None:
        self._client = client
        self._name = settings.bucket_name
        self._prefix = f"{prefix}/"
        self.url = f"{settings.bucket_url}/{prefix}"

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Storage, prefix: str) -> AsyncIterator[Self]:
        """Connect with the given key alone, so that botocore never goes looking for another."""
        if settings.bucket_key_id is None or settings.bucket_secret is None:
            raise WaggleError("No bucket is set. Fill in the BUCKET_ lines that .env.example shows.")
        async with get_session().create_client(
            "s3",
            endpoint_url=settings.bucket_endpoint,
            region_name=settings.bucket_region,
            aws_access_key_id=settings.bucket_key_id.get_secret_value(),
            aws_secret_access_key=settings.bucket_secret.get_secret_value(),
            config=CONFIG,
        ) as client:
            client.meta.events.register_first("needs-retry.s3", _pause_if_throttled)
            yield cls(client, settings, prefix)

    def _object(self, name: str) -> dict[str, Any]:
        return {"Bucket": self._name, "Key": self._prefix + name}

    async def put(self, name: str, data: bytes) -> None:
        with _explained():
            await self._client.put_object(Body=data, **self._object(name))

    async def upload(self, name: str, path: Path) -> None:
        with _explained(), path.open("rb") as file:
            if path.stat().st_size <= PIECE_BYTES:
                await self.put(name, await asyncio.to_thread(file.read))
            else:
                await self._upload_pieces(name, file)

    async def _upload_pieces(self, name: str, file: BinaryIO) -> None:
        """A multipart upload. That of s3fs reads on the event loop, and leaves its pieces behind when cancelled."""
        begun = await self._client.create_multipart_upload(**self._object(name))
        upload = self._object(name) | {"UploadId": begun["UploadId"]}
        pieces = list[dict[str, Any]]()
        try:
            while data := await asyncio.to_thread(file.read, PIECE_BYTES):
                sent = await self._client.upload_part(Body=data, PartNumber=len(pieces) + 1, **upload)
                pieces.append({"ETag": sent["ETag"], "PartNumber": len(pieces) + 1})
            await self._client.complete_multipart_upload(MultipartUpload={"Parts": pieces}, **upload)
        except BaseException:  # pieces that are left behind are billed, and no listing shows them
            with suppress(Setback), _explained():
                async with asyncio.timeout(5):
                    await self._client.abort_multipart_upload(**upload)
            raise

    async def names(self) -> list[str]:
        with _explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._prefix)
            return [o["Key"].removeprefix(self._prefix) async for page in pages for o in page.get("Contents", ())]

    async def _entry(self, name: str) -> dict[str, Any] | None:
        """This asks for a listing, since a refused HEAD request does not say why."""
        with _explained():
            found = await self._client.list_objects_v2(Bucket=self._name, Prefix=self._prefix + name, MaxKeys=1)
        return next((entry for entry in found.get("Contents", ()) if entry["Key"] == self._prefix + name), None)

    async def has(self, name: str) -> bool:
        return await self._entry(name) is not None

    async def holds(self, name: str, data: bytes) -> bool:
        """Whether `put` has stored just these bytes. It is never so where ETags are not MD5, as under KMS."""
        entry = await self._entry(name)
        return entry is not None and entry["ETag"].strip('"') == hashlib.md5(data, usedforsecurity=False).hexdigest()

    async def delete(self, name: str) -> None:
        with _explained():
            await self._client.delete_object(**self._object(name))
