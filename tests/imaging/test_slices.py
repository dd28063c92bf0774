import threading

import numpy as np
import pytest

from ampkit import Result
from ampkit.imaging import slices


def create_result(value):
    history = {"step": np.ones(value + 1)}
    return Result(np.full(3, value, float), np.ones(3), "converged", value, "exact", 1.0, 0.0, {"gain": 2.0}, history)


def test_map_slices_runs_slices_concurrently_and_keeps_order(monkeypatch):
    monkeypatch.setattr("ampkit.backend.threads.get_thread_count", lambda: 2)
    thread_names = {}

    def recover_index(index, options):
        thread_names[index] = threading.current_thread().name
        return create_result(3 * index[0] + index[1])

    result = slices.map_slices(recover_index, (2, 3), {"prior": abs})
    np.testing.assert_array_equal(result.mean[..., 0], np.arange(6).reshape(2, 3))
    np.testing.assert_array_equal(result.iterations, np.arange(6).reshape(2, 3))
    assert thread_names[1, 2].startswith("ampkit")
    slices.map_slices(recover_index, (2, 3), {"prior": abs, "callback": print})
    assert set(thread_names.values()) == {threading.current_thread().name}


@pytest.mark.parametrize("unusable", [0, 2])
def test_map_slices_flags_unusable_slice(unusable):
    def recover_index(index, options):
        if index == (unusable,):
            raise slices.UnusableSliceError
        return create_result(index[0])

    result = slices.map_slices(recover_index, (3,), {"prior": abs})
    is_usable = np.arange(3) != unusable
    np.testing.assert_array_equal(result.converged, is_usable)
    np.testing.assert_array_equal(result.variance[:, 0], np.where(is_usable, 1, np.inf))
    np.testing.assert_array_equal(result.learned["gain"], np.where(is_usable, 2, np.nan))
    assert np.isnan(result.history["step"][:, unusable]).all()
