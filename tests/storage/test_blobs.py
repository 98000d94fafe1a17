import asyncio

from template.protocol import digest_of
from template.storage.blobs import DATA, PUBLIC, Blobs, round_shelf


def test_a_blob_lasts_as_long_as_its_longest_shelf(tmp_path):
    blobs = Blobs(tmp_path)
    old, renewed, public = (blobs.put(data, round_shelf(1)) for data in (b"old", b"renewed", b"public"))
    blobs.put(b"renewed", round_shelf(10))
    blobs.put(b"renewed", round_shelf(2))
    blobs.put(b"public", PUBLIC)
    blobs.drop_before(round_shelf(3))
    for view in (blobs, Blobs(tmp_path)):
        assert [view.find(digest) for digest in (old, renewed, public)] == [None, b"renewed", b"public"]
        assert view.is_public(public) and not view.is_public(renewed)


def test_a_damaged_blob_counts_as_missing_and_can_be_put_again(tmp_path):
    blobs = Blobs(tmp_path)
    digest = blobs.put(b"whole", PUBLIC)
    (tmp_path / PUBLIC / digest).write_bytes(b"who")
    assert blobs.find(digest) is None
    assert blobs.get(blobs.put(b"whole", PUBLIC)) == b"whole"


def test_the_shard_cache_drops_the_least_recently_used(tmp_path):
    blobs = Blobs(tmp_path, cache_bytes=25)
    used, idle = (blobs.put(bytes([n]) * 10, DATA) for n in range(2))
    blobs.get(used)
    new = blobs.put(b"n" * 10, DATA)
    assert idle not in blobs and {path.name for path in (tmp_path / DATA).iterdir()} == {used, new}
    Blobs(tmp_path, cache_bytes=25).put(b"after a restart", DATA)
    assert len(list((tmp_path / DATA).iterdir())) == 2


async def test_a_wait_for_a_blob_outlasts_one_that_gave_up(tmp_path):
    blobs, digest = Blobs(tmp_path), digest_of(b"late")
    impatient, patient = (asyncio.create_task(blobs.wait_for(digest)) for _ in range(2))
    await asyncio.to_thread(blobs.put, b"other", PUBLIC)
    impatient.cancel()
    await asyncio.wait([impatient])
    assert not patient.done()
    await asyncio.to_thread(blobs.put, b"late", PUBLIC)
    async with asyncio.timeout(10):
        await asyncio.gather(patient, blobs.wait_for(digest))
