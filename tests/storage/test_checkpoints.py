import resource

import pytest
import torch

from template.errors import WaggleError
from template.storage.checkpoints import About, Checkpoints, read_about, read_group

WEIGHTS = {"weights": {"w": torch.arange(100_000.0)}}


def test_a_full_disk_is_named_and_the_last_checkpoint_opens(spec, tmp_path):
    checkpoints, limits = Checkpoints(tmp_path, keep=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoints.save(About(spec=spec, round=1), WEIGHTS)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(WaggleError, match="Free some space"):
            checkpoints.save(About(spec=spec, round=2), WEIGHTS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_about(checkpoints.choose()).round == 1
    assert torch.equal(read_group(checkpoints.choose(), "weights")["w"], WEIGHTS["weights"]["w"])


def test_a_checkpoint_that_is_cut_short_is_named_and_the_one_before_opens(spec, tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for number in (1, 2):
        checkpoints.save(About(spec=spec, round=number), WEIGHTS)
    (damaged := checkpoints.saved()[-1]).write_bytes(damaged.read_bytes()[:-1])
    with pytest.raises(WaggleError, match=f"{damaged.name} cannot be read.*Remove it"):
        read_about(checkpoints.choose())
    damaged.unlink()
    assert read_about(checkpoints.choose()).round == 1
