"""The demo on a volume: a simulated widefield z-stack, deconvolved in three dimensions."""

from functools import partial

import numpy as np
from scipy import ndimage, signal

import ampkit
from ampkit.backend.types import Array
from ampkit.demos.support import Demo, compare_results, time_recovery

_SHAPE = (32, 64, 64)
_VOXEL_SIZE = (0.2, 0.1, 0.1)  # Micrometers, like the wavelength.
_OPTICS = {"numerical_aperture": 1.3, "wavelength": 0.52, "refractive_index": 1.518}
_PHOTON_COUNT = 600  # At the brightest voxel, before the blur.
_CELL_COUNT = 7


def _simulate_cells(rng: np.random.Generator) -> Array:
    """Return cells with a bright membrane, a dim cytoplasm and a nucleus. The first lies at the center."""
    extent = np.multiply(_SHAPE, _VOXEL_SIZE)
    positions = np.moveaxis(np.indices(_SHAPE), 0, -1) * _VOXEL_SIZE
    volume = np.zeros(_SHAPE)
    for index in range(_CELL_COUNT):
        center = extent * (rng.uniform(0.2, 0.8, 3) if index else 0.5)
        radii = rng.uniform(0.6, 1.0, 3) * (1 if index else 1.7)
        distance = np.linalg.norm((positions - center) / radii, axis=-1)
        cell = np.select([distance < 0.35, distance < 0.78], [0.6, 0.12], 1.0) * rng.uniform(0.6, 1)
        volume += np.where((distance < 1) & (volume == 0), cell, 0)
    volume = ndimage.gaussian_filter(volume, (0.4, 0.6, 0.6))
    return volume / volume.max()


def _extract_sections(volume: Array) -> list[Array]:
    return [volume.take(length // 2, axis) for axis, length in enumerate(volume.shape)]


def run_volume_demo(seed: int = 0) -> Demo:
    """Blur simulated cells with a widefield microscope's PSF, count photons, and deconvolve the stack."""
    rng = np.random.default_rng(seed)
    truth = _simulate_cells(rng)
    psf = ampkit.imaging.compute_psf((31, 63, 63), _VOXEL_SIZE, **_OPTICS)  # type: ignore[arg-type]
    blurred = signal.fftconvolve(truth, psf, "same").clip(0)
    stack = (rng.poisson(_PHOTON_COUNT * blurred) / _PHOTON_COUNT).astype(np.float32)
    result, seconds = time_recovery(partial(ampkit.imaging.deconvolve, stack, psf, "zero"))
    report, images = compare_results(truth, {"widefield stack": stack}, {"photo-best": (result, seconds)})
    sections = {title: _extract_sections(volume) for title, volume in images.items()}
    figure = ampkit.plots.draw_sections(sections, _extract_sections(result.variance), _VOXEL_SIZE)
    return {"shape": _SHAPE, "photons": _PHOTON_COUNT, **report}, figure
