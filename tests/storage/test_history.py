import json
import os

from template.storage.blobs import PUBLIC, Blobs
from template.storage.history import HISTORY_ROUNDS, STRIDE, forget_old_rounds, read_horizon


def test_old_seals_go_and_charters_and_what_an_earlier_release_stored_stay(tmp_path):
    blobs = Blobs(tmp_path)
    earlier = blobs.put(b'{"round":1,"from":"0.1.0"}', PUBLIC)
    os.utime(blobs.path(earlier), (0, 0))
    forget_old_rounds(blobs, 5000)
    assert read_horizon(blobs).first_kept == 0
    charter = blobs.put(b'{"from_round":1}', PUBLIC)
    os.utime(blobs.path(charter), (2**32, 2**32))
    seals = {}
    for number in range(5000, 10_001, 20):
        seals[number] = blobs.put(json.dumps({"round": number}).encode(), PUBLIC)
        os.utime(blobs.path(seals[number]), (2**32, 2**32))
        forget_old_rounds(blobs, number)
        assert len(list((tmp_path / PUBLIC).iterdir())) <= 3 + (HISTORY_ROUNDS + STRIDE) // 20
    assert [number for number, digest in seals.items() if digest in blobs] == list(range(9000, 10_001, 20))
    assert blobs.find(earlier) and blobs.find(charter)
