"""The CT protocols. A real scan has no true image, so it is scored on views that the method was not given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import scipy.fft
import skimage
from scipy import ndimage

import ampkit
from ampkit.operators import ConeBeam, Radon


@dataclass(frozen=True)
class Case:
    sinogram: np.ndarray
    angles: np.ndarray
    compute_score: Callable[[np.ndarray], float]  # In dB, and higher is better.
    truth: np.ndarray | None = None
    geometry: ConeBeam | None = None

    def run_ampkit(self) -> ampkit.Result:
        ndim = self.sinogram.ndim
        return ampkit.imaging.reconstruct_ct(self.sinogram, self.angles, geometry=self.geometry, ndim=ndim)


def project_image(image: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return scikit-image's `(views, detectors)` line integrals of the image's inscribed circle."""
    radius = np.hypot(*(np.indices(image.shape) - len(image) // 2))
    return skimage.transform.radon(image * (radius < len(image) // 2), np.degrees(angles), preserve_range=True).T


def load_rock(data: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data / "ct/rock.npz") as file:
        return -np.log(file["counts"].clip(1) / file["flat"]), file["angles"]


def load_tooth(data: Path, center: float = 295.9, binning: int = 3) -> tuple[np.ndarray, np.ndarray]:
    """Return the first slice, centred and binned."""
    with h5py.File(data / "ct/tooth.h5") as file:
        counts, dark, flat = (file[f"exchange/{name}"][:, 0] for name in ("data", "data_dark", "data_white"))
        angles = np.radians(file["exchange/theta"][()])
    sinogram = -np.log((counts - dark.mean(0)) / (flat.mean(0) - dark.mean(0)))
    size = int(2 * min(center, sinogram.shape[1] - 1 - center) / binning) // 2 * 2 - 1
    positions = center + np.arange(size * binning) - (size * binning - 1) / 2
    centered = np.array([np.interp(positions, np.arange(len(view)), view) for view in sinogram])
    return centered.reshape(len(sinogram), size, binning).mean(2), angles


def add_stripes(sinogram: np.ndarray) -> np.ndarray:
    """Give a tenth of the detector elements an offset, and make one dead between two weak neighbours."""
    rng = np.random.default_rng(0)
    detector_count = sinogram.shape[1]
    striped = sinogram + 0.03 * rng.standard_normal(detector_count) * (rng.random(detector_count) < 0.1)
    dead = detector_count * 3 // 8
    striped[:, dead - 1 : dead + 2] *= [0.7, 0.0, 0.8]
    return striped


def build_scan_case(sinogram: np.ndarray, angles: np.ndarray, view_count: int, has_stripes: bool = False) -> Case:
    """Score the signal-to-error ratio on 25 views that lie between those given.

    The scan's own stripes are taken out of those views, so that a ring earns nothing. The square root of the ramp
    filter weights their error as an error in the image is weighted.
    """
    step = len(angles) // view_count
    given = np.arange(view_count) * step
    held_out = given[np.linspace(0, view_count - 1, min(25, view_count)).astype(int)] + step // 2
    weights = np.sqrt(scipy.fft.rfftfreq(sinogram.shape[1]))
    profile = sinogram.mean(0)
    expected = sinogram[held_out] - (profile - ndimage.median_filter(profile, 11))

    def compute_score(image: np.ndarray) -> float:
        error = project_image(image, angles[held_out]) - expected
        signal_norm, error_norm = (np.linalg.norm(scipy.fft.rfft(values) * weights) for values in (expected, error))
        return float(20 * np.log10(signal_norm / error_norm))

    observed = add_stripes(sinogram) if has_stripes else sinogram
    return Case(observed[given], angles[given], compute_score)


def build_volume_case(volume: np.ndarray, half_angle_degrees: float = 0.0) -> Case:
    """A cylinder cut from a real volume, in 16 parallel views over half a turn, or 32 of a cone over a full turn."""
    side = volume.shape[1]
    volume = volume / np.quantile(volume, 0.999)
    volume = volume * np.clip(side / 2 - 3 - np.hypot(*(np.indices((side, side)) - side // 2)), 0, 1)
    angles = np.arange(32 if half_angle_degrees else 16) * np.pi / 16
    geometry = None
    slices = slice(None)
    if half_angle_degrees:
        slope = np.tan(np.radians(half_angle_degrees))
        distance = side / 2 / slope
        # The detector has enough rows to see the whole object, whose near side is magnified. Only the object is scored.
        margin = int(np.ceil(len(volume) / 2 * slope / (1 - slope)))
        volume = np.pad(volume, ((margin, margin), (0, 0), (0, 0)))
        slices = slice(margin, -margin)
        geometry = ConeBeam(distance, distance)
        operator = Radon(volume.shape, angles, geometry=geometry)
        sinogram = operator.forward(volume).reshape(operator.output_shape)
    else:
        sinogram = np.stack([project_image(image, angles) for image in volume])
    sinogram += 0.01 * sinogram.max() * np.random.default_rng(0).standard_normal(sinogram.shape)

    def compute_psnr(estimate: np.ndarray) -> float:
        return float(-10 * np.log10(np.mean((estimate - volume)[slices] ** 2)))

    return Case(sinogram, angles, compute_psnr, volume, geometry)


def build_cases(data: Path, name: str) -> list[Case]:
    """The cases of the protocol `name`, whose figure is their mean score."""
    volumes = np.load(data / "volumes/volumes.npz").values()
    builders = {
        "ct-20": lambda: [build_scan_case(*load_tooth(data), 20)],
        "rock-100": lambda: [build_scan_case(*load_rock(data), 100)],
        "rock-stripes": lambda: [build_scan_case(*load_rock(data), 100, has_stripes=True)],
        "rock-450": lambda: [build_scan_case(*load_rock(data), 450)],
        "ct-volume": lambda: [build_volume_case(volume) for volume in volumes],
        "ct-cone": lambda: [build_volume_case(volume, 10) for volume in volumes],
    }
    return builders[name]()
