"""Theory against measurement"""

import numpy as np
from harness import compute_error_db, load_test_images, make_row, run_sections, simulate_measurements, time_call
from skimage import data
from sklearn.linear_model import Lasso

import ampkit
from ampkit import channels, denoisers, operators, priors, theory
from ampkit.priors import GaussBernoulli


def benchmark_known_values(options):
    values = [theory.spinodal(GaussBernoulli(density)) for density in (0.1, 0.2, 0.4)] + [
        theory.l1_threshold(rate) for rate in (0.1, 0.2, 0.5)
    ]
    values += [theory.minimax(density, kind).mse for kind in ("soft", "block") for density in (0.01, 0.05, 0.1)]
    published = [0.2075, 0.3560, 0.5894, 0.1894, 0.2433, 0.3857, 0.0612, 0.2039, 0.3288, 0.0335, 0.1335, 0.2367]
    yield make_row("12 published values: the largest difference", np.abs(np.subtract(values, published)).max())
    yield make_row(
        "sign threshold: difference from 1.49", abs(theory.spinodal(priors.Discrete(), channel=channels.Sign()) - 1.49)
    )
    point_seconds, curve_seconds = (
        time_call(lambda count=count: [theory.spinodal(GaussBernoulli(d)) for d in np.linspace(0.1, 0.9, count)])[1]
        for count in (1, 50)
    )
    yield make_row("one spinodal point; a curve of 50", f"{1e3 * point_seconds:.1f} ms; {1e3 * curve_seconds:.0f} ms")


def record_errors(y, A, prior, truth, count, **options):
    values = []
    ampkit.recover(
        y,
        A,
        prior,
        damping=0,
        tolerance=0,
        max_iterations=count,
        callback=lambda step: values.append(np.mean((step.mean[0] - truth) ** 2)),
        **options,
    )
    return values


def benchmark_evolution(options):
    prior, runs = GaussBernoulli(0.1), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        A, x = rng.standard_normal((5000, 10_000), np.float32) / 100, prior.sample(10_000, rng).astype(np.float32)
        runs.append(record_errors(A @ x + 1e-3**0.5 * rng.standard_normal(5000), A, prior, x, 15, noise_var=1e-3))
    differences = 10 * np.log10(np.mean(runs, 0) / theory.state_evolution(prior, 0.5, 1e-3, iterations=15).mse)
    yield make_row("AMP at N = 10,000, M/N = 0.5, 20 runs: worst iteration", np.abs(differences).max(), unit=" dB")
    image, denoiser = data.camera() / 255, denoisers.NonLocalMeans()
    A = operators.ModulatedFourier.random(image.shape, 0.17)
    predicted = theory.state_evolution(denoiser, A.real_rate, spectrum=[1.0], examples=image[None], iterations=12).mse
    differences = 10 * np.log10(record_errors(A.forward(image), A, denoiser, image, 12) / predicted)
    yield make_row("non-local means on camera by VAMP: worst iteration", np.abs(differences).max(), unit=" dB")


def benchmark_extensions(options):
    rng = np.random.default_rng(0)
    A, x = operators.random_matrix(1000, 2000, seed=rng), GaussBernoulli(0.1).sample(2000, rng)
    y, differences = A @ x + 0.03 * rng.standard_normal(1000), []
    for penalty in (0.01, 0.03, 0.1, 0.3):
        reference = Lasso(penalty / 1000, fit_intercept=False, tol=1e-12, max_iter=100_000).fit(A, y).coef_
        differences.append(np.linalg.norm(theory.lasso(y, A, penalty).mean - reference) / np.linalg.norm(reference))
    yield make_row("Lasso by AMP against scikit-learn, worst of four λ", max(differences))
    prior, recovered_count = GaussBernoulli(0.4), 0
    for seed in range(10):
        A, x = operators.SpatiallyCoupled(20_000, seed=seed), prior.sample(20_000, 100 + seed)
        recovered_count += compute_error_db(ampkit.recover(A.forward(x), A, prior).mean, x) < -40
    yield make_row(
        f"spatial coupling at M/N = {A.shape[0] / 20_000:.2f}: under -40 dB, of 10 runs", int(recovered_count)
    )
    prior = GaussBernoulli(0.1)
    for label, rate, snr in (("symmetric", None, 250), ("rectangular", 0.5, 25)):
        overlaps = []
        for seed in range(5):
            Y, v = theory.spiked_matrix(prior, 4000, snr, rate, seed)
            mean = theory.sparse_pca(Y, prior, snr).mean
            overlaps.append(abs(mean @ v) / np.linalg.norm(mean) / np.linalg.norm(v))
        yield make_row(
            f"sparse PCA at N = 4,000, {label}: mean overlap of 5, difference from the prediction",
            abs(np.mean(overlaps) - theory.sparse_pca_evolution(prior, snr, rate).overlap[-1]),
        )


def find_min_row_count(signals, prior, initial_count):
    """Sweep M upwards on new signals and matrices, until the mean error passes -20 dB."""
    for rows in range(int(0.75 * initial_count), 2 * initial_count, max(1, initial_count // 50)):
        groups = np.array_split(signals, 8)
        means = [
            ampkit.recover(*simulate_measurements(group, rows, 100 * rows + index), prior, noise_var=1e-8).mean
            for index, group in enumerate(groups)
        ]
        if compute_error_db(np.concatenate(means).reshape(signals.shape), signals) <= -20:
            return rows
    return np.inf


def benchmark_plans(options):
    validation = ampkit.io.read_array(options.data / "mnist" / "train-images-idx3-ubyte.gz")[:6000]
    prior = GaussBernoulli(0.1)
    for label, model, arguments, test_signals in (
        ("digits", "mnist-grbm", {"examples": validation}, load_test_images(options.data / "mnist")),
        ("Gauss-Bernoulli, N = 1,000", prior, {"size": 1000}, prior.sample((1000, 1000), 7)),
    ):
        plan, seconds = time_call(
            lambda model=model, arguments=arguments: ampkit.plan(model, -20, 1e-8, **arguments), 1, warm_up=False
        )
        swept_count = find_min_row_count(test_signals, model, plan.measurements)
        yield make_row(
            f"`plan` on {label} (M = {plan.measurements} in {seconds:.0f} s; a sweep finds {swept_count})",
            round(100 * abs(plan.measurements / swept_count - 1), 1),
            unit="%",
        )


if __name__ == "__main__":
    run_sections(__doc__, benchmark_known_values, benchmark_evolution, benchmark_extensions, benchmark_plans)
