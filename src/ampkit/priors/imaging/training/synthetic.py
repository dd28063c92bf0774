"""Synthetic training images and volumes: the kinds of object that photographs lack."""

import cv2
import numpy as np
from numpy.random import Generator
from scipy import ndimage

from ampkit.backend.types import Array, Shape


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_smooth_field(rng: Generator, size: int, knot_count: int) -> Array:
    knots = rng.standard_normal((knot_count, knot_count), np.float32)
    return cv2.resize(knots, (size, size), interpolation=cv2.INTER_CUBIC)


def get_coordinates(size: int) -> Array:
    """Return row and column coordinates from -1 to 1."""
    return np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j].astype(np.float32)


def draw_support(rng: Generator, size: int) -> Array:
    """A blob with a sharp edge, as a specimen has in a scanner."""
    rows, columns = get_coordinates(size)
    radius = np.hypot(rows / rng.uniform(0.55, 1.4), columns / rng.uniform(0.55, 1.4))
    return np.clip((1 - radius + 0.06 * draw_smooth_field(rng, size, 5)) * rng.uniform(20, 60), 0, 1)


def draw_graphic(rng: Generator, size: int) -> Array:
    """Overlapping shapes, text or dots in colour, drawn at twice the size and reduced."""
    side = 2 * size
    kind = rng.choice(["shapes", "text", "dots"], p=[0.73, 0.17, 0.1])
    background = 0 if kind == "dots" or rng.random() < 0.45 else rng.integers(256)
    canvas = np.full((side, side, 3), background, np.uint8)
    base = rng.uniform(60, 200)
    contrast = draw_log_uniform(rng, 15, 120)
    for index in range(int(draw_log_uniform(rng, 6, 250))):
        colour = np.clip(base + contrast * (rng.standard_normal() + 0.3 * rng.standard_normal(3)), 0, 255).tolist()
        centre = rng.integers(side, size=2).tolist()
        if kind == "text" and index < 30:
            text = "".join(map(chr, rng.integers(48, 123, 14)))
            style = int(rng.integers(5)), rng.uniform(0.6, 2), colour, int(rng.integers(1, 5))
            cv2.putText(canvas, text, (centre[0] - 100, centre[1]), *style, cv2.LINE_AA)
        elif kind == "dots":
            cv2.circle(canvas, centre, int(draw_log_uniform(rng, 1, 7)), colour, -1, cv2.LINE_AA)
        elif kind == "shapes":
            axes = (rng.uniform(0.2, 1, 2) * 140 / (1 + index) ** 0.55 + 1).astype(int).tolist()
            if rng.random() < 0.6:
                thickness = -1 if rng.random() < 0.85 else int(rng.integers(1, 9))
                cv2.ellipse(canvas, centre, axes, rng.uniform(0, 180), 0, 360, colour, thickness, cv2.LINE_AA)
            else:
                corners = cv2.boxPoints((centre, axes, rng.uniform(0, 180) * (rng.random() < 0.6)))
                cv2.fillConvexPoly(canvas, corners.astype(np.int32), colour, cv2.LINE_AA)
    interpolation = cv2.INTER_AREA if rng.random() < 0.75 else cv2.INTER_NEAREST
    image: Array = cv2.resize(canvas, (size, size), interpolation=interpolation).astype(np.float32) / 255
    if rng.random() < 0.3:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.2))
    return image * (1 + (rng.random() < 0.5) * 0.15 * draw_smooth_field(rng, size, 4))[..., None]


def draw_specimen(rng: Generator, shape: Shape) -> Array:
    """A sum of point sources, filaments, membranes and textured bodies on a dark background, in 2-D or 3-D."""
    components = (_draw_points, _draw_filaments, _draw_membranes, _draw_bodies, _draw_grains)
    specimen = np.zeros(shape, np.float32)
    for index in rng.choice(len(components), rng.integers(1, 4), p=[0.17, 0.23, 0.1, 0.25, 0.25]):
        component = components[index](rng, shape)
        if rng.random() < 0.9:  # The optics that formed it.
            width = draw_log_uniform(rng, 0.4, 1.8)
            component = ndimage.gaussian_filter(component, width * np.exp(0.15 * rng.standard_normal(len(shape))))
        specimen += draw_log_uniform(rng, 0.2, 1) * component / (component.max() + 1e-9)
    if rng.random() < 0.4:  # Light from out of focus.
        specimen += rng.uniform(0.1, 1) * ndimage.gaussian_filter(specimen, draw_log_uniform(rng, 2, 7), truncate=2.5)
    return specimen / (specimen.max() + 1e-9)


def draw_stars(rng: Generator, size: int) -> Array:
    """Unresolved points on a black background, which may be far brighter than any other subject."""
    count = int(draw_log_uniform(rng, 2, size**2 / 40))
    amplitudes = np.exp(rng.uniform(-4, 0, count))
    stars = _scatter_points(rng.random((count, 2)) * size, amplitudes, (size, size))
    if rng.random() < 0.4:
        stars = ndimage.gaussian_filter(stars, rng.uniform(0.35, 0.8))
    return draw_log_uniform(rng, 1, 40) * stars / stars.max()


