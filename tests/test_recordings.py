import numpy as np
import pytest

import ampkit
from ampkit import channels, operators, priors


def draw_melody(rng, note_count=4, length=400):
    times = np.arange(note_count * length)
    phases = np.cumsum(np.repeat(rng.uniform(0.1, 0.3, note_count), length))
    return np.sin(phases) + 0.5 * np.sin(2 * phases + 1) + 0.003 * rng.standard_normal(len(times))


def test_repair_fills_gaps_and_keeps_other_samples(rng, error_db):
    x = draw_melody(rng)
    is_known = abs(np.arange(len(x)) % 400 - 200) > 12
    y = np.where(is_known, x, np.nan)
    result = ampkit.repair_recording(y, window=256)
    assert result.converged and result.learned["repaired_count"] == 100
    assert error_db(result.mean[~is_known], x[~is_known]) < -25
    assert 0.1 < np.mean((result.mean - x) ** 2) / result.variance.mean() < 3
    np.testing.assert_array_equal(result.mean[is_known], x[is_known])
    assert np.isnan(y[~is_known]).all()
    for arguments in ((np.where(is_known, x, np.inf), is_known), (np.ma.masked_array(x, ~is_known),)):
        np.testing.assert_array_equal(ampkit.repair_recording(*arguments, window=256).mean, result.mean)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_repair_restores_clipped_peaks_of_each_track(dtype, rng, error_db):
    x = (1e4 * np.stack([draw_melody(rng, 1), 0.1 * draw_melody(rng, 1)])).astype(dtype)
    y = x.clip(-9000, 8000)
    result = ampkit.repair_recording(y, channel=channels.Clipping(-9000, 8000), window=256)
    assert result.converged.all() and result.learned["repaired_count"][1] == 0
    assert error_db(result.mean[0], x[0].astype(float)) < error_db(y[0].astype(float), x[0].astype(float)) - 20
    assert (result.mean[y == 8000] >= 8000).all() and (result.mean[y == -9000] <= -9000).all()
    np.testing.assert_array_equal(result.mean[1], x[1])


def test_gap_longer_than_window_is_undetermined(rng):
    y = draw_melody(rng, 2)
    y[200:600] = np.nan
    result = ampkit.repair_recording(y, window=128)
    assert result.status == "undetermined"
    assert result.variance[400] == pytest.approx(np.nanvar(y))


def test_gap_in_silence_stays_silent():
    y = np.zeros(300)
    y[100:110] = np.nan
    result = ampkit.repair_recording(y, window=128)
    assert result.converged and abs(result.mean).max() < 1e-6


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.zeros((100, 2)), {}, "tracks first"),
        (np.full(100, np.nan), {}, "8 known samples"),
        (np.full(100, np.inf), {}, "finite"),
        (np.zeros(100), {"is_known": np.ones(99, bool)}, "is_known must have shape"),
        (np.zeros(100), {"window": 3}, "window"),
        (np.zeros(100), {"overlap": 1}, "overlap"),
        (np.full(100, 2.0), {"channel": channels.Clipping(-1, 1)}, "high=1"),
    ],
)
def test_repair_rejects_invalid_arguments(y, options, message):
    with pytest.raises(ValueError, match=message):
        ampkit.repair_recording(y, **options)


@pytest.mark.parametrize("prior", [None, priors.SparseMixture(), ampkit.denoisers.TotalVariation()])
@pytest.mark.parametrize("channel", [channels.Clipping(-0.9, 0.7), channels.Quantizer(6, -0.9, 0.7)])
def test_estimate_never_contradicts_saturated_sample(channel, prior, rng):
    x = draw_melody(rng, 1, 200) + 0.2 * rng.standard_normal(200)
    y = channel.sample(x)
    mean = ampkit.recover(y, operators.Mask(200), prior, channel=channel).mean
    step = 1.6 / 64 * isinstance(channel, channels.Quantizer)
    assert (mean[y == y.max()] >= 0.7 - step).all() and (mean[y == y.min()] <= -0.9 + step).all()
