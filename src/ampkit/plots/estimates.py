"""Pictures of estimates with their error bars."""

from collections.abc import Mapping, Sequence
from math import ceil, prod

import numpy as np
from matplotlib.figure import Figure

from ampkit.backend.types import Array, Shape
from ampkit.plots.canvas import grid, show_image, to_real

_MAX_IMAGE_COUNT = 10
_MAX_CURVE_COUNT = 4
_MAX_COLUMN_COUNT = 5
_OUTLIER_FRACTION = 0.001  # Saturated at each end of a colour map, so that a few pixels do not set the contrast.
_PANEL_INCHES = 3.6
_SECTION_AXES = {"one plane": (1, 2), "one row of each plane": (0, 2), "one column of each plane": (0, 1)}


def recoveries(
    estimates: dict[str, tuple[Array, Array]], truth: Array | None = None, channel_axis: int | None = None
) -> Figure:
    """Draw the first signals of a batch with their error bars: up to ten images, or up to four curves.

    Args:
        estimates: A `(mean, variance)` pair for each label, each of shape `(batch, *signal_shape)`.
        truth: The true signals, of the same shape.
        channel_axis: The axis of `signal_shape` that has the three colours.
    """
    first_mean = next(iter(estimates.values()))[0][:_MAX_IMAGE_COUNT]
    count = len(first_mean)
    signal_shape = first_mean.shape[1:]
    colour_axis = channel_axis % 3 + 1 if channel_axis is not None and len(signal_shape) == 3 else None
    if len(signal_shape) != 2 and (colour_axis is None or first_mean.shape[colour_axis] != 3):
        return _draw_curves(estimates, truth)
    reference = to_real(first_mean if truth is None else truth[:count])
    limits = float(reference.min()), float(reference.max())
    panels = [] if truth is None else [("truth", truth[:count], False)]
    for label, (mean, variance) in estimates.items():
        std = np.sqrt(variance[:count] if colour_axis is None else variance[:count].mean(colour_axis))
        panels += [(label, mean[:count], False), ("error bar", std, True)]
    std_limits = 0, max(_compute_limits(images)[1] for _, images, is_std in panels if is_std)
    inches = float(np.clip(max(signal_shape) / 100, 1.15 if count > 3 else 2.2, 12 / max(count, 3)))
    figure, axes = grid(len(panels), count, inches + 0.9 / count, inches)
    for row, (label, images, is_std) in zip(axes, panels, strict=True):
        images = images if is_std or colour_axis is None else np.moveaxis(images, colour_axis, -1)
        for cell, image in zip(row, images, strict=True):
            drawn = show_image(cell, image, "", std_limits if is_std else limits, "magma" if is_std else "gray")
        row[0].set_ylabel(label, fontsize=9, parse_math=False)
        if is_std:
            figure.colorbar(drawn, ax=list(row), aspect=8, pad=0.01)
    return figure


def draw_reconstruction(
    images: dict[str, Array], variance: Array | None, limits: tuple[float, float] | None = None
) -> Figure:
    """Draw images side by side, followed by the standard deviation of the last one.

    Args:
        images: A `(height, width)` or `(height, width, 3)` image for each title. Complex ones are drawn by magnitude.
        variance: The variance of the last image, in its shape, or None to draw no standard deviation.
        limits: The values of black and white. By default, each image has its own.
    """
    panel_count = len(images) + (variance is not None)
    row_count = ceil(panel_count / _MAX_COLUMN_COUNT)
    last_shape = list(images.values())[-1].shape
    height = _PANEL_INCHES * float(np.clip(last_shape[0] / last_shape[1], 0.4, 1.6)) + 0.25
    figure, axes = grid(row_count, ceil(panel_count / row_count), _PANEL_INCHES + 0.25, height)
    for cell in axes.flat:
        cell.set_axis_off()
    for cell, (title, image) in zip(axes.flat, images.items(), strict=False):
        show_image(cell, image, title, limits or _compute_limits(to_real(image)))
        if not 0.2 < image.shape[0] / image.shape[1] < 5:  # A sinogram of few views would be a thin strip.
            cell.set(aspect="auto", box_aspect=1)
    if variance is None:
        return figure
    std = _compute_std(variance)
    drawn = show_image(axes.flat[len(images)], std, "standard deviation", (0, _compute_limits(std)[1]), "magma")
    figure.colorbar(drawn, shrink=0.8)
    return figure


