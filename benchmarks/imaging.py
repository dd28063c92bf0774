"""Images behind real operators: cameras and MRI."""

from functools import partial

import numpy as np
from harness import make_row, run_in_subprocess, run_sections, time_call, time_reference_product
from imaging_problems import build_problems

import ampkit

# Mean PSNR in dB, recorded on the same protocols and not rerun here. The FFDNet loop is half-quadratic splitting round
# FFDNet's published weights, told the noise level. Total variation and SigPy were tuned against the truth. Each
# published network was trained for that one matrix or mask.
RECORDED_PEERS = {
    "denoise-25": {"FFDNet": 30.32},
    "inpaint-20": {"FFDNet loop": 26.36},
    "deblur-periodic": {"FFDNet loop": 32.42, "total variation": 30.5},
    "deblur-open": {"FFDNet loop": 31.54, "total variation": 29.7},
    "deblur-colour": {"FFDNet loop": 28.77, "total variation": 23.6},
    "upsample-2": {"FFDNet loop": 29.54, "total variation": 28.7},
    "hadamard-10": {"FFDNet loop": 27.40, "total variation": 26.0},
    "block-10": {"ISTA-Net+ (published)": 26.58, "DP-DUN (published)": 29.42},
    "block-25": {"ISTA-Net+ (published)": 32.48, "DP-DUN (published)": 34.75},
    "radial-20": {"ISTA-Net+ (published)": 38.78, "HiTDUN (published)": 39.27},
    "mri-4x": {"SigPy": 31.98},
}
SIGPY_WEIGHTS = (1e-3, 3e-3, 1e-2)  # For k-space scaled so that the zero-filled image peaks at one.


def evaluate_protocols(options, names, **recover_options):
    """Yield the accuracy, status and calibration rows of each named protocol."""
    for name in names:
        problems = build_problems(options.data, name)
        results = [problem.run_ampkit(**recover_options) for problem in problems]
        psnr = np.mean([problem.compute_psnr(result.mean) for problem, result in zip(problems, results, strict=True)])
        label = ", ".join([name, *(type(value).__name__ for value in recover_options.values())])
        peers = {f"{peer}, recorded": value for peer, value in RECORDED_PEERS[name].items()}
        yield make_row(f"{label}: PSNR", psnr, peers, unit=" dB", digits=4)
        yield make_row(f"{label}: converged", f"{sum(result.converged for result in results)} of {len(results)}")
        if problems[0].region is None:  # Elsewhere the reference has noise of its own.
            yield make_row(f"{label}: error bars", describe_calibration(problems, results))


def describe_calibration(problems, results):
    errors = [(result.mean - problem.reference) ** 2 for problem, result in zip(problems, results, strict=True)]
    pairs = [(error, result.variance) for error, result in zip(errors, results, strict=True)]
    mse, variance = np.transpose([(error.mean(), variance.mean()) for error, variance in pairs])
    coverage = np.mean([np.mean(error <= 4 * variance) for error, variance in pairs])
    return (
        f"MSE / variance {mse.mean() / variance.mean():.2f} ({min(mse / variance):.2f} to {max(mse / variance):.2f}); "
        f"{coverage:.1%} within 2 sd"
    )


def benchmark_cameras(options):
    names = ["denoise-25", "inpaint-20", "deblur-periodic", "deblur-open", "deblur-colour", "upsample-2"]
    yield from evaluate_protocols(options, names)


def benchmark_compressive(options):
    yield from evaluate_protocols(options, ["hadamard-10", "block-10", "block-25"])


def benchmark_scanners(options):
    yield from evaluate_protocols(options, ["mri-4x", "radial-20"])


def benchmark_denoisers(options):
    for denoiser in (ampkit.denoisers.NonLocalMeans(), ampkit.denoisers.TotalVariation()):
        yield from evaluate_protocols(options, ["deblur-periodic"], prior=denoiser)


def tune_peer(problem, run_peer, weights):
    """Return the peer's best PSNR over `weights`, and the seconds that this one run took."""
    runs = [time_call(partial(run_peer, weight), 1, warm_up=False) for weight in weights]
    return max((problem.compute_psnr(estimate), seconds) for estimate, seconds in runs)


def time_sigpy(problem):
    """Return SigPy's tuned PSNR, and the seconds for its ESPIRiT and one L1-wavelet run of 100 iterations."""
    import sigpy.mri

    kspace = problem.peer_inputs["kspace"]
    scale = np.linalg.norm(sigpy.ifft(kspace, axes=(1, 2)), axis=0).max()
    kspace = kspace / scale
    maps, calibration_seconds = time_call(lambda: sigpy.mri.app.EspiritCalib(kspace, show_pbar=False).run(), 1)

    def run_peer(weight, iteration_count=100):
        return (
            scale * sigpy.mri.app.L1WaveletRecon(kspace, maps, weight, max_iter=iteration_count, show_pbar=False).run()
        )

    run_peer(SIGPY_WEIGHTS[0], 1)  # Compiles its kernels.
    psnr, seconds = tune_peer(problem, run_peer, SIGPY_WEIGHTS)
    return psnr, calibration_seconds + seconds


def benchmark_speed(options):
    problems = build_problems(options.data, "mri-4x")
    peer_psnr, peer_seconds = np.transpose([time_sigpy(problem) for problem in problems])
    seconds = np.array([time_call(problem.run_ampkit, 1)[1] for problem in problems])
    peer = f"SigPy's ESPIRiT and L1-wavelet ({peer_psnr.mean():.2f} dB)"
    yield make_row("mri-4x: time for each slice", seconds, {peer: peer_seconds}, unit=" s")
    yield make_row("mri-4x: time over SigPy's", seconds.sum() / peer_seconds.sum(), digits=2)

    for name in ("deblur-periodic", "deblur-open"):
        seconds = time_call(build_problems(options.data, name)[0].run_ampkit, 2)[1]
        yield make_row(f"{name}: time for 256²", f"{seconds:.2f} s, {seconds / time_reference_product():.0f} products")


SCALING_SCRIPT = """
import time, numpy as np, skimage, ampkit
rng = np.random.default_rng(0)
for height, width in ((64, 64), (768, 1024), (4096, 4096)):
    clean = np.tile(skimage.data.astronaut(), (8, 8, 1))[:height, :width]
    noisy = clean + 20 * rng.standard_normal(clean.shape, np.float32)
    start = time.perf_counter()
    ampkit.imaging.denoise(noisy, channel_axis=-1)
    print(time.perf_counter() - start)
"""


def benchmark_scaling(options):
    _, small, large, memory = run_in_subprocess(SCALING_SCRIPT, options.threads)
    yield make_row("denoising 1024 × 768 colour", f"{small:.2g} s, {small / time_reference_product():.0f} products")
    yield make_row("denoising 4096² colour: time", large, unit=" s")
    yield make_row("denoising 4096² colour: time per pixel over that", large / small * 768 / (4 * 4096), digits=2)
    yield make_row("denoising 4096² colour: peak memory", memory, unit=" GB", digits=2)


if __name__ == "__main__":
    sections = benchmark_cameras, benchmark_compressive, benchmark_scanners, benchmark_denoisers
    run_sections(__doc__, *sections, benchmark_speed, benchmark_scaling)
