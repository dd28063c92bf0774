"""PyTorch tensors on the CPU and, if there is one, on a GPU"""

from functools import partial

import numpy as np
import torch
from growth import add_noise, load_photograph
from harness import compute_error_db, load_test_images, make_row, run_sections, simulate_measurements, time_call
from threadpoolctl import threadpool_limits

import ampkit
from ampkit import imaging, operators, priors


def time_on_gpu(function, repeat_count=2):
    def run_to_completion():
        result = function()
        torch.cuda.synchronize()
        return result

    return time_call(run_to_completion, repeat_count)


def simulate_sparse_batch(count):
    A = operators.random_matrix(2048, 4096).astype(np.float32)
    x = priors.GaussBernoulli(0.1).sample((count, 4096)).astype(np.float32)
    return add_noise(x @ A.T, 5e-4), A


def benchmark_tensors(options):
    digits = simulate_measurements(load_test_images(options.data / "mnist", 200), 118)
    for label, arrays, prior in (
        ("16 sparse signals", simulate_sparse_batch(16), None),
        ("200 digits", digits, "mnist-grbm"),
    ):
        expected, numpy_seconds = time_call(partial(ampkit.recover, *arrays, prior))
        actual, seconds = time_call(partial(ampkit.recover, *map(torch.from_numpy, arrays), prior))
        difference = abs(actual.mean.numpy() - expected.mean).max()
        yield make_row(
            f"{label}, CPU tensors: time over NumPy's; largest difference",
            [seconds / numpy_seconds, difference],
            digits=2,
        )


def benchmark_digits(options):
    y, A = simulate_measurements(load_test_images(options.data / "mnist", 10_000), 118)
    y, A = y.astype(np.float32), A.astype(np.float32)
    with threadpool_limits(2):
        cpu_seconds = 50 * time_call(partial(ampkit.recover, y[:2000], A, "mnist-grbm"), 1)[1]
    seconds = time_on_gpu(partial(ampkit.recover, torch.from_numpy(y).cuda().repeat(10, 1), A, "mnist-grbm"), 1)[1]
    label = f"100,000 digits with `mnist-grbm`, {torch.cuda.get_device_name()}"
    yield make_row(label, seconds, {"two cores, scaled from 2,000 digits": cpu_seconds}, unit=" s")


def benchmark_sparse(options):
    y, A = (torch.from_numpy(array).cuda() for array in simulate_sparse_batch(4096))
    result, seconds = time_on_gpu(partial(ampkit.recover, y, A))
    product_seconds = result.iterations.mean() * time_on_gpu(lambda: y @ A @ A.T, 5)[1]
    yield make_row("4,096 sparse signals, 2048×4096", seconds, {"their matrix products": product_seconds}, unit=" s")


def benchmark_mri(options):
    rows, columns = np.mgrid[-1:1:256j, -1:1:256j]
    image = load_photograph(256, 1) * (np.hypot(rows, columns) < 0.9)
    maps = np.stack([np.exp((1 + 1j) * (np.cos(a) * rows + np.sin(a) * columns)) for a in np.arange(8) * np.pi / 4])
    maps = (maps / np.linalg.norm(maps, axis=0)).astype(np.complex64)
    is_sampled = (np.arange(256) % 4 == 0) | (abs(np.arange(256) - 128) <= 12)
    kspace = add_noise(operators.Sense(maps).forward(image)).reshape(maps.shape) * is_sampled
    result, seconds = time_on_gpu(partial(imaging.reconstruct_mri, torch.from_numpy(kspace).cuda(), maps=maps))
    peers = {}
    try:
        import cupy  # noqa: F401
        from sigpy import Device
        from sigpy.mri.app import L1WaveletRecon
    except ImportError:
        peers["SigPy"] = "needs CuPy"
    else:
        peers["SigPy"] = time_on_gpu(
            lambda: L1WaveletRecon(kspace, maps, 3e-3, device=Device(0), show_pbar=False).run(), 1
        )[1]
    error_db = compute_error_db(result.mean.abs().cpu().numpy(), image)
    yield make_row(f"256² MRI with 8 coils, to {error_db:.0f} dB", seconds, peers, unit=" s")


if __name__ == "__main__":
    gpu_sections = (benchmark_digits, benchmark_sparse, benchmark_mri) if torch.cuda.is_available() else ()
    run_sections(__doc__, benchmark_tensors, *gpu_sections)
