import numpy as np
import pytest

from ampkit.priors.examples import Examples, as_training_examples, split_recording


def test_as_training_examples_keeps_typical_examples(digits, rng):
    for X in (digits, rng.standard_normal((40, 500)), rng.laplace(size=(2000, 3))):
        assert as_training_examples(X).excluded_count == 0


def test_as_training_examples_keeps_rare_class(rng):
    X = np.zeros((3000, 40))
    X[:, :20] = rng.standard_normal((3000, 20))
    X[:8, 20:] = 100 + rng.standard_normal((8, 20))
    X[8, 20:] = 100 * (-1) ** np.arange(20)
    assert Examples(X).isolated_indices.tolist() == [8]


@pytest.mark.parametrize(("shape", "expected"), [((500,), (32,)), ((1, 500), (32,)), ((500, 2), (32, 2))])
def test_split_recording_returns_windows(shape, expected, rng):
    recording = rng.standard_normal(shape)
    windows, stride = split_recording(recording, 32)
    assert windows.shape[1:] == expected
    np.testing.assert_array_equal(windows[7], recording.squeeze()[7 * stride : 7 * stride + 32])


def test_split_recording_rejects_short_recording():
    with pytest.raises(ValueError, match=r"window=32.*128 samples, got shape \(100,\)"):
        split_recording(np.ones(100), 32)


def test_create_shifted_windows_requires_consecutive_rows(rng):
    rows = np.arange(3200.0).reshape(100, 32)
    assert Examples(rng.permutation(rows)).create_shifted_windows() is None
    windows = Examples(rows).select(np.delete(np.arange(100), 50)).create_shifted_windows().read_rows(slice(None))
    assert len(windows) > 500
    assert (np.diff(windows) == 1).all()
    assert not np.isin(rows[50], windows).any()
