"""The point spread function of an aberration-free fluorescence microscope."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import numpy as np
from scipy import interpolate, special

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape

MODALITIES = ("widefield", "confocal")

_AIRY_DIAMETER = 1.22  # In units of wavelength / numerical aperture, as are the next two.
_RADIAL_STEP = 1 / 12
_MIN_PIXEL_SIDE, _MAX_PIXEL_SIDE = 0.005, 20.0  # Outside these, `voxel_size` and `wavelength` are in different units.
_MAX_RADIUS = 150.0  # An Airy pattern has 0.07% of its light beyond this. The cost grows with its square.
_PINHOLE_NODE_COUNT = 96


def compute_psf(
    shape: Shape,
    voxel_size: float | Sequence[float],
    numerical_aperture: float,
    wavelength: float,
    refractive_index: float,
    *,
    modality: str = "widefield",
    excitation_wavelength: float | None = None,
    pinhole: float = 1.0,
) -> Array:
    """Compute a microscope's PSF for unpolarised light, by the vectorial theory of Richards and Wolf (1959).

    The sample has the refractive index of the immersion medium. Pixels too large to sample the PSF are integrated.

    Args:
        shape: `(depth, height, width)`, or `(height, width)` for the focal plane.
        voxel_size: One length, or one for each axis, in the unit of `wavelength`.
        numerical_aperture: That of the objective.
        wavelength: The emission wavelength in vacuum.
        refractive_index: That of the immersion medium.
        modality: "widefield" or "confocal".
        excitation_wavelength: For a confocal microscope. By default, `wavelength`.
        pinhole: The diameter of the confocal pinhole, in Airy units of `1.22 * wavelength / numerical_aperture`.

    Returns:
        An array of `shape` with a sum of one, whose focus is at `shape // 2`.

    Raises:
        ValueError: If `numerical_aperture` is not below `refractive_index`, or the lengths are in different units.
    """
    shape = checks.check_shape("shape", shape)
    checks.check_choice("modality", modality, MODALITIES)
    aperture = checks.check_number("numerical_aperture", numerical_aperture, 0, ends="()")
    wavelength = checks.check_number("wavelength", wavelength, 0, ends="()")
    excitation = wavelength if excitation_wavelength is None else excitation_wavelength
    excitation = checks.check_number("excitation_wavelength", excitation, wavelength / 3, 3 * wavelength)
    pinhole_radius = checks.check_number("pinhole", pinhole, 0, 20) * _AIRY_DIAMETER / 2
    if aperture >= checks.check_number("refractive_index", refractive_index, 1):
        raise ValueError(f"numerical_aperture must be below refractive_index={refractive_index}, got {aperture}")
    spacing = _check_spacing(voxel_size, shape, wavelength / aperture)
    is_confocal = modality == "confocal"
    scale = wavelength / excitation if is_confocal else 0.0
    # Samples sum to the integral if their rate exceeds the bandwidth, which is 2 for each pass through the objective.
    oversampling = np.ceil(spacing[-2:] * 2 * (1 + scale)).astype(int)
    offsets = [abs(np.arange(length) - length // 2) for length in shape]
    rows, columns = (
        step * (np.arange(indices.max() + 1)[:, None] + (np.arange(count) + 0.5) / count - 0.5)
        for indices, step, count in zip(offsets[-2:], spacing[-2:], oversampling, strict=True)
    )
    depths = spacing[0] * np.arange(offsets[0].max() + 1) if len(shape) == 3 else np.zeros(1)
    sine = aperture / refractive_index
    # Out of focus, the light fills the cone of the aperture.
    max_radius = min(np.hypot(rows.max(), columns.max()), _MAX_RADIUS + depths[-1] * np.tan(np.arcsin(sine)))
    radii = np.arange(0, max_radius + pinhole_radius + 4 * _RADIAL_STEP, _RADIAL_STEP / (1 + scale))
    profiles = _compute_intensity(radii, depths, sine)
    if is_confocal:
        detection = _integrate_over_pinhole(radii, profiles, pinhole_radius)
        profiles = detection * _compute_intensity(scale * radii, scale * depths, sine)
    quadrant = np.zeros((len(depths), len(rows), len(columns)))
    spline = _build_radial_spline(radii, profiles)
    for row, row_samples in enumerate(rows):
        distances = np.hypot(row_samples[:, None, None], columns.T)
        quadrant[:, row] = (spline(distances.clip(0, max_radius)) * (distances <= max_radius)).mean((1, 2))
    psf = (quadrant if len(shape) == 3 else quadrant[0])[np.ix_(*offsets)].clip(0)
    return psf / psf.sum()


def _check_spacing(voxel_size: Any, shape: Shape, unit: float) -> Array:
    """The side of a voxel on each axis, in `unit`s."""
    if len(shape) not in (2, 3):
        raise ValueError(f"shape must be (height, width) or (depth, height, width), got {shape}")
    sides = checks.check_array("voxel_size", voxel_size)
    if sides.shape not in ((), (len(shape),)) or np.iscomplexobj(sides) or (sides <= 0).any():
        raise ValueError(f"voxel_size must be one positive length, or one for each axis of {shape}, got {voxel_size}")
    spacing: Array = np.broadcast_to(sides.astype(float) / unit, len(shape))
    if spacing.min() < _MIN_PIXEL_SIDE or spacing[-2:].max() > _MAX_PIXEL_SIDE:
        raise ValueError(
            f"voxel_size and wavelength must be in the same unit, got voxel_size={voxel_size} "
            f"and a resolution of {_AIRY_DIAMETER / 2 * unit:.3g}"
        )
    return spacing


def _compute_intensity(radii: Array, depths: Array, sine: float) -> Array:
    """|I₀|² + 2 |I₁|² + |I₂|² as `(depths, radii)`. Lengths are in units of wavelength / numerical aperture."""
    wavenumber = 2 * np.pi / sine
    max_angle = np.arcsin(sine)
    max_phase = wavenumber * (radii[-1] * sine + depths[-1] * (1 - np.cos(max_angle)))
    nodes, weights = special.roots_legendre(ceil(max_phase / 2) + 24)
    angles = max_angle * (nodes + 1) / 2
    sines = np.sin(angles)
    cosines = np.cos(angles)
    pupil = weights * np.sqrt(cosines) * sines * np.exp(1j * wavenumber * np.outer(depths, cosines))
    arguments = wavenumber * np.outer(sines, radii).clip(1e-9)
    zeroth = special.j0(arguments)
    first = special.j1(arguments)
    terms = (1 + cosines, zeroth), (2**0.5 * sines, first), (1 - cosines, 2 * first / arguments - zeroth)
    return np.sum([abs((pupil * factors) @ bessel) ** 2 for factors, bessel in terms], axis=0)


def _build_radial_spline(radii: Array, profiles: Array) -> Callable[[Array], Array]:
    """Interpolate `(depths, radii)` profiles, which are even functions of the radius."""
    flat_start = (1, np.zeros(len(profiles)))
    spline: Callable[[Array], Array] = interpolate.CubicSpline(radii, profiles, 1, (flat_start, "not-a-knot"))
    return spline


def _integrate_over_pinhole(radii: Array, profiles: Array, pinhole_radius: float) -> Array:
    """Convolve radial profiles with a disc, by summing over rings the arc of each that lies inside the disc."""
    if pinhole_radius == 0:
        return profiles
    spline = _build_radial_spline(radii, profiles)
    inner = np.maximum(radii - pinhole_radius, 0)
    widths = radii + pinhole_radius - inner
    total = np.zeros_like(profiles)
    for fraction in (np.arange(_PINHOLE_NODE_COUNT) + 0.5) / _PINHOLE_NODE_COUNT:
        rings = inner + fraction * widths
        cosines = (rings**2 + radii**2 - pinhole_radius**2) / np.maximum(2 * rings * radii, 1e-30)
        total += spline(np.minimum(rings, radii[-1])) * widths * rings * np.arccos(cosines.clip(-1, 1))
    return total
