"""Protocols with a real sensor's noise, and with volumes. ampkit is told nothing of the noise or the camera."""

from typing import Any, NamedTuple

import numpy as np
import skimage
from scipy import fft, ndimage

from ampkit import imaging

REFERENCE_FRAME_COUNT = 50  # Raw frames in each confocal reference.
CAMERA_GAIN = 2
CAMERA_BASELINE = 100
CAMERA_READ_STD = 3


class Case(NamedTuple):
    function_name: str
    arguments: dict[str, Any]
    truth: np.ndarray
    peak: float
    truth_noise_var: float = 0.0

    def run_ampkit(self):
        return getattr(imaging, self.function_name)(**self.arguments)

    def compute_psnr(self, estimate):
        return 10 * np.log10(self.peak**2 / np.mean((estimate - self.truth) ** 2))


def load_confocal_pairs(data):
    with np.load(data / "microscopy/confocal.npz") as file:
        frames, references = (file[name][:, 128:384, 128:384].astype(float) for name in ("frames", "references"))
    return list(zip(frames, references, strict=True))


def load_volumes(data):
    return [volume / np.quantile(volume, 0.999) for volume in np.load(data / "volumes/volumes.npz").values()]


def compute_transfer(psf, shape):
    padded = np.pad(psf / psf.sum(), [(0, length) for length in np.subtract(shape, psf.shape)])
    return fft.rfftn(np.roll(padded, -np.floor_divide(psf.shape, 2), tuple(range(psf.ndim))))


def build_confocal_case(frame, reference):
    """One raw frame, scored against the average of many."""
    return Case("denoise", {"image": frame}, reference, 255, np.var(frame - reference) / REFERENCE_FRAME_COUNT)


def build_photon_blur_case(scene, psf, peak_photons):
    """A periodic blur, seen by a camera with photon and read noise. The truth is in counts."""
    scene = scene - scene.min()
    blurred = fft.irfftn(fft.rfftn(scene) * compute_transfer(psf, scene.shape), scene.shape)
    scale = peak_photons / np.quantile(blurred, 0.999)
    rng = np.random.default_rng(0)
    counts = CAMERA_GAIN * rng.poisson((scale * blurred).clip(0)) + CAMERA_BASELINE
    counts = np.rint(counts + CAMERA_READ_STD * rng.standard_normal(scene.shape))
    truth = CAMERA_GAIN * scale * scene
    arguments = {"image": counts, "psf": psf, "boundary": "periodic"}
    return Case("deconvolve", arguments, truth + CAMERA_BASELINE, np.quantile(truth, 0.999))


def build_correlated_noise_case(image, width):
    """Noise that was interpolated, as by demosaicing or registration."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(image.shape), width, mode="wrap")
    return Case("denoise", {"image": image + 0.06 * noise / noise.std()}, image, 1)


def build_volume_denoising_case(volume):
    noisy = volume + 0.1 * np.random.default_rng(0).standard_normal(volume.shape)
    return Case("denoise", {"image": noisy, "ndim": 3}, volume, 1)


def build_cases(data, name):
    """A protocol's figure is the mean PSNR over these."""
    if name == "confocal":
        return [build_confocal_case(*pair) for pair in load_confocal_pairs(data)]
    if name.startswith("photon-blur-"):
        psf = ndimage.gaussian_filter(np.pad([[1.0]], 6), 1.5)
        scenes = [ndimage.gaussian_filter(reference, 0.6) for _, reference in load_confocal_pairs(data)]
        return [build_photon_blur_case(scene, psf, int(name.removeprefix("photon-blur-"))) for scene in scenes]
    if name == "correlated-noise":
        photos = [skimage.io.imread(path) / 255 for path in sorted((data / "images/test").iterdir())[:3]]
        return list(map(build_correlated_noise_case, photos, (0.5, 0.7, 1.0), strict=True))
    if name == "volume-denoise":
        return list(map(build_volume_denoising_case, load_volumes(data)))
    psf = np.load(data / "microscopy/widefield.npz")["bars_psf"].astype(float)
    psf = np.roll(psf, np.floor_divide(psf.shape, 2) - np.unravel_index(psf.argmax(), psf.shape), (0, 1, 2))
    return [build_photon_blur_case(load_volumes(data)[1], psf, 500)]
