"""Regression on simulated genotypes"""

import time
import tracemalloc

import numpy as np
from harness import make_row, run_sections
from scipy.special import ndtri
from sklearn.linear_model import LassoCV

from ampkit.sklearn import AMPRegressor

TEST_ROW_COUNT = 1000
NEIGHBOR_CORRELATION = 0.9


def simulate_genotypes(row_count, column_count, effect_count, seed=0):
    """Return int8 genotypes, a trait of heritability 0.5, and the indices of the causal variants.

    Each of two haplotypes thresholds a Gaussian autoregression, at allele frequencies from 0.05 to 0.5.
    """
    rng = np.random.default_rng(seed)
    thresholds = ndtri(rng.uniform(0.05, 0.5, column_count))
    X = np.empty((row_count, column_count), np.int8)
    latent = rng.standard_normal((2, row_count), np.float32)
    for column, threshold in enumerate(thresholds):
        innovation = rng.standard_normal((2, row_count), np.float32)
        latent = NEIGHBOR_CORRELATION * latent + (1 - NEIGHBOR_CORRELATION**2) ** 0.5 * innovation
        X[:, column] = (latent < threshold).sum(0)
    causal = rng.choice(column_count, effect_count, replace=False)
    signal = X[:, causal] / X[:, causal].std(0) @ rng.standard_normal(effect_count)
    return X, signal / signal.std() + rng.standard_normal(row_count), causal


def measure_fit(model, X, y):
    """Return the held-out R², the processor seconds of the fit, and the peak GB that it allocates."""
    tracemalloc.start()
    start_time = time.process_time()
    model.fit(X[TEST_ROW_COUNT:], y[TEST_ROW_COUNT:])
    seconds = time.process_time() - start_time
    peak = tracemalloc.get_traced_memory()[1] / 1e9
    tracemalloc.stop()
    return model.score(X[:TEST_ROW_COUNT], y[:TEST_ROW_COUNT]), seconds, peak


def compare_with_lasso(row_count, column_count, effect_count):
    X, y, causal = simulate_genotypes(row_count + TEST_ROW_COUNT, column_count, effect_count)
    AMPRegressor(max_iter=6, tol=0).fit(X[:2000, :3000], y[:2000])  # Compile the kernels.
    model = AMPRegressor()
    values = measure_fit(model, X, y)
    peer_values = measure_fit(LassoCV(cv=3, alphas=15, eps=0.05, tol=1e-3), X, y)
    name = f"{row_count:,} by {column_count:,}, {effect_count:,} effects"
    yield make_row(f"{name}: held-out R², seconds, peak GB", values, {"LassoCV": peer_values})
    hits = [np.isin(members, causal).any() for members in model.credible_sets_]
    yield make_row(f"{name}: credible sets, and those with a true effect", [len(hits), sum(hits)])


def benchmark_sparse(options):
    yield from compare_with_lasso(3000, 20_000, 100)


def benchmark_large(options):
    yield from compare_with_lasso(4000, 30_000, 100)


def benchmark_polygenic(options):
    yield from compare_with_lasso(3000, 20_000, 2000)


if __name__ == "__main__":
    run_sections(__doc__, benchmark_sparse, benchmark_large, benchmark_polygenic)
