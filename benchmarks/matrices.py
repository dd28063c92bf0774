"""Sparse signals, any matrix, and channels"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    compute_error_db,
    compute_signal_mse,
    load_test_images,
    make_row,
    run_sections,
    simulate_measurements,
    time_call,
)
from scipy import fft
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linprog
from scipy.sparse.linalg import aslinearoperator

import ampkit
from ampkit import channels, priors
from ampkit.operators import Fourier, Matrix, random_matrix

TRUE_PRIOR = priors.GaussBernoulli(0.1)
PEER_TARGET_DB = -50
EXACT_DB = -40  # A smaller error counts as exact recovery.


def build_sparse_peers(A):
    """Return each peer as a function of y and a setting, with the settings to try."""
    import celer
    import pylops
    import skglm
    import spgl1
    from sklearn.linear_model import lasso_path

    row_count, column_major, wrapped = len(A), np.asfortranarray(A), pylops.MatrixMult(A, dtype=A.dtype)
    penalties = [(penalty / row_count, tolerance) for penalty in (1e-3, 5e-4) for tolerance in (1e-3, 1e-4, 1e-5, 1e-6)]
    step_size = 1 / (1 + (row_count / A.shape[1]) ** 0.5) ** 2 / 1.02

    def run_celer(y, setting):
        return celer.Lasso(setting[0], tol=setting[1], fit_intercept=False).fit(column_major, y).coef_

    def run_lasso_path(y, setting):
        alphas = np.geomspace(np.abs(y @ A).max() / row_count, setting[0], 8)
        return lasso_path(column_major, y, alphas=alphas, tol=setting[1], precompute=False, copy_X=False)[1][:, -1]

    def run_spgl1(y, iteration_count):
        operator = aslinearoperator(A)
        operator.imag = np.zeros(1)  # spgl1 0.0.3 needs `np.isreal(operator)` to be an array.
        return spgl1.spg_bpdn(operator, y, 1e-4 * row_count**0.5, iter_lim=iteration_count)[0]

    def run_fista(y, iteration_count):
        x = None
        for penalty in (0.1, 0.01, 1e-3):
            x = pylops.optimization.sparsity.fista(wrapped, y, x, niter=iteration_count, eps=penalty, alpha=step_size)[
                0
            ]
        return x

    def run_mcp(y, setting):
        model = skglm.MCPRegression(gamma=3 * A.shape[1], fit_intercept=False, warm_start=True, tol=setting[1])
        for alpha in np.geomspace(np.abs(y @ A).max() / row_count / 4, 5e-4 / row_count, setting[0]):
            model.alpha = alpha
            model.fit(column_major, y)
        return model.coef_

    return {
        "celer": (run_celer, penalties),
        "skglm MCP": (run_mcp, [(count, tolerance) for count in (2, 3, 5, 8, 14) for tolerance in (1e-5, 1e-6, 1e-7)]),
        "scikit-learn": (run_lasso_path, penalties),
        "spgl1": (run_spgl1, [50, 80, 120, 200]),
        "PyLops": (run_fista, [30, 50, 80, 150]),
    }


def tune_peer(solve, settings, y, x):
    """Return the seconds and the setting of the fastest run that reaches `PEER_TARGET_DB`, using the true signal."""
    runs = [
        (*time_call(partial(solve, y, setting), 2, warm_up=setting is settings[0]), setting) for setting in settings
    ]
    accurate = [run[1:] for run in runs if compute_error_db(run[0], x) <= PEER_TARGET_DB]
    return min(accurate, default=(np.inf, settings[-1]))


def time_recovery(label, y, A, x, peer_seconds):
    result, seconds = time_call(partial(ampkit.recover, y, A), 7)
    yield make_row(
        f"{label}: time (ampkit to {compute_error_db(result.mean, x):.0f} dB, peers to {PEER_TARGET_DB} dB)",
        1e3 * seconds,
        {name: 1e3 * value for name, value in peer_seconds.items()},
        unit=" ms",
    )
    yield make_row(f"{label}: speed over the fastest peer", min(peer_seconds.values()) / seconds, unit="x", digits=2)


def benchmark_speed(options):
    rng = np.random.default_rng(0)
    A = random_matrix(2048, 4096, seed=rng).astype(np.float32)
    peers = build_sparse_peers(A)
    with warnings.catch_warnings(action="ignore"):
        # At the higher density the Lasso is past its phase transition.
        for density, names in ((0.1, list(peers)), (0.25, ["skglm MCP"])):
            x = priors.GaussBernoulli(density).sample((64, 4096), rng).astype(np.float32)
            y = x @ A.T + 1e-4 * rng.standard_normal((64, 2048), np.float32)
            tuned = {name: tune_peer(*peers[name], y[0], x[0]) for name in names}
            peer_seconds = {name: seconds for name, (seconds, _) in tuned.items()}
            yield from time_recovery(f"density {density}, one signal", y[0], A, x[0], peer_seconds)
            if density == 0.1:
                name = min(peer_seconds, key=peer_seconds.get)
                solves = [partial(peers[name][0], row, tuned[name][1]) for row in y]
                seconds = sum(time_call(solve, 1, warm_up=False)[1] for solve in solves)
                yield from time_recovery(f"density {density}, batch of 64", y, A, x, {name: seconds})


def set_condition_number(A, rng, condition):
    left, _, right = np.linalg.svd(A, full_matrices=False)
    return left * np.geomspace(1, 1 / condition, len(A)) @ right


def correlate_columns(A, rng):
    for column in range(1, A.shape[1]):
        A[:, column] = 0.9 * A[:, column - 1] + 0.19**0.5 * A[:, column]
    return A


MATRIX_FAMILIES = {
    "0/1 masks": lambda A, rng: (A > 0) * 1.0,
    "large mean": lambda A, rng: A + 1,
    **{f"condition {condition}": partial(set_condition_number, condition=condition) for condition in (10, 100, 1000)},
    "correlated": correlate_columns,
    "uneven columns": lambda A, rng: A * 10 ** rng.uniform(-1, 1, 1000),
    "5% non-zero": lambda A, rng: A * (rng.random(A.shape) < 0.05),
    "DCT rows": lambda A, rng: fft.dct(np.eye(1000), norm="ortho", axis=0)[rng.choice(1000, 500, replace=False)],
    "DFT rows": lambda A, rng: fft.fft(np.eye(1000), norm="ortho")[rng.choice(1000, 500, replace=False)],
    "duplicated rows": lambda A, rng: np.vstack([A[:450], A[:50]]),
    "scaled by 1e-12": lambda A, rng: 1e-12 * A,
    "scaled by 1e12": lambda A, rng: 1e12 * A,
}


def add_noise(z, snr_db, rng):
    """Return `z` with Gaussian noise at this signal-to-noise ratio, and the noise variance."""
    noise_var = float(np.mean(np.abs(z) ** 2)) * 10 ** (-snr_db / 10)
    draws = rng.standard_normal((2, *z.shape))
    return z + noise_var**0.5 * ((draws[0] + 1j * draws[1]) / 2**0.5 if np.iscomplexobj(z) else draws[0]), noise_var


def benchmark_families(options):
    exact_percents, losses_db, false_success_count = {}, {}, 0
    for family, build_matrix in MATRIX_FAMILIES.items():
        errors_db = []
        for seed in range(20):
            rng = np.random.default_rng(seed)
            A, x = Matrix(build_matrix(random_matrix(500, 1000, seed=rng), rng)), TRUE_PRIOR.sample(1000, rng)
            noiseless, (y, noise_var) = ampkit.recover(A @ x, A), add_noise(A @ x, 30, rng)
            oracle = ampkit.recover(y, A, TRUE_PRIOR, noise_var=noise_var, solver="vamp")
            errors_db.append([compute_error_db(result.mean, x) for result in (noiseless, ampkit.recover(y, A), oracle)])
            false_success_count += noiseless.converged and errors_db[-1][0] > -10
        noiseless_db, default_db, oracle_db = np.transpose(errors_db)
        exact_percents[family] = 100 * np.mean(noiseless_db < EXACT_DB)
        losses_db[family] = np.median(default_db) - np.median(oracle_db)
    worst = max(losses_db, key=losses_db.get)
    label = f"{len(MATRIX_FAMILIES)} matrix families"
    yield make_row(f"{label}: noiseless runs under {EXACT_DB} dB, worst family", min(exact_percents.values()), unit="%")
    yield make_row(f"{label}: runs above -10 dB reported as converged", false_success_count)
    yield make_row(
        f"{label} at 30 dB: median error above VAMP given the true prior and noise, worst family ({worst})",
        losses_db[worst],
        unit=" dB",
    )


COHERENT_FAMILIES = {
    "a Gaussian blur of width 2, every second sample": lambda A: gaussian_filter1d(np.eye(500), 2)[::2],
    "the lowest DCT frequencies": lambda A: fft.dct(np.eye(500), norm="ortho", axis=0)[:250],
    "pairs of columns 1% apart": lambda A: np.hstack([A[:, :250], A[:, :250] + 0.01 * A[:, 250:]]),
    "ten blocks on the diagonal": lambda A: A * np.kron(np.eye(10), np.ones((25, 50))),
}


def solve_basis_pursuit(y, A):
    estimates = np.zeros((len(y), A.shape[1]))
    for estimate, row in zip(estimates, y, strict=True):
        if (solution := linprog(np.ones(2 * A.shape[1]), A_eq=np.hstack([A, -A]), b_eq=row).x) is not None:
            estimate[:] = np.subtract(*np.split(solution, 2))
    return estimates


def describe_recovery(estimates, seconds, x):
    exact_count = sum(compute_error_db(*pair) < EXACT_DB for pair in zip(estimates, x, strict=True))
    return f"{exact_count} of {len(x)} exact, {seconds / len(x):.2g} s each"


def benchmark_coherent(options):
    for family, build_matrix in COHERENT_FAMILIES.items():
        rng = np.random.default_rng(7)
        A, x = build_matrix(random_matrix(250, 500, seed=rng)), TRUE_PRIOR.sample((20, 500), rng)
        noisy = ampkit.recover(add_noise(x @ A.T, 30, rng)[0], A)
        noiseless, seconds = time_call(partial(ampkit.recover, x @ A.T, A), 1, warm_up=False)
        peer = describe_recovery(*time_call(partial(solve_basis_pursuit, x @ A.T, A), 1, warm_up=False), x)
        ratio = noisy.variance.mean() / compute_signal_mse(noisy, x).mean()
        description = f"{describe_recovery(noiseless.mean, seconds, x)}; variance over MSE at 30 dB {ratio:.1f}"
        yield make_row(family, description, {"basis pursuit": peer})


def benchmark_self_tuning(options):
    rng = np.random.default_rng(0)
    A, x = random_matrix(500, 1000, seed=rng), TRUE_PRIOR.sample((40, 1000), rng)
    y, noise_var = add_noise(x @ A.T, 20, rng)
    result, oracle = ampkit.recover(y, A), ampkit.recover(y, A, TRUE_PRIOR, noise_var=noise_var)
    peers = {"given the true prior and noise": compute_error_db(oracle.mean, x)}
    yield make_row("error at 20 dB", compute_error_db(result.mean, x), peers, unit=" dB", digits=4)
    dense = priors.GaussBernoulli(0.5).sample((40, 1000), rng)
    cases = {"at 20 dB": (result, x), "density 0.5, M/N = 0.25": (ampkit.recover(dense @ A[:250].T, A[:250]), dense)}
    for label, (result, signals) in cases.items():
        variance, mse = result.variance.mean(1), compute_signal_mse(result, signals)
        ratios = variance.mean() / mse.mean(), min(variance / mse), max(variance / mse)
        yield make_row(f"reported variance over MSE, {label}: all 40 signals, lowest, highest", ratios)


def benchmark_masks(options):
    x = load_test_images(options.data / "mnist")
    y, A = simulate_measurements(x, 118)
    gaussian_mse, mask_mse = (
        compute_signal_mse(ampkit.recover(y - x @ A.T + x @ B.T, B, "mnist-grbm"), x).mean() for B in (A, (A > 0) * 1.0)
    )
    yield make_row("`mnist-grbm` through 0/1 masks, M = 118: MSE", mask_mse, {"a Gaussian matrix": gaussian_mse})


def benchmark_mri(options):
    import sigpy
    from sigpy.mri.app import L1WaveletRecon

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from mri import simulate_acquisition

    image, is_sampled, y = simulate_acquisition()
    build_operator = partial(Fourier, image.shape, is_sampled, complex_signal=True)
    kspace = (sigpy.fft(build_operator().adjoint(y)) * np.fft.fftshift(is_sampled))[None].astype(np.complex64)

    def run_sigpy(penalty):
        return L1WaveletRecon(kspace, np.ones_like(kspace), penalty, show_pbar=False).run()

    def compute_psnr(estimate):
        return -10 * np.log10(np.mean(np.abs(estimate - image) ** 2))

    result, seconds = time_call(lambda: ampkit.recover(y, build_operator(), basis="wavelet"))
    runs = [time_call(partial(run_sigpy, penalty), 1) for penalty in np.geomspace(1e-4, 3e-2, 11)]
    peer_psnr, peer_seconds = max(compute_psnr(estimate) for estimate, _ in runs), min(run[1] for run in runs)
    peers = {"SigPy at its best λ": peer_psnr}
    yield make_row("MRI slice in a wavelet basis: PSNR", compute_psnr(result.mean), peers, unit=" dB", digits=4)
    yield make_row("its time", 1e3 * seconds, {"one SigPy run": 1e3 * peer_seconds}, unit=" ms")


def benchmark_channels(options):
    sign_successes, magnitude_successes = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        A, x = random_matrix(3300, 2000, seed=rng), priors.Discrete().sample(2000, rng)
        mean = ampkit.recover(np.sign(A @ x), A, priors.Discrete(), channel=channels.Sign()).mean
        sign_successes.append(np.array_equal(np.sign(mean), x))
        A = random_matrix(1250, 500, seed=rng) + 1j * random_matrix(1250, 500, seed=rng)
        x = priors.GaussBernoulli(1.0).sample(500, rng, complex_signal=True)
        mean = ampkit.recover(np.abs(A @ x), A, channel=channels.Magnitude()).mean
        magnitude_successes.append(compute_error_db(mean * np.exp(1j * np.angle(np.vdot(mean, x))), x) < EXACT_DB)
    yield make_row("`Sign`, N = 2,000, M/N = 1.65: exact, of 20 runs", sum(sign_successes))
    yield make_row(f"`Magnitude`, N = 500, M/N = 2.5: under {EXACT_DB} dB, of 20 runs", sum(magnitude_successes))


if __name__ == "__main__":
    run_sections(
        __doc__,
        benchmark_speed,
        benchmark_families,
        benchmark_coherent,
        benchmark_self_tuning,
        benchmark_masks,
        benchmark_mri,
        benchmark_channels,
    )
