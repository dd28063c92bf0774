"""Photographs with non-local means"""

from functools import partial

import cv2
import numpy as np
import photo_peers as peers
from harness import make_row, run_in_subprocess, run_sections, time_call
from photo_peers import compute_psnr, measure_image

import ampkit
from ampkit.denoisers import NonLocalMeans
from ampkit.operators import ModulatedFourier


def recover_photograph(signs, indices, y, **options):
    return ampkit.recover(y, ModulatedFourier(signs, indices), NonLocalMeans(), **options)


def evaluate_ampkit(image):
    """Return the PSNR and the seconds of one recovery."""
    result, seconds = time_call(partial(recover_photograph, *measure_image(image)))
    return compute_psnr(result.mean, image), seconds


def evaluate_peer(denoise, image, vamp=True):
    """Return a peer's best PSNR in ten iterations, and the seconds for all ten."""
    iterates, seconds = time_call(
        partial(peers.run_peer_loop, denoise, *measure_image(image), vamp=vamp), 2, warm_up=False
    )
    return max(compute_psnr(estimate, image) for estimate in iterates), seconds


def make_comparison_rows(label, figures):
    """Yield a row of PSNR and one of time, from (PSNR, seconds) by name with "ampkit" among them."""
    own = figures.pop("ampkit")
    for index, (quantity, unit, digits) in enumerate((("PSNR", " dB", 4), ("time", " s", 3))):
        peer_values = {name: values[index] for name, values in figures.items()}
        yield make_row(f"{label}: {quantity}", own[index], peer_values, unit=unit, digits=digits)


def benchmark_recovery(options):
    cv2.setNumThreads(options.threads)
    camera, *images = peers.load_photographs(options.data).values()
    evaluators = {"ampkit": evaluate_ampkit, "OpenCV loop": partial(evaluate_peer, peers.denoise_opencv)}
    figures = {name: evaluate(camera) for name, evaluate in evaluators.items()}
    figures["scikit-image loop"] = evaluate_peer(peers.denoise_scikit_image, camera, vamp=False)
    yield from make_comparison_rows("camera", figures)
    figures = {name: np.mean([evaluate(image) for image in images], 0) for name, evaluate in evaluators.items()}
    yield from make_comparison_rows("test images, mean", figures)


def benchmark_denoiser(options):
    cv2.setNumThreads(options.threads)
    image = peers.load_photographs(options.data)["camera"]
    noisy = (image + 0.1 * np.random.default_rng(0).standard_normal(image.shape)).astype(np.float32)
    mean, seconds = time_call(lambda: NonLocalMeans().denoise(noisy, 0.1).mean, 5)
    figures = {"ampkit": (compute_psnr(mean, image), seconds)}
    for name, denoise in (("OpenCV", peers.denoise_opencv), ("scikit-image", peers.denoise_scikit_image)):
        best_psnr = max(compute_psnr(denoise(noisy, 0.1, strength), image) for strength in np.arange(0.4, 1.5, 0.1))
        figures[name] = best_psnr, time_call(partial(denoise, noisy, 0.1))[1]
    yield from make_comparison_rows("denoiser alone at σ = 0.1", figures)


def benchmark_calibration(options):
    image, psnrs, sigma_errors = peers.load_photographs(options.data)["camera"], [], []

    def record_iterate(iterate):
        psnrs.append(compute_psnr(iterate.mean[0], image))
        sigma_errors.append(abs(iterate.sigma[0] / np.std(iterate.noisy[0] - image) - 1))

    recover_photograph(*measure_image(image), max_iterations=100, tolerance=0, callback=record_iterate)
    yield make_row("100 iterations: the last below the best", max(psnrs) - psnrs[-1], unit=" dB", digits=2)
    yield make_row("error of the estimated σ, worst of those iterations", 100 * max(sigma_errors), unit="%", digits=2)
    result = recover_photograph(*measure_image(image))
    yield make_row("reported variance over MSE", result.variance.mean() / np.mean((result.mean - image) ** 2), digits=2)
    psnrs = [compute_psnr(recover_photograph(*measure_image(s * image)).mean / s, image) for s in (1, 65535, 1e-7)]
    yield make_row("PSNR change at scales 65535 and 1e-7", round(np.ptp(psnrs), 3), unit=" dB")


def benchmark_scale(options):
    script = """
import numpy as np, harness, photo_peers, photographs, skimage.data
for tile_count in (1, 4):
    problem = photo_peers.measure_image(np.tile(skimage.data.camera() / 255, (tile_count, tile_count)))
    print(harness.time_call(lambda: photographs.recover_photograph(*problem).iterations, 2)[1])
"""
    small_seconds, large_seconds, peak_gigabytes = run_in_subprocess(script, options.threads)
    yield make_row("2048 by 2048: time", large_seconds, unit=" s", digits=2)
    yield make_row("2048 by 2048: time per pixel over 512 by 512", large_seconds / small_seconds / 16, unit="x")
    yield make_row("2048 by 2048: peak memory of the process", peak_gigabytes, unit=" GB")


if __name__ == "__main__":
    run_sections(__doc__, benchmark_recovery, benchmark_denoiser, benchmark_calibration, benchmark_scale)
