import pytest

from template.operator.audit import Audit
from template.settings import Compute


@pytest.mark.parametrize(
    "codec", [{"name": "topk", "bits": 2, "keep": 1024}, {"name": "slice", "bits": 4, "keep": 1024}]
)
async def test_a_subnet_trains_through_a_sparse_codec(net, quick_spec, dataset, codec):
    await net.begin(quick_spec.changed(codec={"update": codec, "average": codec}), dataset, [1, 3, 4], rounds=2)
    await net.finish()
    net.assert_one_hash()
    assert net.rounds(1)[2]["loss"] < net.rounds(1)[1]["loss"] and net.rounds(1)[2]["roster"] == [3, 4]
    assert not any(event["repairs"] for event in net.rounds(3).values())
    audit = Audit(net.folder / "w1", None, Compute.parse([]))
    assert not [fault for number in audit.rounds for fault in audit.check_round(number)] and audit.measured == [1, 2]
