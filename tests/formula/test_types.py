"""A column's type is learned once, in training, and replayed."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from survweight.errors import DataError
from survweight.formula.frame import read_labels, snapshot


@pytest.mark.parametrize(
    ("values", "levels", "codes"),
    [
        (["1.10", "1.1", None, " ", "1.1"], ("1.1", "1.10"), [1, 0, -1, -1, 0]),
        ([10**17 + 1, 10**17], (str(10**17), str(10**17 + 1)), [1, 0]),
        (pd.array([10**17 + 1, None, 9], "Int64"), ("9", str(10**17 + 1)), [1, -1, 0]),
        ([10**20 + 1, 10**20], (str(10**20), str(10**20 + 1)), [1, 0]),
        (
            [2e15 + 1, 2e15, np.nan, 1.5],
            ("1.5", "2" + "0" * 15, f"{2 * 10**15 + 1}"),
            [2, 1, -1, 0],
        ),
        (pd.Categorical(["a", "z", None], ["z", "unused", "a"]), ("z", "a"), [1, 0, -1]),
        ([True, False], ("False", "True"), [1, 0]),
    ],
)
def test_labels_are_exact(values, levels, codes):
    labels = read_labels(pd.DataFrame({"id": values}), "id")
    assert (labels.levels, labels.codes.tolist()) == (levels, codes)


def test_identifiers_that_lost_digits_are_refused():
    with pytest.raises(DataError, match="id holds 100000000000000000 .* lost its last digits"):
        read_labels(pd.DataFrame({"id": [10**17 + 1, None, 10**17]}), "id")


def test_a_snapshot_shares_nothing_with_the_arrays_behind_a_frame():
    numbers, index = np.arange(3.0), np.array([5, 3, 9])
    columns = {"plain": numbers, "arrow": pd.arrays.ArrowExtensionArray(pa.array(numbers))}
    data = pd.DataFrame(columns, index=pd.Index(index, copy=False), copy=False)
    copy = snapshot(data)
    numbers[0], index[0] = 7, 7
    assert data.iloc[0].tolist() == [7, 7]
    assert (copy.index[0], copy.iloc[0].tolist()) == (5, [0, 0])
