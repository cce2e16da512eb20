import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mf_torch.data import ids


@pytest.mark.parametrize(
    "values",
    [
        [7, 8, 7],
        [7, "8", 7.0],
        ["7", "8", " 7"],
        np.array([7.0, 8.0, 7.0], np.float32),
        np.array(["7", "8", "7"]),
        pd.Series([7, 8, 7], dtype="Int64"),
        pd.Series(pd.Categorical([7, 8, 7], categories=[9, 8, 7])),
        pa.chunked_array([[7], [8, 7]]),
    ],
)
def test_ids_are_encoded_as_text_for_any_type(values):
    distinct, codes = ids.encode(values)
    assert distinct.equals(pa.array(["7", "8"], pa.large_string()))
    assert codes.dtype == np.int32
    assert codes.tolist() == [0, 1, 0]
    assert ids.IdIndex(pa.array(["007", "7"], pa.large_string())).find(values).tolist() == [
        1,
        -1,
        1,
    ]


def test_ids_with_different_text_remain_distinct():
    distinct, _ = ids.encode(["007", 7, 7.5, 2**53, 2**53 + 1, 2**70, 1e15])
    assert distinct.to_pylist() == [
        *("007", "7", "7.5"),
        *map(str, (2**53, 2**53 + 1, 2**70, 10**15)),
    ]
