import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from template.averaging import quant
from template.averaging.codecs import Dense, to_bytes
from template.averaging.quant import Quant
from template.averaging.sparse import Slice, TopK
from template.errors import BadMessage

# Each codec, and the most relative error that it may make on normal values. Four even levels can do no better
# than 0.345.
ERRORS = {Quant(2): 0.36, Quant(4): 0.11, Quant(8): 0.007, Dense(torch.float16): 3e-4, Dense(torch.float32): 0}
CODECS = st.sampled_from(list(ERRORS))
SPARSE = st.builds(TopK, st.sampled_from([1, 2]), KEEP := st.sampled_from([16, 128, 1024])) | st.builds(
    Slice, st.just(4), KEEP
)


@pytest.mark.parametrize("codec", ERRORS, ids=str)
def test_the_error_on_normal_values(codec):
    values = torch.randn(51_200, generator=torch.Generator().manual_seed(0))
    decoded = codec.decode(data := codec.encode(values), len(values))
    assert (decoded - values).norm() <= ERRORS[codec] * values.norm()
    assert codec.norm(data, len(values)) == pytest.approx(decoded.norm().item(), rel=1e-4)


def test_two_bit_bytes_worked_by_hand():
    # The mean size is 1.6, so the spacing is 2.0 and the levels are -3, -1, 1 and 3.
    values = torch.tensor([-2.6, -0.6, 0.6, 2.6] * 16)
    assert Quant(2).encode(values) == struct.pack("<f", 2.0)[2:] + bytes([0b11_10_01_00] * 16)
    assert Quant(2).decode(Quant(2).encode(values), 64).tolist() == [-3, -1, 1, 3] * 16


@given(CODECS, st.lists(st.floats(-1024, 1024, width=32), min_size=1, max_size=200))
def test_any_values_round_trip_at_the_stated_size(codec, numbers):
    values = torch.tensor(numbers)
    data = codec.encode(values)
    assert len(data) == codec.size(len(values))
    decoded = codec.decode(data, len(values))
    assert decoded.shape == values.shape
    assert codec.norm(data, len(values)) == pytest.approx(decoded.double().norm().item(), rel=1e-4, abs=1e-15)
    assert (decoded * values >= 0).all()
    assert decoded.abs().max() <= 2 * values.abs().max() + 1e-7


@given(CODECS | SPARSE, st.integers(1, 130), st.data())
def test_any_bytes_decode_to_finite_values_or_are_refused(codec, count, data):
    size = codec.size(count)
    with suppress(BadMessage):
        assert codec.decode(data.draw(st.binary(min_size=size, max_size=size)), count).isfinite().all()


@pytest.mark.parametrize("codec", [*ERRORS, TopK(1, 16), TopK(2, 16), Slice(2, 1024)], ids=str)
def test_bad_parts_are_refused_by_name(codec):
    with pytest.raises(BadMessage, match="wrong shape"):
        codec.decode(b"\0" * 8, 10**15)
    for value, name in ((torch.nan, "NaN"), (torch.inf, "infinity")):
        with pytest.raises(BadMessage, match=name):
            codec.decode(codec.encode(torch.tensor([1.0] + [value] * 63)), 64)


@given(st.sampled_from([2, 4, 8]), st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1), st.floats(0, 9))
def test_the_kernels_and_torch_give_the_same_bytes(bits, numbers, scale):
    def through():
        data = Quant(bits).encode(values)
        parts = [data, Quant(bits).encode(values.flip(0))]
        sums = [Quant(bits).reduce(parts, [scale, 0.37], len(values), Quant(into)) for into in (2, 4, 8)]
        decoded = Quant(bits).fill(torch.full_like(values, torch.nan), data)
        return data, sums, to_bytes(decoded), to_bytes(Quant(bits).add(values.clone(), data, scale))

    assert quant.KERNELS is not None
    noise = torch.randn(64 * 35, generator=torch.Generator().manual_seed(len(numbers)))  # more than one tile
    values = torch.cat([torch.tensor((numbers * 64)[:64]), noise * numbers[0], torch.zeros(64)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quant, "KERNELS", None)
        plain = through()
    assert through() == plain


@given(SPARSE, st.integers(1, 9000), st.sampled_from([0, 1, 3]))
def test_a_sparse_codec_keeps_signs_within_its_size(codec, count, power):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) ** power
    data = codec.encode(values, "seed")
    decoded = codec.decode(data, count, "seed")
    assert len(data) <= codec.size(count) and (decoded * values >= 0).all()
    assert 0 < decoded.count_nonzero() <= -(-count // 4096) * codec.keep


@pytest.mark.parametrize(("bits", "error"), [(1, 0.14), (2, 0.08)])
def test_topk_keeps_the_largest_in_close_to_the_fewest_bits(bits, error):
    values = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    data = TopK(bits, 64).encode(values.flatten())
    decoded = TopK(bits, 64).decode(data, values.numel()).view(64, 4096)
    assert (values.abs().where(decoded != 0, torch.inf).amin(1) > 0.999 * values.abs().topk(64).values[:, -1]).all()
    assert (decoded - values)[decoded != 0].norm() < error * decoded.norm()
    assert 7.36 < 8 * len(data) / 64**2 - bits * 1.25 < 7.7  # bits for each index; the first figure is the entropy


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_a_damaged_topk_part_is_refused_or_stays_in_bounds(place, change):
    data = bytearray(TopK(2, 64).encode(torch.arange(5000.0).sin()))
    data[place % len(data)] ^= change
    with suppress(BadMessage):
        assert TopK(2, 64).decode(bytes(data), 5000).isfinite().all()


def test_an_index_past_the_end_is_refused_by_name():
    data = TopK(1, 16).encode(torch.arange(4096.0))
    with pytest.raises(BadMessage, match="out of range"):
        TopK(1, 16).decode(data[:4] + b"\xff" * 14 + data[18:], 4096)


def test_each_seed_draws_another_slice():
    kept = [Slice(8, 512).decode(Slice(8, 512).encode(torch.ones(8192), s), 8192, s) != 0 for s in ("1/0", "2/0")]
    assert [int(each.sum()) for each in kept] == [1024, 1024] and 80 < (kept[0] & kept[1]).sum() < 180
