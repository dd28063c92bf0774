import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import ampkit
from ampkit import denoisers, operators, priors
from ampkit.inference import batches

PRIOR = priors.GaussBernoulli(0.1)


def test_chunking_preserves_result(sparse_problem, rng, monkeypatch):
    A = sparse_problem[1]
    y = PRIOR.sample((7, 400), rng) @ A.T + 0.01 * rng.standard_normal((7, 200))
    for prior in (None, denoisers.Function(lambda noisy, sigma: noisy * (1 - np.exp(-((noisy / sigma) ** 2) / 6)))):
        with threadpool_limits(1):
            whole = ampkit.recover(y, A, prior)
        with monkeypatch.context() as patch:
            patch.setattr(batches, "CHUNK_ENTRIES", 800)
            chunked = ampkit.recover(y, A, prior)
        np.testing.assert_allclose(chunked.mean, whole.mean, atol=1e-8)
        np.testing.assert_array_equal(chunked.iterations, whole.iterations)
        np.testing.assert_array_equal(np.isfinite(chunked.history["step"]).sum(0), whole.iterations)


class CallCounter:
    """Records the largest number of calls that overlap."""

    def __init__(self):
        self.active, self.max_overlap = [], 0

    def record(self):
        self.active.append(None)
        time.sleep(0.002)
        self.max_overlap = max(self.max_overlap, len(self.active))
        self.active.pop()


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("kind", ["denoiser", "operator"])
def test_user_subclass_is_serialized_unless_thread_safe(kind, thread_safe, sparse_problem, monkeypatch):
    y, A, _ = sparse_problem
    counter, prior = CallCounter(), None
    monkeypatch.setattr(batches, "CHUNK_ENTRIES", 400)
    monkeypatch.setattr("ampkit.inference.validation.MAX_DENSIFIED_ENTRIES", 0)

    class Denoiser(denoisers.SoftThreshold):
        def apply(self, *arguments):
            counter.record()
            return super().apply(*arguments)

    class Operator(operators.Operator):
        def apply(self, x):
            counter.record()
            return x @ sparse_problem[1].T

        def apply_adjoint(self, y):
            return y @ sparse_problem[1]

    if thread_safe:
        Denoiser.thread_safe = Operator.thread_safe = True
    A, prior = (A, Denoiser()) if kind == "denoiser" else (Operator(400, 200), None)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: ampkit.recover([y, y], A, prior, max_iterations=10), range(2)))
    assert (counter.max_overlap > 1) == thread_safe
