"""Digits with the priors of Tramel et al. (2016)"""

import warnings
from functools import partial

import numpy as np
from harness import (
    compute_signal_mse,
    load_test_images,
    make_row,
    run_in_subprocess,
    run_sections,
    simulate_measurements,
    time_call,
    time_reference_product,
)
from sklearn.linear_model import Lasso
from threadpoolctl import threadpool_limits

import ampkit
from ampkit.metrics import compute_correlation

ROW_COUNTS = 40, 78, 118, 157, 196
recover_digits = partial(ampkit.recover, prior="mnist-grbm", noise_var=1e-8)


def benchmark_accuracy(options):
    x, label = load_test_images(options.data / "mnist"), f"M = {', '.join(map(str, ROW_COUNTS))}"
    for name in ("mnist-factorized", "mnist-support", "mnist-grbm"):
        results = {count: recover_digits(*simulate_measurements(x, count), prior=name) for count in ROW_COUNTS}
        errors = {count: compute_signal_mse(result, x) for count, result in results.items()}
        yield make_row(f"`{name}`, MSE at {label}", [error.mean() for error in errors.values()], digits=2)
    yield make_row(
        "its correlation at M = 78", compute_correlation(results[78].mean.reshape(x.shape), x).mean(), digits=4
    )
    is_recovered = errors[157][np.count_nonzero(x, axis=1) > 157] < 1e-3
    yield make_row("digits with M < K under an MSE of 0.001, M = 157", 100 * is_recovered.mean(), unit="%")
    ratios = [results[count].variance.mean() / errors[count].mean() for count in (78, 118)]
    yield make_row("reported variance over MSE, M = 78, 118", ratios)
    yield make_row(f"converged at {label}", [100 * result.converged.mean() for result in results.values()], unit="%")


def benchmark_speed(options):
    x = load_test_images(options.data / "mnist")
    y, A = simulate_measurements(x, 78)
    result, seconds = time_call(partial(recover_digits, y, A))
    lasso = Lasso(1e-5, positive=True, fit_intercept=False)
    with warnings.catch_warnings(action="ignore"):
        lasso_seconds = time_call(partial(lasso.fit, A, y.T), 1, warm_up=False)[1]
    peer = "scikit-learn's Lasso, positive, α = 1e-5"
    yield make_row("1,000 digits at M = 78: time", seconds, {peer: lasso_seconds}, unit=" s")
    yield make_row("MSE", compute_signal_mse(result, x).mean(), {peer: np.mean((lasso.coef_ - x) ** 2)})
    yield make_row("that time in reference products", seconds / time_reference_product())
    single_seconds = [time_call(partial(recover_digits, row, A))[1] for row in y[:20]]
    yield make_row("one digit, median of 20", 1e3 * np.median(single_seconds), unit=" ms", digits=2)
    durations = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            durations.append(time_call(partial(recover_digits, y, A))[1])
    yield make_row("speedup from a second core", durations[0] / durations[1], unit="x")


def benchmark_scale(options):
    script = f"""
import numpy as np, digits, harness
y, A = harness.simulate_measurements(harness.load_test_images({str(options.data.resolve() / "mnist")!r}), 78)
small_seconds = harness.time_call(lambda: digits.recover_digits(y, A))[1]
y = np.tile(y, (100, 1))
result, large_seconds = harness.time_call(lambda: digits.recover_digits(y, A), 1, warm_up=False)
print(large_seconds / small_seconds / 100, (y.nbytes + result.mean.nbytes + result.variance.nbytes) / 1e9)
"""
    ratio, array_gigabytes, peak_gigabytes = run_in_subprocess(script, options.threads)
    yield make_row("100,000 digits: time per digit over that of 1,000", ratio, unit="x")
    yield make_row(
        "100,000 digits: memory beyond `y`, `mean` and `variance`", peak_gigabytes - array_gigabytes, unit=" GB"
    )


def benchmark_training(options):
    X = ampkit.io.read_array(options.data / "mnist" / "train-images-idx3-ubyte.gz")[6000:]
    x = load_test_images(options.data / "mnist")
    prior, seconds = time_call(partial(ampkit.priors.GRBM(hidden=784).fit, X), 1, warm_up=False)
    yield make_row(
        f"`GRBM(hidden=784).fit` ({seconds:.0f} s), in reference products", seconds / time_reference_product()
    )
    result = recover_digits(*simulate_measurements(x, 78), prior=prior)
    yield make_row("its MSE at M = 78", compute_signal_mse(result, x).mean(), digits=2)


if __name__ == "__main__":
    run_sections(__doc__, benchmark_accuracy, benchmark_speed, benchmark_scale, benchmark_training)
