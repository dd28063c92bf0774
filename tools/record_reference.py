"""Check the accuracy and calibration of seeded problems against `reference.json`, or record that file.

The problems use only the public API, and reach every solver, prior family and channel.

    python tools/record_reference.py check
    python tools/record_reference.py record --only photo-best    # After a change that is meant to move these.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from scipy.sparse.linalg import LinearOperator
from skimage import data

import ampkit
from ampkit import channels, demos, denoisers, operators, priors

REFERENCE_PATH = Path(__file__).with_name("reference.json")
MAX_LOSS_DB = 0.2
MAX_CALIBRATION_SHIFT = 1.25  # A factor, in either direction, on the squared error over the reported variance.
EXACT_DB = -60  # Smaller errors and variances depend on when the iteration stops, and count as this.


def measure_signals(signals, operator, noise_std=0.01, **options):
    """Return a problem: the true signals, and the arguments of `recover`."""
    z = operators.as_operator(operator).forward(signals)
    z = z + noise_std * np.random.default_rng([1, z.size]).standard_normal(z.shape)
    y = options["channel"].sample(z) if "channel" in options else z
    return signals, {"y": y, "A": operator, **options}


def build_sparse_problems(rng):
    prior = priors.GaussBernoulli(0.1)
    x = prior.sample((8, 200), rng)
    A = operators.random_matrix(100, 200, seed=rng)
    left, _, right = np.linalg.svd(A, full_matrices=False)
    complex_matrix = operators.random_matrix(120, 200, seed=rng) + 1j * operators.random_matrix(120, 200, seed=rng)
    blur = gaussian_filter1d(np.eye(600), 1.5)[::2]
    dct = operators.DCT.random(6000, 0.45)
    gains = 10 ** rng.uniform(-1, 1, 6000)
    matrix_free = LinearOperator(dct.shape, lambda v: dct.forward(gains * v), lambda v: gains * dct.adjoint(v))
    smooth = gaussian_filter1d(rng.standard_normal((4, 200)), 4)
    return {
        "iid": measure_signals(x, A),
        "iid float32": measure_signals(x, A.astype(np.float32)),
        "known prior": measure_signals(x, A, prior=prior, noise_var=1e-4),
        "start": measure_signals(x, A, prior=prior, start=0.9 * x),
        "no onsager": measure_signals(x, A, solver="no-onsager", max_iterations=3),
        "amp per entry": measure_signals(x, A * np.geomspace(0.3, 3, 100)[:, None], solver="amp"),
        "nonnegative masks": measure_signals(abs(x), (A > 0) * 1.0, nonnegative=True),
        "ill-conditioned": measure_signals(x, left * np.geomspace(1, 0.1, 100) @ right, 1e-3),
        "sparse matrix": measure_signals(x, sparse.csr_array(A * (abs(A) > 0.03))),
        "complex": measure_signals(x * 1j + x[::-1], complex_matrix),
        "blur": measure_signals(x, blur[:100, :200], 0),
        "banded blur": measure_signals(priors.GaussBernoulli(0.05).sample((2, 600), rng), blur, 0),
        "matrix-free": measure_signals(prior.sample(6000, rng), matrix_free, 1e-3, prior=prior),
        "full rank": measure_signals(smooth, rng.standard_normal((200, 200)), 0, noise_var=0),
        "dct basis": measure_signals(operators.DCT(200).adjoint(x), A, basis="dct"),
        "smooth": measure_signals(smooth, A),
        "soft threshold": measure_signals(x, A, prior=denoisers.SoftThreshold()),
        "soft threshold mask": measure_signals(x, operators.Mask.random(200, 0.7), prior=denoisers.SoftThreshold()),
        "function": measure_signals(x, A, prior=lambda noisy, sigma: noisy * -np.expm1(-((noisy / sigma) ** 2) / 6)),
    }


def build_channel_problems(rng):
    x = priors.GaussBernoulli(0.1).sample((4, 200), rng)
    signs = priors.Discrete().sample((2, 200), rng)
    A = operators.random_matrix(100, 200, seed=rng)
    tall = operators.random_matrix(500, 200, seed=rng)
    outliers = channels.Outliers(0.05, 9.0)
    return {
        "sign": measure_signals(signs, tall, 0, prior=priors.Discrete(), channel=channels.Sign()),
        "magnitude": measure_signals(x[0], tall + 1j * rng.permutation(tall), 0, channel=channels.Magnitude()),
        "quantizer": measure_signals(x, A, 0, channel=channels.Quantizer(6)),
        "outliers": (x, measure_signals(x, A, channel=outliers)[1] | {"channel": channels.Outliers()}),
        "outliers vamp": measure_signals(x, A, channel=outliers, solver="vamp"),
        "poisson": measure_signals(abs(x), (A > 0) * 1.0, 0, channel=channels.Poisson(300.0)),
        "noise per row": measure_signals(x, A, 0, channel=channels.Gaussian(np.geomspace(1e-6, 1e-2, 100))),
    }


def build_image_problems(rng):
    photo = data.coins()[20:84, 20:116] / 255
    radius = np.hypot(*np.ix_(*map(np.fft.fftfreq, photo.shape)))
    kspace = operators.Fourier(photo.shape, rng.random(photo.shape) < 0.015 / (radius + 0.02) ** 2)
    mixing = operators.DCT.random(photo.shape, 0.4)
    mask = operators.Mask.random(photo.shape, 0.4)
    blur = operators.Convolution(np.eye(7) / 7, photo.shape)
    total_variation = denoisers.TotalVariation()
    return {
        "subbands": measure_signals(photo, kspace, 0, basis="wavelet"),
        "total variation": measure_signals(photo, mixing, prior=total_variation),
        "total variation mask": measure_signals(photo, mask, prior=total_variation),
        "total variation blur": measure_signals(photo, blur, prior=total_variation),
        "non-local means": measure_signals(photo, mixing, prior=denoisers.NonLocalMeans()),
        "photo-best denoising": measure_signals(photo, operators.Mask(photo.shape), 0.1, prior="photo-best"),
        "photo-best mixing": measure_signals(photo, mixing, prior="photo-best"),
        "photo-best mask": measure_signals(photo, mask, prior="photo-best"),
        "photo-best blur": measure_signals(photo, blur, prior="photo-best"),
        "photo-best counts": measure_signals(photo, blur, 0, prior="photo-best", channel=channels.Poisson(200.0)),
    }


def build_learned_problems(rng):
    digits = demos.unseen_digits(8).reshape(8, -1)
    digit_matrix = operators.random_matrix(150, 784, seed=rng)
    digit_blur = gaussian_filter(np.eye(784).reshape(784, 28, 28), (0, 2, 2))[:, 1::3, 1::3].reshape(784, -1).T
    examples = rng.standard_normal((304, 6)) @ gaussian_filter1d(rng.standard_normal((6, 200)), 4)
    mixture = priors.GaussianMixture(1, rank=8).fit(examples[4:])
    A = operators.random_matrix(100, 200, seed=rng)
    return {
        "mixture exact": measure_signals(examples[:4], A, prior=mixture),
        "mixture vamp": measure_signals(examples[:4], A, prior=mixture, solver="vamp"),
        "factorized": measure_signals(digits, operators.random_matrix(300, 784, seed=rng), prior="mnist-factorized"),
        "grbm": measure_signals(digits, digit_matrix, prior="mnist-grbm"),
        "grbm few rows": measure_signals(digits, digit_matrix[:20], prior="mnist-grbm", noise_var=1e-4),
        "grbm mask": measure_signals(digits, operators.Mask.random((28, 28), 0.4), prior="mnist-grbm"),
        "support rbm": measure_signals(digits, digit_matrix, prior="mnist-support", noise_var=1e-4),
        "network": measure_signals(digits[:2], digit_matrix, prior="mnist-best"),
        "network blur": measure_signals(digits[:1], digit_blur, 1e-4, prior="mnist-best", noise_var=1e-8),
    }


def build_problems(seed):
    """Return `{name: (signals, arguments)}`."""
    builders = build_sparse_problems, build_channel_problems, build_image_problems, build_learned_problems
    return {
        name: problem
        for index, build in enumerate(builders)
        for name, problem in build(np.random.default_rng([seed, index])).items()
    }


def score_problem(signals, arguments):
    """Recover the signals, and return their solvers, error and calibration."""
    result = ampkit.recover(**arguments)
    mean = result.mean.reshape(signals.shape)
    if isinstance(arguments.get("channel"), channels.Magnitude):  # Magnitudes leave the global phase undetermined.
        mean = mean * np.exp(1j * np.angle(np.vdot(mean, signals)))
    power = np.mean(abs(signals) ** 2)
    floor = 10 ** (EXACT_DB / 10) * power
    error = max(np.mean(abs(mean - signals) ** 2), floor)
    return {
        "solver": "/".join(np.unique(result.solver)),
        "error_db": round(float(10 * np.log10(error / power)), 2),
        "error_over_variance": round(float(error / max(result.variance.mean(), floor)), 3),
    }


def find_regressions(actual, expected):
    """Return a description of each way in which the scores `actual` fail against the recorded ones."""
    if expected is None:
        return ["no record"]
    regressions = []
    if actual["solver"] != expected["solver"]:
        regressions.append(f"solver was {expected['solver']}")
    if not actual["error_db"] <= expected["error_db"] + MAX_LOSS_DB:
        regressions.append(f"error was {expected['error_db']} dB")
    shift = actual["error_over_variance"] / expected["error_over_variance"]
    if not 1 / MAX_CALIBRATION_SHIFT <= shift <= MAX_CALIBRATION_SHIFT:
        regressions.append(f"error over variance was {expected['error_over_variance']}")
    return regressions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["record", "check"])
    parser.add_argument("--path", type=Path, default=REFERENCE_PATH, help="the JSON file of the record")
    parser.add_argument("--only", nargs="+", default=[""], help="run the problems whose names start with these")
    parser.add_argument("--seed", type=int, default=0, help="draws other problems, for a record at another --path")
    options = parser.parse_args()
    problems = build_problems(options.seed)
    names = [name for name in problems if name.startswith(tuple(options.only))]
    if not names:
        parser.error(f"--only {options.only} matches none of {list(problems)}")
    record = json.loads(options.path.read_text()) if options.path.exists() else {}
    failures = []
    for name in names:
        start_time = time.process_time()
        scores = score_problem(*problems[name])
        regressions = find_regressions(scores, record.get(name))
        print(
            f"{name:22} {scores['solver']:28} {scores['error_db']:7.2f} dB {scores['error_over_variance']:7.3f}",
            f"{time.process_time() - start_time:5.1f} s",
            "; ".join(regressions),
            flush=True,
        )
        record[name] = scores
        if regressions:
            failures.append(name)
    if options.mode == "record":
        lines = [f"  {json.dumps(name)}: {json.dumps(record[name])}" for name in problems if name in record]
        options.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    elif failures:
        sys.exit(f"{len(failures)} problems differ from {options.path}: {', '.join(failures)}")


if __name__ == "__main__":
    main()
