"""Every feature at its usual size and at ten times that: time and peak memory, and their growth"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
from harness import load_test_images, make_row, run_sections, simulate_measurements, time_call
from scipy import fft, sparse
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.linalg import LinearOperator
from skimage import data, transform

import ampkit
from ampkit import channels, denoisers, imaging, operators, priors, theory

SCALES = 1, 10
MAX_REPEATED_SECONDS = 2  # Faster calls are timed again without tracing, whose overhead shows in them.
SPARSE_PRIOR = priors.GaussBernoulli(0.08)
PSF = np.outer(*[np.exp(-(np.arange(-4, 5) ** 2) / 4)] * 2) / 12.5
ANGLES = np.linspace(0, np.pi, 30, endpoint=False)


def trace_call(function):
    """Return the seconds of a traced call, and the peak bytes that it allocates, which omit PyTorch's."""
    tracemalloc.start()
    seconds = time_call(function, 1, warm_up=False)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def make_growth_row(label, seconds, byte_counts):
    times = f"{seconds[0]:.2g} s, {seconds[1]:.2g} s ({seconds[1] / seconds[0]:.1f}x)"
    memory = f"{byte_counts[0] / 1e6:,.1f} MB, {byte_counts[1] / 1e6:,.0f} MB ({byte_counts[1] / byte_counts[0]:.1f}x)"
    return make_row(label, f"{times}; {memory}")


def measure_growth(label, build_call):
    """Return the row for `build_call(scale)`, which prepares the data and returns the call to measure."""
    small, large = map(build_call, SCALES)
    small()
    seconds, byte_counts = zip(trace_call(small), trace_call(large), strict=True)
    if seconds[1] < MAX_REPEATED_SECONDS:
        seconds = [time_call(call, 1, warm_up=False)[1] for call in (small, large)]
    return make_growth_row(label, seconds, byte_counts)


def add_noise(values, relative_std=0.01):
    noise = np.random.default_rng(1).standard_normal(values.shape)
    return values + (relative_std * values.std() * noise).astype(values.real.dtype)


def build_recovery(A, x=None, prior=None, **options):
    operator = operators.as_operator(A)
    y = operator.forward(SPARSE_PRIOR.sample(operator.shape[1]) if x is None else x)
    y = options["channel"].sample(y) if "channel" in options else add_noise(y)
    return partial(ampkit.recover, y, A, prior, **options)


def load_photograph(side, scale):
    """Return a square photograph with about `scale` times `side`² pixels, and a side that has a fast FFT."""
    return transform.resize(data.camera(), [fft.prev_fast_len(round(side * scale**0.5), real=True)] * 2).astype(
        np.float32
    )


