"""The photograph protocol, and the loops that a user would write around other libraries' denoisers."""

import json
import sys
import time
from pathlib import Path

import imageio.v3 as iio
import numpy as np
from scipy import fft
from skimage import data

BM3D_RECORD = Path(__file__).with_name("bm3d_psnr.json")


def load_photographs(directory):
    """Return scikit-image's camera and then the test set by name, in [0, 1]."""
    files = sorted(Path(directory, "images", "test").glob("*.png"))
    return {"camera": data.camera() / 255} | {file.stem: iio.imread(file) / 255 for file in files}


def measure_image(image, seed=0, rate=0.17):
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1.0, 1.0], image.shape)
    indices = rng.choice(image.size, round(rate * image.size), replace=False)
    return signs, indices, fft.fft2(signs * image, norm="ortho").ravel()[indices]


def compute_psnr(estimate, image):
    return float(-10 * np.log10(np.mean(np.abs(estimate - image) ** 2)))


def denoise_opencv(noisy, sigma, strength=1.15):
    import cv2

    low, value_range = -3 * sigma, 1 + 6 * sigma
    quantized = np.clip(np.rint((noisy - low) * (255 / value_range)), 0, 255).astype(np.uint8)
    smooth = cv2.fastNlMeansDenoising(quantized, None, float(strength * sigma * 255 / value_range), 3, 11)
    return smooth.astype(np.float32) * np.float32(value_range / 255) + np.float32(low)


def denoise_scikit_image(noisy, sigma, strength=0.8):
    from skimage.restoration import denoise_nl_means

    return denoise_nl_means(noisy, patch_size=5, patch_distance=5, h=strength * sigma, sigma=sigma)


def denoise_bm3d(noisy, sigma):
    import bm3d

    return bm3d.bm3d(noisy, sigma)


def run_peer_loop(denoise, signs, indices, y, iterations=10, vamp=True):
    """Run AMP or VAMP in float32 with one Monte Carlo probe per iteration. Return every iterate."""
    rng, shape, signs = np.random.default_rng(1), signs.shape, signs.astype(np.float32)
    spectrum, is_sampled = np.zeros(shape, np.complex64), np.zeros(shape, bool)
    rows, columns = np.unravel_index(indices, shape)
    for position, values in (((rows, columns), y), ((-rows, -columns), y.conj())):
        spectrum[position], is_sampled[position] = values, True
    rate, half = float(is_sampled.mean()), np.s_[:, : shape[1] // 2 + 1]
    extrinsic, onsager_term, iterates = np.zeros(shape, np.float32), 0, []
    for _ in range(iterations):
        residual = fft.irfft2(
            is_sampled[half] * (spectrum[half] - fft.rfft2(signs * extrinsic, norm="ortho")), shape, norm="ortho"
        )
        correction = signs * residual / rate + onsager_term
        sigma = float(np.sqrt(np.mean(correction**2) * (1 - rate if vamp else 1)))
        noisy = extrinsic + correction
        estimate = denoise(noisy, sigma).astype(np.float32)
        probe, step = rng.standard_normal(shape, np.float32), 0.1 * sigma
        divergence = float(np.mean(probe * (denoise(noisy + step * probe, sigma) - estimate))) / step
        if vamp:
            extrinsic = (estimate - divergence * noisy) / (1 - divergence)
        else:
            extrinsic, onsager_term = estimate, correction * (divergence / rate)
        iterates.append(estimate)
    return iterates


if (
    __name__ == "__main__"
):  # The bm3d loop takes minutes an image, so its PSNR is recorded once: pass the data directory.
    record = {}
    for name, image in load_photographs(sys.argv[1]).items():
        start = time.process_time()
        record[name] = round(
            max(
                compute_psnr(estimate, image)
                for estimate in run_peer_loop(denoise_bm3d, *measure_image(image), iterations=8)
            ),
            3,
        )
        print(name, record[name], f"{time.process_time() - start:.0f} s", flush=True)
    BM3D_RECORD.write_text(json.dumps(record, indent=1) + "\n")
