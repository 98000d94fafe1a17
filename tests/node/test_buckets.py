"""Whole rounds with a real MinIO."""

from template.devnet.faults import Point
from template.devnet.processes import reserved_port
from template.swarm.identity import Identity


def bucket_flags(bucket):
    return [f"--bucket.{name}={bucket[f'BUCKET_{name.upper()}']}" for name in ("name", "endpoint", "url")]


async def test_with_the_links_between_miners_cut_a_run_goes_on_through_buckets(
    net, quick_spec, dataset, minio, monkeypatch, caplog
):
    buckets = {uid: minio.new_bucket() for uid in (1, 3, 4)}
    for name in ("BUCKET_KEY_ID", "BUCKET_SECRET"):
        monkeypatch.setenv(name, buckets[1][name])
    flags = {uid: [*bucket_flags(bucket), "--bucket.allow=127.0.0.1/32"] for uid, bucket in buckets.items()}
    with reserved_port() as dead:
        for uid, other in ((3, 4), (4, 3)):
            peer_id = Identity(net.folder / f"w{other}/peer.key").peer_id
            flags[uid].append(f"--neuron.initial_peers=/ip4/127.0.0.1/tcp/{dead}/p2p/{peer_id}")
        await net.begin(quick_spec.changed(save_every=2), dataset, [1, 3, 4], rounds=2, flags=flags)
        early = []
        await net.at(1, Point.COMMITTED, lambda: early.extend(minio.keys(buckets[3])))
        await net.finish()
    net.assert_one_hash()
    assert not early
    for event in (event for uid in (3, 4) for event in net.rounds(uid).values()):
        assert event["reduced"] and event["bucket_bytes_received"] > 0
    assert f"waggle/1/{net.wallets[1].hotkey}/checkpoints/round-00000002.safetensors" in minio.keys(buckets[1])
    assert minio.secret not in caplog.text


async def test_a_refused_key_costs_one_message_and_no_round(net, quick_spec, dataset, minio, monkeypatch, caplog):
    monkeypatch.setenv("BUCKET_KEY_ID", "operator")
    monkeypatch.setenv("BUCKET_SECRET", "not the secret")
    await net.begin(quick_spec, dataset, [1, 3], rounds=2, flags={u: bucket_flags(minio.new_bucket()) for u in (1, 3)})
    await net.finish()
    net.assert_one_hash()
    assert sorted(net.seals()) == [0, 1, 2] and caplog.text.count("Check BUCKET_SECRET") == 2  # one for each neuron
    assert "not the secret" not in caplog.text
