"""Random denoising problems: white, photon, correlated and uneven noise, with a model that is slightly wrong."""

import cv2
import numpy as np
from numpy.random import Generator

from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.imaging.training.images import CAMERA, MICROSCOPE, ImageSource
from ampkit.priors.imaging.training.synthetic import draw_log_uniform, draw_smooth_field

_SHARES = {"white": 0.25, "photon": 0.24, "correlated": 0.28, "uneven": 0.03, "volume": 0.2}
NOISE_KINDS = tuple(_SHARES)


def draw_photon_noise(rng: Generator, intensity: Array, min_photons: float) -> tuple[Array, float, float]:
    """Return a camera's noise on a non-negative `intensity`, and the slope and intercept of its variance."""
    gain = (float(np.quantile(intensity, 0.995)) + 0.01) / draw_log_uniform(rng, min_photons, 1000)
    background = draw_log_uniform(rng, 0.01, 10) * (rng.random() < 0.5)
    rate = intensity / gain + background
    counts = rng.poisson(rate)
    excess = rng.uniform(0, 1) * (rng.random() < 0.3)  # Photomultipliers amplify each photon by a random factor.
    amplified = rng.gamma(counts / excess, excess) if excess else counts
    read_std = draw_log_uniform(rng, 0.1, 4) * (rng.random() < 0.6)
    noise = gain * (amplified - rate + read_std * rng.standard_normal(rate.shape))
    return noise.astype(np.float32), gain * (1 + excess), gain**2 * ((1 + excess) * background + read_std**2)


def _draw_noise_filter(rng: Generator) -> list[Array]:
    """The taps along each axis: of a blur, of an interpolation, or of a detector's slow response along its lines."""
    offsets = np.arange(-5, 6)
    kind = rng.random()
    width = draw_log_uniform(rng, 0.38, 1.35)
    taps = []
    for axis in rng.permutation(2):
        if kind < 0.68:
            stretch = np.exp(0.25 * rng.standard_normal()) if kind < 0.2 else 1
            taps.append(np.exp(-0.5 * (offsets / (width * stretch)) ** 2))
        elif kind < 0.88:
            taps.append(np.clip(1 - abs(offsets - rng.random()) / (1 if kind < 0.8 else 1.6 * width + 0.5), 0, None))
        else:
            taps.append((offsets >= 0) * (axis * rng.uniform(0.1, 0.6)) ** offsets.clip(0))
    return [(values / values.sum()).astype(np.float32) for values in taps]


def _correlate_noise(rng: Generator, noise: Array) -> tuple[Array, Array]:
    """Return filtered noise of the same variance, and its correlation between adjacent rows and adjacent columns."""
    taps = [values / np.linalg.norm(values) for values in _draw_noise_filter(rng)]
    # Wrapping keeps the variance up at the edges.
    padded = np.pad(noise, ((0, 0), (5, 5), (5, 5)), "wrap")
    filtered = np.stack([cv2.sepFilter2D(plane, -1, taps[1], taps[0])[5:-5, 5:-5] for plane in padded])
    white_share = draw_log_uniform(rng, 0.003, 0.3) * (rng.random() < 0.35)  # Read noise, or rounding.
    white = np.sqrt(white_share * np.mean(noise**2)) * rng.standard_normal(noise.shape, np.float32)
    correlations = np.array([values[1:] @ values[:-1] for values in taps]) * (1 - white_share)
    return (1 - white_share) ** 0.5 * filtered + white, correlations


def _draw_local_sigma(rng: Generator, size: int) -> Array:
    if rng.random() < 0.5:
        sigma = np.exp(rng.uniform(0.2, 0.8) * draw_smooth_field(rng, size, int(draw_log_uniform(rng, 2, size))))
    else:
        sigma = 1.0 * (draw_smooth_field(rng, size, 3) > -0.5)
        sigma[0, 0] = 1
    return (sigma / np.sqrt(np.mean(sigma**2))).astype(np.float32)


def _draw_problem(rng: Generator, source: ImageSource, size: int) -> NamedArrays:
    kind = str(rng.choice(NOISE_KINDS, p=list(_SHARES.values())))
    has_photons = kind == "photon" or (kind in ("correlated", "volume") and rng.random() < 0.22)
    is_correlated = kind == "correlated" or (kind in ("photon", "volume") and rng.random() < 0.1)
    if kind == "volume":
        clean = source.draw_adjacent_planes(rng, size)
    else:
        clean = source.draw_planes(rng, size, 1, MICROSCOPE if has_photons else CAMERA)[[0, 0, 0]]
    if has_photons:
        clean = clean.clip(0)
        noise, gain, intercept = draw_photon_noise(rng, clean, 3 if is_correlated else 1)
    else:
        clean = clean * rng.choice([-1, 1], p=[0.1, 0.9]).astype(np.float32)
        # A recovery passes through all levels, but spends most of its steps on the lower ones.
        sigma = np.clip(0.055 * rng.lognormal(0, 0.75 if is_correlated else 1.05), 0.002, 2)
        noise = sigma * rng.standard_normal(clean.shape, np.float32)
        gain = 0.0
        intercept = sigma**2
    local_sigma = _draw_local_sigma(rng, size) if kind == "uneven" else np.ones((size, size), np.float32)
    correlations = np.zeros(2)
    if is_correlated:
        noise, correlations = _correlate_noise(rng, noise)

    # The errors of a model that was learned from the image.
    uncertainty = 0.08 if is_correlated or has_photons else 0.03 * (rng.random() < 0.5)
    level = float(clean[1].mean())
    std = (gain * level + intercept + 1e-9) ** 0.5 * np.exp(uncertainty * (0.2 + rng.standard_normal()) * 0.7)
    scalars = {
        "level": level,
        "std": std,
        "skewness": gain / std * min(np.exp(uncertainty * rng.standard_normal()), 1.1),
        "row_correlation": np.clip(correlations[0] + 0.2 * uncertainty * rng.standard_normal(), 0, 0.92),
        "column_correlation": np.clip(correlations[1] + 0.2 * uncertainty * rng.standard_normal(), 0, 0.92),
        "has_neighbors": kind == "volume",
        "kind": NOISE_KINDS.index(kind),
    }
    problem = {name: np.full((1, 1), value, np.float32) for name, value in scalars.items()}
    noisy = (clean + local_sigma * noise).astype(np.float32)
    return problem | {"clean": clean[1].astype(np.float32), "noisy": noisy, "local_sigma": local_sigma}


def draw_denoising_batch(rng: Generator, source: ImageSource, size: int, count: int) -> NamedArrays:
    """Return the fields of `count` problems. "noisy" has each image between its neighbouring planes."""
    problems = [_draw_problem(rng, source, size) for _ in range(count)]
    return {name: np.stack([problem[name] for problem in problems]) for name in problems[0]}
