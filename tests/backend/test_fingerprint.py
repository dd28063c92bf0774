import os
import subprocess
import sys
from types import ModuleType

import numpy as np
import pylops
import pytest
import scipy.sparse

from ampkit import operators, priors
from ampkit.backend.fingerprint import compute_fingerprint

USER_PROGRAM = """
import functools, threading
import numpy as np
THRESHOLD = {threshold}
@functools.cache
def get_threshold(depth):
    return get_threshold(depth - 1) if depth else THRESHOLD
def make_denoiser(gain):
    def denoise(noisy, sigma, offset={offset}):
        return [gain * value * (lambda: get_threshold(1))() + offset + {constant} for value in noisy]
    return denoise
class Denoiser:
    def __init__(self):
        self.lock, self.function = threading.Lock(), make_denoiser({gain})
    def __call__(self, noisy, sigma):
        return np.array(self.function(noisy, sigma)) * {scale} * (sigma in {{"a", "b", "c"}})
denoiser = Denoiser()
"""
PARAMETERS = {"threshold": 1.5, "offset": 2.5, "constant": 3.5, "gain": 4.5, "scale": 5.5}


def build_denoiser(**changes):
    namespace = {"__name__": "user_program"}
    exec(USER_PROGRAM.format(**PARAMETERS | changes), namespace)
    return namespace["denoiser"]


@pytest.mark.parametrize("name", PARAMETERS)
def test_fingerprint_covers_user_code(name):
    expected = compute_fingerprint(build_denoiser())
    assert compute_fingerprint(build_denoiser()) == expected
    assert compute_fingerprint(build_denoiser(**{name: 0.25})) != expected


def test_fingerprint_covers_attributes_of_user_modules():
    settings = ModuleType("user_settings")
    settings.gain = 1.0

    def denoise(noisy, sigma):
        return settings.gain * noisy

    before = compute_fingerprint(denoise)
    settings.gain = 2.0
    assert compute_fingerprint(denoise) != before


def test_fingerprint_is_equal_across_processes():
    program = USER_PROGRAM.format(**PARAMETERS) + (
        "from ampkit.backend.fingerprint import compute_fingerprint\nprint(compute_fingerprint(denoiser, np.eye(3)))"
    )
    digests = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(digests) == 1


@pytest.mark.parametrize("wrap", [np.asarray, scipy.sparse.csr_array, operators.Matrix, pylops.MatrixMult])
def test_fingerprint_covers_every_matrix_entry(wrap):
    matrix = np.random.default_rng(0).standard_normal((30, 40))
    wrapped = wrap(matrix.copy())
    expected = compute_fingerprint(wrapped)
    wrapped @ np.ones(40, np.float32)  # Fills caches and increments call counters.
    assert compute_fingerprint(wrapped) == expected
    matrix[17, 23] += 0.01
    assert compute_fingerprint(wrap(matrix)) != expected


def test_fingerprint_ignores_memory_layout():
    array = np.arange(12.0).reshape(3, 4)
    assert compute_fingerprint(np.asfortranarray(array)) == compute_fingerprint(array)
    assert compute_fingerprint(array.reshape(4, 3)) != compute_fingerprint(array)


def test_fingerprint_distinguishes_priors():
    assert compute_fingerprint(priors.GaussBernoulli(0.1)) == compute_fingerprint(priors.GaussBernoulli(0.1))
    assert compute_fingerprint(priors.GaussBernoulli(0.1)) != compute_fingerprint(priors.GaussBernoulli(0.2))