def draw_sections(
    volumes: Mapping[str, Sequence[Array]],
    variances: Sequence[Array],
    voxel_size: Sequence[float] | None = None,
) -> Figure:
    """Draw three orthogonal sections of each volume in a row, followed by the standard deviations of the last one.

    Args:
        volumes: For each title, the sections across the three axes, such as `volume[k]`, `volume[:, j]` and
            `volume[:, :, i]`. They may have colour last.
        variances: The variances of the last volume's sections.
        voxel_size: The step along each axis, which sets the sections' proportions. By default, voxels are cubic.
    """
    steps = voxel_size or (1, 1, 1)
    rows = {**volumes, "standard deviation": [_compute_std(variance) for variance in variances]}
    figure, cells = grid(len(rows), 3, _PANEL_INCHES, 0.8 * _PANEL_INCHES)
    for row, (title, sections) in zip(cells, rows.items(), strict=True):
        is_std = title not in volumes
        low, high = _compute_limits(np.concatenate([to_real(section).ravel() for section in sections]))
        for cell, section, (name, (first, second)) in zip(row, sections, _SECTION_AXES.items(), strict=True):
            label = name if cell.get_subplotspec().is_first_row() else ""
            drawn = show_image(cell, section, label, (0 if is_std else low, high), "magma" if is_std else "gray")
            proportion = section.shape[0] * steps[first] / (section.shape[1] * steps[second])
            cell.set(aspect="auto", box_aspect=float(np.clip(proportion, 0.2, 5)))  # Few planes would be a thin strip.
        row[0].set_ylabel(title, fontsize=9, parse_math=False)
        figure.colorbar(drawn, ax=list(row), shrink=0.8)
    return figure


def _compute_std(variance: Array) -> Array:
    return np.sqrt(np.atleast_3d(variance).mean(2))


def compute_zero_filled(kspace: Array, coordinates: Array | None = None, shape: Shape = ()) -> Array:
    """Return the root sum of squares of the coil images, with unsampled k-space set to zero.

    Args:
        kspace: Centred `(coils, height, width)` k-space or, with `coordinates`, `(coils, samples)`.
        coordinates: `(samples, 2)` positions in cycles per pixel. Samples are averaged into their nearest grid cells.
        shape: The grid's shape, with `coordinates`.
    """
    if coordinates is not None:
        cells = np.ravel_multi_index(tuple(np.rint(coordinates * shape).astype(int).T), shape, mode="wrap")
        sums = np.zeros((len(kspace), prod(shape)), complex)
        np.add.at(sums.T, cells, kspace.T)
        kspace = (sums / np.bincount(cells, minlength=prod(shape)).clip(1)).reshape(-1, *shape)
    return np.fft.fftshift(np.linalg.norm(np.fft.ifft2(kspace, norm="ortho"), axis=0))


def _compute_limits(values: Array) -> tuple[float, float]:
    finite = values[np.isfinite(values)].astype(float)
    low, high = np.quantile(finite, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]) if finite.size else (0, 1)
    return float(low), float(high)


def _draw_curves(estimates: dict[str, tuple[Array, Array]], truth: Array | None) -> Figure:
    figure, axes = grid(min(_MAX_CURVE_COUNT, len(next(iter(estimates.values()))[0])), 1, 9, 2.4)
    for index, cell in enumerate(axes[:, 0]):
        for label, (mean, variance) in estimates.items():
            center = to_real(mean[index]).ravel()
            margin = 2 * np.sqrt(variance[index]).ravel()
            cell.plot(center, linewidth=1, label=f"{label} ± 2 standard deviations".replace("$", r"\$"))
            positions = np.arange(len(center))
            cell.fill_between(positions, center - margin, center + margin, alpha=0.3, linewidth=0, rasterized=True)
        if truth is not None:
            cell.plot(to_real(truth[index]).ravel(), "k:", linewidth=1, label="truth")
    axes[0, 0].legend(loc="upper right", fontsize=8)
    axes[-1, 0].set_xlabel("entry")
    return figure