def _draw_field(rng: Generator, shape: Shape, min_length: float, max_length: float) -> Array:
    """A Gaussian field of unit variance with a power-law spectrum, from a random correlation length down."""
    frequencies = np.meshgrid(*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1]), indexing="ij", sparse=True)
    length = 2 * np.pi * draw_log_uniform(rng, min_length, max_length)
    squared = sum((length * np.exp(0.25 * rng.standard_normal()) * frequency) ** 2 for frequency in frequencies)
    exponent = rng.uniform(0.6, 3) + len(shape) / 4
    spectrum = np.fft.rfftn(rng.standard_normal(shape, np.float32)) * (1 + squared / exponent) ** -exponent
    field = np.fft.irfftn(spectrum, shape, range(len(shape))).astype(np.float32)
    return (field - field.mean()) / field.std()


def _scatter_points(positions: Array, weights: Array | float, shape: Shape) -> Array:
    indices = np.ravel_multi_index(tuple(np.rint(positions).astype(int).T), shape, mode="wrap")
    return np.bincount(indices, np.broadcast_to(weights, len(indices)), int(np.prod(shape))).reshape(shape).astype("f")


def _draw_points(rng: Generator, shape: Shape) -> Array:
    count = 3 + int(np.prod(shape) * draw_log_uniform(rng, 0.001, 0.03) / 4 ** (len(shape) - 2))
    amplitudes = np.exp(rng.uniform(0.2, 1.3) * rng.standard_normal(count))
    return _scatter_points(rng.random((count, len(shape))) * shape, amplitudes, shape)


def _draw_filaments(rng: Generator, shape: Shape) -> Array:
    step_count = int(draw_log_uniform(rng, 30, 400))
    count = 2 + int(np.prod(shape) * draw_log_uniform(rng, 0.03, 1) / step_count / 4 ** (len(shape) - 2))
    turns = draw_log_uniform(rng, 0.005, 0.2) * rng.standard_normal((count, step_count, len(shape)))
    headings = rng.standard_normal((count, 1, len(shape))) + rng.normal(0, 0.7, len(shape)) + np.cumsum(turns, 1)
    steps = 0.4 * headings / np.linalg.norm(headings, axis=2, keepdims=True)
    positions = rng.random((count, 1, len(shape))) * shape + np.cumsum(steps, 1)
    amplitudes = np.exp(0.5 * rng.standard_normal((count, 1)) + np.cumsum(rng.normal(0, 0.04, steps.shape[:2]), 1))
    return _scatter_points(positions.reshape(-1, len(shape)), amplitudes.ravel(), shape)


def _draw_membranes(rng: Generator, shape: Shape) -> Array:
    field = ndimage.gaussian_filter(_draw_field(rng, shape, 4, 14), 1.0)
    slope = np.sqrt(sum(part**2 for part in np.gradient(field))) + 1e-6
    distance = (field - rng.uniform(0, 1)) / slope
    return np.exp(-((distance / rng.uniform(0.6, 2)) ** 2) + rng.uniform(0.1, 0.7) * _draw_field(rng, shape, 1.5, 10))


def _draw_bodies(rng: Generator, shape: Shape) -> Array:
    support = np.clip((_draw_field(rng, shape, 3, 20) - rng.uniform(-1.2, 1.2)) * draw_log_uniform(rng, 1, 15), 0, 1)
    return support * np.exp(draw_log_uniform(rng, 0.05, 0.7) * _draw_field(rng, shape, 0.6, 6))


def _draw_grains(rng: Generator, shape: Shape) -> Array:
    """Ellipsoids of a few materials in a matrix, as cells, grains and pores are."""
    grains = np.full(shape, rng.random() * (rng.random() < 0.4), np.float32)
    typical_radius = draw_log_uniform(rng, 2, 20)
    levels = rng.random(rng.integers(1, 5)) ** 0.6
    count = 2 + int(np.prod(shape) * rng.uniform(0.1, 1.2) / (2 * typical_radius) ** len(shape))
    for _ in range(min(count, 1500)):
        radii = typical_radius * np.exp(0.3 * rng.standard_normal() + 0.12 * rng.standard_normal(len(shape)))
        centre = rng.random(len(shape)) * shape
        window = tuple(
            slice(max(0, int(c - r)), min(n, int(c + r) + 2)) for c, r, n in zip(centre, radii, shape, strict=True)
        )
        squared = sum(((axis - c) / r) ** 2 for axis, c, r in zip(np.ogrid[window], centre, radii, strict=True))
        coverage = np.clip((1 - np.sqrt(squared)) * radii.mean() + 0.5, 0, 1)
        grains[window] += coverage * (rng.choice(levels) - grains[window])
    return grains * np.exp(draw_log_uniform(rng, 0.02, 0.4) * _draw_field(rng, shape, 0.6, 5))