def build_sparse_matrix(size, entries_per_column=10):
    rng = np.random.default_rng(0)
    density = entries_per_column / (size // 2)
    return sparse.random_array(
        (size // 2, size), density=density, rng=rng, data_sampler=lambda size: rng.normal(size=size)
    )


def build_scipy_operator(size):
    transform, gains = operators.DCT.random(size, 0.5), np.geomspace(0.5, 2, size // 2)
    return LinearOperator(
        transform.shape, lambda x: gains * transform.forward(x), lambda y: transform.adjoint(gains * y)
    )


def build_blur_matrix(size):
    return gaussian_filter1d(np.eye(size), 2)[::2]


def benchmark_sparse(options):
    A = operators.random_matrix(500, 1000)
    cases = {
        "a dense matrix of 2 million entries": lambda scale: build_recovery(
            operators.random_matrix(round(1000 * scale**0.5), round(2000 * scale**0.5))
        ),
        "a batch of 50": lambda scale: build_recovery(A, SPARSE_PRIOR.sample((50 * scale, 1000))),
        "a sparse matrix of 10,000 columns": lambda scale: build_recovery(build_sparse_matrix(10_000 * scale)),
        "a SciPy operator of 10,000 columns": lambda scale: build_recovery(build_scipy_operator(10_000 * scale)),
        "`Hadamard`, 32,768 entries and 8 times that": lambda scale: build_recovery(
            operators.Hadamard.random(32_768 * min(scale, 8), 0.4)
        ),
        "`SpatiallyCoupled`, N = 2,000 and 6,300": lambda scale: build_recovery(
            operators.SpatiallyCoupled(round(2000 * scale**0.5)), prior=SPARSE_PRIOR
        ),
    }
    for label, build_call in cases.items():
        yield measure_growth(f"sparse signal, {label}", build_call)

    def build_call(scale, kind=operators.DCT, **keywords):
        return build_recovery(kind.random(20_000 * scale, 0.5), **keywords)

    for kind in (operators.DCT, operators.ModulatedFourier):
        yield measure_growth(f"sparse signal, `{kind.__name__}`, 20,000 entries", partial(build_call, kind=kind))
    yield measure_growth("`SoftThreshold`, 20,000 entries", partial(build_call, prior=denoisers.SoftThreshold()))
    for channel in (channels.Sign(), channels.Quantizer(4), channels.Outliers(0.05, 1.0), channels.Poisson(300, 500)):
        label = f"`{type(channel).__name__}` channel, 20,000 entries"
        yield measure_growth(label, partial(build_call, prior=SPARSE_PRIOR, channel=channel))


def benchmark_images(options):
    def build_compressive(scale, **keywords):
        image = load_photograph(128, scale)
        return build_recovery(operators.ModulatedFourier.random(image.shape, 0.2), image, **keywords)

    yield measure_growth("128² image, wavelet basis", partial(build_compressive, basis="wavelet"))
    for denoiser in (denoisers.TotalVariation(), denoisers.WaveletShrinkage(), denoisers.NonLocalMeans()):
        yield measure_growth(f"128² image, `{type(denoiser).__name__}`", partial(build_compressive, prior=denoiser))

    def build_imaging_call(name, scale):
        image = load_photograph(64, scale)
        return partial(getattr(imaging, name), *simulate_instrument(name, image))

    for name in ("denoise", "inpaint", "deconvolve", "reconstruct_mri", "reconstruct_ct"):
        yield measure_growth(f"`imaging.{name}`, 64²", partial(build_imaging_call, name))


def simulate_instrument(name, image):
    """Return the positional arguments of the `imaging` function `name`."""
    rng, side = np.random.default_rng(0), len(image)
    if name == "denoise":
        return (add_noise(image, 0.2),)
    if name == "inpaint":
        return add_noise(image), rng.random(image.shape) < 0.5
    if name == "deconvolve":
        operator = operators.Convolution(PSF, image.shape)
        return add_noise(operator.forward(image)).reshape(operator.output_shape), PSF
    rows, columns = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    image = image * (np.hypot(rows, columns) < 0.9)
    if name == "reconstruct_ct":
        return add_noise(operators.Radon(side, ANGLES).forward(image)).reshape(len(ANGLES), side), ANGLES
    maps = np.stack([np.exp((1 + 1j) * axis) for axis in (rows, -rows, columns, -columns)]).astype(np.complex64)
    is_sampled = (np.arange(side) % 3 == 0) | (abs(np.arange(side) - side // 2) <= 12)
    return (add_noise(operators.Sense(maps).forward(image)).reshape(maps.shape) * is_sampled,)


def benchmark_learned(options):
    digits = load_test_images(options.data / "mnist", 10_000)
    for name, count in (("mnist-factorized", 100), ("mnist-support", 100), ("mnist-grbm", 100), ("mnist-best", 10)):
        yield measure_growth(
            f"`{name}`, {count} digits",
            lambda scale, name=name, count=count: partial(
                ampkit.recover, *simulate_measurements(digits[: count * scale], 200), name
            ),
        )
    for prior in (priors.Factorized(), priors.GaussianMixture(8), priors.GRBM(64, epochs=2)):
        label = f"`{type(prior).__name__}.fit`, 1,000 digits"
        yield measure_growth(label, lambda scale, prior=prior: partial(prior.fit, digits[: 1000 * scale]))


def benchmark_other(options):
    def build_fit(estimator, scale):
        X = np.random.default_rng(0).standard_normal((300, 500 * scale))
        target = add_noise(X[:, :10].sum(1), 0.3)
        return partial(estimator().fit, X, target > 0 if estimator is ampkit.sklearn.AMPClassifier else target)

    for estimator in (ampkit.sklearn.AMPRegressor, ampkit.sklearn.AMPClassifier):
        yield measure_growth(f"`{estimator.__name__}.fit`, 300 by 500", partial(build_fit, estimator))
    yield measure_growth(
        "`theory.phase_diagram`, 4 cells of 2 trials",
        lambda scale: partial(theory.phase_diagram, [0.4, 0.6], [0.1, 0.2], trials=2 * scale),
    )
    yield measure_growth(
        "`plan`, 10,000 entries", lambda scale: partial(ampkit.plan, SPARSE_PRIOR, size=10_000 * scale)
    )
    with tempfile.TemporaryDirectory() as directory:

        def build_read(scale):
            np.savetxt(path := Path(directory, f"{scale}.csv"), add_noise(np.eye(500 * scale, 500)), "%.8g", ",")
            return partial(ampkit.io.read_array, path)

        yield measure_growth("`io.read_array`, CSV of 500 by 500", build_read)


def run_command(line, options, environment=None):
    """Return the seconds and the peak resident bytes (Linux) of `ampkit LINE`."""
    script = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    threads = {"OMP_NUM_THREADS": str(options.threads), "OPENBLAS_NUM_THREADS": str(options.threads)}
    arguments = [sys.executable, "-c", f"{script}; from ampkit.cli import main; exit(main())", *shlex.split(line)]
    start = time.perf_counter()
    process = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | threads | (environment or {}))
    if process.returncode not in (0, 3):  # 3 only means that some signals did not converge.
        raise RuntimeError(f"ampkit {line} exited with status {process.returncode}: {process.stderr}")
    return time.perf_counter() - start, 1024 * int(process.stdout.split()[-1])


def benchmark_commands(options):
    digits = load_test_images(options.data / "mnist", 1000).reshape(-1, 28, 28)
    lines = {
        "100 digits": [
            "info x.npy",
            "measure x.npy --rate 0.3 -o y.npz",
            "recover y.npz --prior mnist-grbm -o result.npz",
            "evaluate result.npz x.npy",
        ],
        "64²": [
            "denoise denoise.npz:0 -o denoised.npz",
            "inpaint inpaint.npz:0 --mask inpaint.npz:1 -o inpainted.npz",
            "deconvolve deconvolve.npz:0 --psf deconvolve.npz:1 -o deconvolved.npz",
            "mri reconstruct_mri.npz:0 -o mri.npz",
            "ct reconstruct_ct.npz:0 --arc 180 -o ct.npz",
        ],
    }
    measurements = {}
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            np.save("x.npy", digits[: 100 * scale])
            for name in ("denoise", "inpaint", "deconvolve", "reconstruct_mri", "reconstruct_ct"):
                arrays = simulate_instrument(name, load_photograph(64, scale))
                np.savez(name, **{f"a{index}": array for index, array in enumerate(arrays)})
            for size, line in ((size, line) for size, group in lines.items() for line in group):
                label = f"`ampkit {line.split()[0]}`, {size}"
                measurements.setdefault(label, []).append(run_command(line.replace("npz:", "npz:a"), options))
    for label, pairs in measurements.items():
        yield make_growth_row(label, *zip(*pairs, strict=True))


def benchmark_first_call(options):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        A = operators.random_matrix(400, 800)
        np.savez("scan.npz", y=A @ SPARSE_PRIOR.sample(800), A=A)
        line, environment = "recover scan.npz:y --matrix scan.npz:A -o x{}.npz", {"NUMBA_CACHE_DIR": "cache"}
        first, second = (run_command(line.format(index), options, environment)[0] for index in range(2))
    yield make_row(
        "`ampkit recover`: the first call, which compiles, and the second", [first, second], unit=" s", digits=2
    )


def benchmark_cliffs(options):
    kinds = {
        "dense matrix": (lambda size: operators.random_matrix(size // 2, size), 100, 6400),
        "sparse matrix": (build_sparse_matrix, 400, 25_600),
        "SciPy operator": (build_scipy_operator, 400, 25_600),
        "blur matrix": (build_blur_matrix, 300, 4800),
        "`Convolution`": (lambda size: operators.Convolution(PSF[4], size, "periodic", 2), 300, 19_200),
    }
    for name, (build_operator, low, high) in kinds.items():
        sizes = np.geomspace(low, high, round(np.log2(high / low)) + 1).round().astype(int)
        calls = [build_recovery(build_operator(int(size))) for size in sizes]
        calls[0]()
        seconds = np.array([time_call(call, 1, warm_up=False)[1] for call in calls])
        ratio = max(seconds[index] / seconds[index + 1 :].min() for index in range(len(sizes) - 1))
        label = f"{name}, N doubling from {low:,} to {high:,}: seconds; the largest over that of a larger N"
        yield make_row(label, f"{', '.join(f'{value:.2g}' for value in seconds)}; {ratio:.1f}x")


if __name__ == "__main__":
    run_sections(
        __doc__,
        benchmark_sparse,
        benchmark_images,
        benchmark_learned,
        benchmark_other,
        benchmark_commands,
        benchmark_first_call,
        benchmark_cliffs,
    )
