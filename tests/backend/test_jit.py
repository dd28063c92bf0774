import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from ampkit.backend import jit

PROGRAM = """
from ampkit.backend.jit import kernel

@kernel
def add_one(value):
    return value + 1

print(add_one(1), sum(add_one.stats.cache_hits.values()))
"""


def run_kernel(directory, cache_directory):
    """Return the kernel's result and its number of cache hits, from a new process."""
    if not (script := directory / "program.py").exists():
        script.write_text(PROGRAM)
    variables = {"NUMBA_CACHE_DIR": str(cache_directory), "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    return list(map(int, subprocess.check_output([sys.executable, script], env=os.environ | variables).split()))


def test_kernel_runs_without_writable_cache(tmp_path):
    assert run_kernel(tmp_path, tmp_path / "program.py" / "cache") == [2, 0]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_kernel_rebuilds_damaged_cache(suffix, tmp_path):
    run_kernel(tmp_path, tmp_path / "cache")
    [path] = tmp_path.rglob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if suffix == "nbc" else content[:50])
    assert [run_kernel(tmp_path, tmp_path / "cache") for _ in range(2)] == [[2, 0], [2, 1]]


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 87), (np.float64, 708)])
def test_compiled_exp_is_accurate_to_rounding(dtype, limit):
    compute_exp = numba.njit(lambda values: np.array([jit.exp(value) for value in values]))
    values = np.linspace(-limit, limit, 20_001, dtype=dtype)
    np.testing.assert_allclose(compute_exp(values), np.exp(values.astype(float)), rtol=3 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(compute_exp(np.array([-np.inf, np.nan], dtype)), [0, np.nan])
