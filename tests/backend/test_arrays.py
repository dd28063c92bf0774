from typing import NamedTuple

import numpy as np
import pytest

from ampkit.backend.arrays import compute_row_rms, concatenate_rows, select_rows


class State(NamedTuple):
    values: np.ndarray
    nested: object


def test_select_rows_keeps_structure():
    state = State(np.arange(3), State(np.eye(3), ({"weights": np.arange(3) * 2}, None, 7, np.float32(1))))
    selected = select_rows(state, np.array([False, True, True]))
    np.testing.assert_array_equal(selected.nested.values, np.eye(3)[1:])
    np.testing.assert_array_equal(selected.nested.nested[0]["weights"], [2, 4])
    assert selected.nested.nested[1:] == (None, 7, 1)


def test_concatenate_rows_inverts_select_rows():
    state = State(np.arange(3), {"weights": np.eye(3)})
    joined = concatenate_rows([select_rows(state, np.array(rows)) for rows in ([0], [1, 2])])
    np.testing.assert_equal(joined, state)


@pytest.mark.parametrize(("dtype", "scale"), [(float, 1e-300), (complex, 1e300), (np.float32, 1e-30), (float, 0)])
def test_compute_row_rms_stays_in_range(dtype, scale):
    values = np.array([[1, 7], [scale, 7 * scale]], dtype)
    np.testing.assert_allclose(compute_row_rms(values), [[5], [5 * scale]], rtol=1e-6)
