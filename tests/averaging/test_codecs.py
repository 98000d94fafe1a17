import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from template.averaging.codecs import Dense, Quant
from template.errors import BadMessage

# Each codec, and the most relative error that it may make on normal values. Four even levels can do no better
# than 0.345.
ERRORS = {Quant(2): 0.36, Quant(4): 0.11, Quant(8): 0.007, Dense(torch.float16): 3e-4, Dense(torch.float32): 0}
CODECS = st.sampled_from(list(ERRORS))


@pytest.mark.parametrize("codec", ERRORS, ids=str)
def test_the_error_on_normal_values(codec):
    values = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    assert (codec.decode(codec.encode(values), len(values)) - values).norm() <= ERRORS[codec] * values.norm()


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
    assert (decoded * values >= 0).all()
    assert decoded.abs().max() <= 2 * values.abs().max() + 1e-7


@given(CODECS, st.integers(1, 130), st.data())
def test_any_bytes_decode_to_finite_values_or_are_refused(codec, count, data):
    size = codec.size(count)
    with suppress(BadMessage):
        assert codec.decode(data.draw(st.binary(min_size=size, max_size=size)), count).isfinite().all()


@pytest.mark.parametrize("codec", ERRORS, ids=str)
def test_bad_parts_are_refused_by_name(codec):
    with pytest.raises(BadMessage, match="wrong shape"):
        codec.decode(b"\0" * 8, 10**15)
    for value, name in ((torch.nan, "NaN"), (torch.inf, "infinity")):
        with pytest.raises(BadMessage, match=name):
            codec.decode(codec.encode(torch.tensor([1.0, value])), 2)
