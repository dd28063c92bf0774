"""Training images: augmented crops of photographs, scans and volumes, and synthetic images."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from ampkit.backend.types import Array
from ampkit.priors.imaging.training.synthetic import (
    draw_graphic,
    draw_log_uniform,
    draw_smooth_field,
    draw_specimen,
    draw_stars,
    draw_support,
)

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_MAX_WEIGHTED_AREA = 500_000  # Larger photographs are not drawn more often, so that a few cannot dominate.


class Subjects(NamedTuple):
    """The share of each kind of image in front of an instrument. The rest are photographs."""

    scans: float
    graphics: float
    specimens: float
    volumes: float
    isolated: float  # Of the photographs: those that are cut out on a black background.


CAMERA = Subjects(0.02, 0.04, 0.03, 0.02, 0.03)
SCANNER = Subjects(0.32, 0.07, 0.06, 0.17, 0.6)
MICROSCOPE = Subjects(0.05, 0.02, 0.45, 0.18, 0.3)


class ImageSource:
    """Draws square training images.

    Args:
        photos: `(height, width)` or `(height, width, 3)` images: uint8, or floats in [0, 1].
        scans: Slices of medical volumes, likewise. With scans, the source aims at every kind of image and adds
            synthetic ones. Without, it draws only from `photos`, as fine-tuning needs.
        volumes: `(depth, height, width)` arrays, likewise, which are cut along every axis.
    """

    def __init__(self, photos: Sequence[Array], scans: Sequence[Array] = (), volumes: Sequence[Array] = ()) -> None:
        self.photos = photos
        self.scans = scans
        self.volumes = volumes
        areas = np.array([min(photo.shape[0] * photo.shape[1], _MAX_WEIGHTED_AREA) for photo in photos], float)
        self._photo_weights = areas / areas.sum()

    def draw_planes(self, rng: Generator, size: int, plane_count: int, subjects: Subjects) -> Array:
        """Return a `(3, size, size)` image, zero beyond `plane_count`. Two planes are real and imaginary parts."""
        image = _orient_randomly(rng, self._draw_colour_image(rng, size, subjects))
        planes = np.zeros((3, size, size), np.float32)
        planes[:plane_count] = image if plane_count == 3 else np.einsum("p,phw->hw", _LUMA_WEIGHTS, image)
        if plane_count == 2:
            phase = draw_log_uniform(rng, 0.05, 2) * draw_smooth_field(rng, size, int(rng.integers(2, 7)))
            phase += draw_log_uniform(rng, 0.01, 0.3) * draw_smooth_field(rng, size, int(rng.integers(8, 48)))
            phase += draw_log_uniform(rng, 0.1, 4) * (image[0] - image[2] + 0.2 * rng.standard_normal() * image[1])
            phase += rng.uniform(0, 2 * np.pi)
            planes[:2] *= np.stack([np.cos(phase), np.sin(phase)])
        return planes

    def draw_adjacent_planes(self, rng: Generator, size: int) -> Array:
        """Return `(3, size, size)` adjacent planes of a volume, or frames of a moving scene."""
        if self.volumes and rng.random() < 0.75:
            return _orient_randomly(rng, self._draw_slab(rng, size))
        scenes = [self.draw_planes(rng, size, 1, CAMERA)[0] for _ in range(2)]
        speed = draw_log_uniform(rng, 0.2, 4)
        flow = np.stack([speed * draw_smooth_field(rng, size, 4) for _ in range(2)], -1)
        grid = np.indices((size, size), np.float32)[::-1].transpose(1, 2, 0)
        frames = []
        for time in (-1, 0, 1):
            positions: Array = grid + time * flow
            frame = cv2.remap(scenes[0], positions, None, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT)
            frames.append(frame + time * draw_log_uniform(rng, 0.01, 0.5) * (scenes[1] - scenes[1].mean()))
        return np.stack(frames)

    def _draw_slab(self, rng: Generator, size: int) -> Array:
        volume = np.moveaxis(self.volumes[int(rng.integers(len(self.volumes)))], rng.integers(3), 2)
        stride = int(rng.choice([1, 1, 1, 1, 2, 3]))
        start = int(rng.uniform(0.12, 0.88) * (volume.shape[2] - 2 * stride))
        slab = _draw_crop(rng, volume[..., start : start + 2 * stride + 1 : stride], size, 1.3)
        if rng.random() < 0.2:  # Sampled more finely along one axis, as time often is.
            slab = cv2.resize(slab[: int(size * rng.uniform(0.2, 0.7))], (size, size), interpolation=cv2.INTER_CUBIC)
        # A real volume is never noiseless, and its own noise is part of what is to be recovered.
        return slab + draw_log_uniform(rng, 0.0005, 0.02) * rng.standard_normal(slab.shape, np.float32)

    def _draw_colour_image(self, rng: Generator, size: int, subjects: Subjects) -> Array:
        kind = np.searchsorted(np.cumsum(subjects[:4]), rng.random())
        if self.scans and kind == 0:
            image = _draw_crop(rng, self.scans[int(rng.integers(len(self.scans)))], size, 1.6)
            return image.clip(0, 1) ** draw_log_uniform(rng, 0.7, 1.6)
        if self.scans and kind == 1:
            return draw_graphic(rng, size)
        if self.scans and kind == 2:
            specimen = draw_stars(rng, size) if rng.random() < 0.12 else draw_specimen(rng, (size, size))
            return specimen[..., None] * rng.uniform(0.4, 1, 3).astype(np.float32)
        if self.volumes and kind == 3:
            return np.repeat(self._draw_slab(rng, size)[..., 1:2], 3, 2)
        photo = self.photos[rng.choice(len(self.photos), p=self._photo_weights)]
        if not self.scans:
            return _draw_crop(rng, photo, size, 1.25)
        image = _draw_crop(rng, photo, size, 2.6)
        if rng.random() < 0.3:
            image = image.clip(0, 1) ** draw_log_uniform(rng, 0.6, 2.2)
        if rng.random() < 0.15:
            image = image[..., rng.permutation(3)]
        if rng.random() < subjects.isolated:
            image = image * draw_support(rng, size)[..., None]
        return image


def _orient_randomly(rng: Generator, image: Array) -> Array:
    """Rotate and mirror a `(size, size, 3)` image, and put its planes first."""
    return np.rot90(image, rng.integers(4))[:: rng.choice([-1, 1])].transpose(2, 0, 1)


def _draw_crop(rng: Generator, image: Array, size: int, max_reduction: float) -> Array:
    side = size if rng.random() < 0.4 else int(size * draw_log_uniform(rng, 0.8, max_reduction))
    side = min(side, *image.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in image.shape[:2])
    crop: Array = image[top : top + side, left : left + side].astype(np.float32)
    crop /= 255 if image.dtype == np.uint8 else 1
    interpolation = cv2.INTER_AREA if side > size and rng.random() < 0.55 else cv2.INTER_CUBIC
    crop = cv2.resize(crop, (size, size), interpolation=interpolation)
    return crop if crop.ndim == 3 else np.repeat(crop[..., None], 3, 2)
