"""Record the results of seeded problems, or compare the current code with such a record.

The problems use only the public API, and reach every solver, prior family and channel. To check a refactoring:

    PYTHONPATH=OLD_CHECKOUT/src python tools/record_reference.py record /tmp/reference.npz
    python tools/record_reference.py compare /tmp/reference.npz
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from scipy.sparse.linalg import LinearOperator
from skimage import data

import ampkit
from ampkit import channels, denoisers, operators, priors

FIELDS = ("mean", "variance", "status", "iterations", "solver")


def build_problems():
    """Return `{name: (y, A, options)}`."""
    rng = np.random.default_rng(0)
    prior = priors.GaussBernoulli(0.1)
    A, tall = operators.random_matrix(100, 200, seed=rng), operators.random_matrix(500, 200, seed=rng)
    complex_tall = tall + 1j * rng.permutation(tall)
    x, signs = prior.sample((3, 200), rng), priors.Discrete().sample((2, 200), rng)
    left, _, right = np.linalg.svd(A, full_matrices=False)
    photo = data.coins()[20:68, 20:84] / 255
    digits = ampkit.load_prior("mnist-grbm").sample(2).reshape(2, -1)
    digit_matrix = operators.random_matrix(150, 784, seed=rng)
    digit_blur = gaussian_filter(np.eye(784).reshape(784, 28, 28), (0, 2, 2))[:, 1::3, 1::3].reshape(784, -1).T
    examples = rng.standard_normal((300, 6)) @ gaussian_filter1d(rng.standard_normal((6, 200)), 4)
    mixture = priors.GaussianMixture(1, rank=8).fit(examples)
    dct, gains = operators.DCT.random(6000, 0.45), 10 ** rng.uniform(-1, 1, 6000)
    matrix_free = LinearOperator(dct.shape, lambda v: dct.forward(gains * v), lambda v: gains * dct.adjoint(v))
    radius = np.hypot(*np.ix_(*map(np.fft.fftfreq, photo.shape)))
    kspace = operators.Fourier(photo.shape, rng.random(photo.shape) < 0.015 / (radius + 0.02) ** 2)
    mixing = operators.DCT.random(photo.shape, 0.4)

    def measure(signals, operator, noise_std=0.01, **options):
        z = operators.as_operator(operator).forward(signals)
        z = z + noise_std * rng.standard_normal(z.shape)
        return options["channel"].sample(z) if "channel" in options else z, operator, options

    return {
        "iid": measure(x, A),
        "iid float32": measure(x, A.astype(np.float32)),
        "known prior": measure(x, A, prior=prior, noise_var=1e-4),
        "start": measure(x, A, prior=prior, start=0.9 * x),
        "no onsager": measure(x, A, solver="no-onsager", max_iterations=8),
        "amp per entry": measure(x, A * np.geomspace(0.3, 3, 100)[:, None], solver="amp"),
        "nonnegative masks": measure(np.abs(x), (A > 0) * 1.0, nonnegative=True),
        "ill-conditioned": measure(x, left * np.geomspace(1, 0.1, 100) @ right, 1e-3),
        "sparse matrix": measure(x, sparse.csr_array(A * (np.abs(A) > 0.03))),
        "complex": measure(x * 1j + x[::-1], complex_tall[:120]),
        "blur": measure(x, gaussian_filter1d(np.eye(200), 2)[::2], 0),
        "matrix-free": measure(prior.sample(6000, rng), matrix_free, 1e-3),
        "dct basis": measure(operators.DCT(200).adjoint(x), A, basis="dct"),
        "subbands": measure(photo, kspace, 0, basis="wavelet"),
        "sign": measure(signs, tall, 0, prior=priors.Discrete(), channel=channels.Sign()),
        "magnitude": measure(x[0], complex_tall, 0, channel=channels.Magnitude()),
        "quantizer": measure(x, A, 0, channel=channels.Quantizer(6)),
        "outliers": (channels.Outliers(0.05, 9.0).sample(x @ A.T), A, {"channel": channels.Outliers()}),
        "outliers vamp": measure(x, A, channel=channels.Outliers(0.05, 9.0), solver="vamp"),
        "poisson": measure(np.abs(x), (A > 0) * 1.0, 0, channel=channels.Poisson(300.0)),
        "noise per row": measure(x, A, 0, channel=channels.Gaussian(np.geomspace(1e-6, 1e-2, 100))),
        "soft threshold": measure(x, A, prior=denoisers.SoftThreshold()),
        "function": measure(x, A, prior=lambda noisy, sigma: noisy * -np.expm1(-((noisy / sigma) ** 2) / 6)),
        "total variation": measure(photo, mixing, prior=denoisers.TotalVariation()),
        "non-local means": measure(photo, mixing, prior=denoisers.NonLocalMeans()),
        "mask": measure(photo, operators.Mask(photo.shape, radius % 0.02 < 0.01), prior=denoisers.TotalVariation()),
        "mixture exact": measure(examples[:3], A, prior=mixture),
        "mixture vamp": measure(examples[:3], A, prior=mixture, solver="vamp"),
        "factorized": measure(digits, digit_matrix, prior="mnist-factorized"),
        "grbm": measure(digits, digit_matrix, prior="mnist-grbm"),
        "grbm mask": measure(digits, operators.Mask((28, 28), np.arange(392)), prior="mnist-grbm"),
        "support rbm": measure(digits, digit_matrix, prior="mnist-support", noise_var=1e-4),
        "network": measure(digits, digit_matrix, prior="mnist-best"),
        "network blur": measure(digits[0], digit_blur, 1e-4, prior="mnist-best", noise_var=1e-8),
    }


def compute_relative_difference(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["record", "compare"])
    parser.add_argument("path", type=Path, help="the .npz file of the record")
    parser.add_argument("--only", nargs="+", help="the names of the problems to run")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="the relative difference that counts as equal")
    options = parser.parse_args()
    record = dict(np.load(options.path)) if options.mode == "compare" else {}
    mismatch_count = 0
    for name, (y, A, arguments) in build_problems().items():
        if options.only and name not in options.only:
            continue
        result = ampkit.recover(y, A, **arguments)
        actual = {field: np.asarray(getattr(result, field)) for field in FIELDS}
        summary = f"{name:20} {'/'.join(np.unique(actual['solver'])):16}"
        if options.mode == "record":
            record |= {f"{name}/{field}": values for field, values in actual.items()}
            print(summary, actual["status"], actual["iterations"], flush=True)
            continue
        mean, variance = (compute_relative_difference(actual[field], record[f"{name}/{field}"]) for field in FIELDS[:2])
        changed = [field for field in FIELDS[2:] if not np.array_equal(actual[field], record[f"{name}/{field}"])]
        mismatch_count += bool(changed) or not (mean <= options.tolerance and variance <= options.tolerance)
        print(summary, f"mean {mean:.0e}  variance {variance:.0e}", *changed, flush=True)
    if options.mode == "record":
        np.savez(options.path, **record)
    sys.exit(f"{mismatch_count} problems differ" if mismatch_count else 0)


if __name__ == "__main__":
    main()
