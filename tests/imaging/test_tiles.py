from itertools import pairwise
from math import prod

import numpy as np
import pytest
from scipy import ndimage

from ampkit.imaging import tiles
from ampkit.result import Result, Status


@pytest.mark.parametrize("shape", [(100, 1024, 1024), (600, 600, 600), (4096, 4096), (40, 100_000)])
def test_plan_tiles_bounds_size_and_overlap(shape):
    ranges = tiles.plan_tiles(shape)
    tile_size = prod(parts[0].stop for parts in ranges)
    assert tile_size <= tiles.MAX_TILE_SIZES[len(shape)]
    assert tile_size * prod(map(len, ranges)) <= (1.5 if min(shape) == 600 else 1.25) * prod(shape)
    for parts, length in zip(ranges, shape, strict=True):
        assert (parts[0].start, parts[-1].stop) == (0, length)
        assert all(a.stop - b.start >= 2 * tiles.CONTEXT_MARGIN for a, b in pairwise(parts))


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("upsampling", [1, 2])
def test_map_tiles_matches_local_filter_of_whole_volume(thread_count, upsampling, monkeypatch, rng):
    monkeypatch.setattr(tiles, "get_thread_count", lambda: thread_count)
    monkeypatch.setattr(tiles, "MIN_SIDE_PER_MARGIN", 2)
    volume = rng.random((60, 50, 70, 2), np.float32)

    def recover_tile(window, options):
        mean = np.kron(volume[window], np.ones((*[upsampling] * 3, 1), np.float32))
        status = Status.STEP_LIMIT if all(part.start for part in window) else Status.CONVERGED
        return Result(ndimage.uniform_filter(mean, 3, axes=(0, 1, 2)), mean, status, 1, "filter", 1.0, 1.0, {}, {})

    ranges = tiles.plan_tiles(volume.shape[:3], upsampling, max_size=(42 * upsampling) ** 3)
    assert min(map(len, ranges)) > 1
    result = tiles.map_tiles(recover_tile, ranges, {}, upsampling)
    expected = recover_tile((slice(None),) * 3, {})
    assert result.mean.dtype == np.float32
    assert result.status == Status.STEP_LIMIT
    np.testing.assert_allclose(result.mean, expected.mean, atol=1e-3)
    np.testing.assert_allclose(result.variance, expected.variance, atol=1e-5)
