"""An object that occurs twice in a model is stored once, and repeats cannot expand without end."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.naive_bayes import GaussianNB

import survweight as sw
from survweight.storage.codec import Decoder, Encoder


@sw.saved("tests.holder")
@dataclass(frozen=True)
class Holder:
    parts: object


def round_trip(value):
    encoder = Encoder()
    data = json.loads(json.dumps(encoder.encode(value)))
    return Decoder(encoder.members, {"f": abs}, []).decode(data), encoder.members


@pytest.mark.parametrize("shared", [np.arange(9.0), GaussianNB(), Holder(np.arange(9.0))])
def test_stored_once_and_shared_again(shared):
    loaded, members = round_trip([Holder(shared) for _ in range(20)])
    assert len(members) == 1
    assert all(one.parts is loaded[0].parts for one in loaded)
    assert repr(loaded[0].parts) == repr(shared)


def test_equal_arrays_that_are_not_the_same_stay_apart():
    (first, second), _ = round_trip([np.zeros(3), np.zeros(3)])
    assert first is not second


@given(st.integers(0, 500), st.lists(st.integers(1, 25), min_size=1, max_size=3))
def test_whatever_is_written_can_be_read_however_often_it_repeats(length, repeats):
    value = Holder({"values": np.arange(length), "f": abs, "text": "x" * length, "gap": np.nan})
    for count in repeats:
        value = Holder((value,) * count)
    loaded, _ = round_trip(value)
    for count in reversed(repeats):
        assert len(loaded.parts) == count
        loaded = loaded.parts[-1]
    assert loaded.parts["values"].tolist() == list(range(length))


def test_repeats_of_repeats_are_refused():
    data = [{"type": "tests.holder", "fields": {"parts": 0}, "id": 0}]
    for level in range(60):
        fields = {"parts": [{"same": level}] * 2}
        data.append({"type": "tests.holder", "fields": fields, "id": level + 1})
    with pytest.raises(ValueError, match="expand it over 100 times"):
        Decoder({}, {}, []).decode(data)
