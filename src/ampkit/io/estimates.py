"""Estimates in the formats of other programs: spreadsheets, images, BART and NIfTI."""

import csv
import gzip
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import repeat
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.types import Array, PathName, Shape
from ampkit.io.atomic import atomic_write
from ampkit.io.binary import CFL_DTYPE
from ampkit.io.images import narrow_precision, write_image
from ampkit.io.reading import get_suffix
from ampkit.io.writing import ChunkedArray, as_chunked_array, check_output

_IMAGE_SUFFIXES = (".png", ".tif", ".tiff")
ESTIMATE_SUFFIXES = (".csv", *_IMAGE_SUFFIXES, ".cfl", ".nii", ".nii.gz")
MAX_IMAGE_COUNT = 100_000
_MAX_NIFTI1_LENGTH = 32767
# An estimate of an image in [0, 1] overshoots that range. An overshoot below both limits is estimation error, which
# PNG output clips and counts. Lower limits would rescale, and so discolor, more photographs.
_MAX_OVERSHOOT_STDS, _MAX_OVERSHOOT = 6.0, 0.25


def _append_to_stem(path: Path, text: str) -> Path:
    suffix_length = len(get_suffix(path))
    return path.with_name(path.name[:-suffix_length] + text + path.name[-suffix_length:])


def _list_output_paths(path: Path, count: int, is_complex: bool) -> list[Path]:
    """Return the files that stand for the output `path`, in the order in which its writer takes them."""
    suffix = get_suffix(path)
    if suffix in _IMAGE_SUFFIXES:
        numbers = [f"-{index:0{len(str(count - 1))}}" for index in range(count)] if count > 1 else [""]
        return [_append_to_stem(path, number + part) for number in numbers for part in ["", "-phase"][: 1 + is_complex]]
    paths = [path] if suffix == ".csv" else [path, _append_to_stem(path, "-std")]
    return paths + [path.with_suffix(".HDR" if path.suffix.isupper() else ".hdr") for path in paths if suffix == ".cfl"]


def check_estimate_output(
    path: PathName, count: int, shape: Shape, is_complex: bool, inputs: Iterable[PathName] = ()
) -> None:
    """Check before any work that `write_estimates` can store `count` signals of `shape` at `path`.

    Raises:
        ValueError: If the format cannot hold the signals, or one of its files would replace one of `inputs`.
        OSError: If `path` is not writable.
    """
    sources = [Path(source).resolve() for source in inputs]
    check_output(path, ESTIMATE_SUFFIXES, sources)
    if get_suffix(path) in _IMAGE_SUFFIXES:
        if len(shape) != 2 and shape[2:] != (3,):
            raise ValueError(f"cannot write {path}: signals of shape {shape} are not images; give their --shape")
        if count > MAX_IMAGE_COUNT:
            raise ValueError(f"cannot write {path}: {count:,} signals exceed the limit of {MAX_IMAGE_COUNT:,} images")
    for target in _list_output_paths(Path(path), count, is_complex):
        if target.exists() and target.resolve() in sources:
            raise ValueError(f"cannot write {path}: its file {target.name} is an input of this command")


def _iterate_signals(array: ChunkedArray, transform: Callable[[Array], Array] = np.asarray) -> Iterator[Array]:
    return (signal for chunk in array.iterate_chunks() for signal in transform(chunk))


def _escape_text(name: str) -> str:
    """Prefix an apostrophe wherever a spreadsheet would see a formula, a number or a date, whatever its separator."""
    name = re.sub(r"(?<=[;\t\r\n])(?=[\s\"]*[=+@-])", "'", name)
    return name if name[:1].isalpha() else f"'{name}"


def _write_csv(
    path: Path,
    mean: ChunkedArray,
    variance: ChunkedArray,
    status: ChunkedArray | None,
    signal_names: Sequence[str] | None,
    entry_names: Sequence[str] | None,
) -> None:
    signal_labels = list(map(_escape_text, signal_names or ())) or range(mean.shape[0])
    entry_labels = list(map(_escape_text, entry_names or ())) or range(prod(mean.shape[1:]))
    parts = {"mean_real": np.real, "mean_imag": np.imag} if mean.dtype.kind == "c" else {"mean": np.real}
    statuses = repeat("", mean.shape[0]) if status is None else _iterate_signals(status)
    signals = zip(signal_labels, _iterate_signals(mean), _iterate_signals(variance, np.sqrt), statuses, strict=True)
    # Excel needs a byte-order mark to recognize UTF-8, and some other programs stumble over one.
    is_ascii = all(map(str.isascii, [*(signal_names or ()), *(entry_names or ())]))
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["signal", "entry", *parts, "std", "status"])
        for label, values, stds, signal_status in signals:
            columns = [*(part(values).ravel() for part in parts.values()), stds.ravel()]
            writer.writerows((label, *row, signal_status) for row in zip(entry_labels, *columns, strict=True))


def _select_png_range(mean: ChunkedArray, variance: ChunkedArray) -> tuple[tuple[float, float], int]:
    """Return the values that map to black and white, and the number of values outside them.

    The range is [0, 1] if the images lie in it to within their error bars and use at least half of the PNG's bits.
    """
    level_count = 1 << (16 if len(mean.shape) == 3 else 8)
    low, high, clipped_count, fits_unit_range = np.inf, -np.inf, 0, True
    images = _iterate_signals(mean, np.abs if mean.dtype.kind == "c" else np.asarray)
    for image, stds in zip(images, _iterate_signals(variance, np.sqrt), strict=True):
        if not np.isfinite(image).all():
            raise ValueError("PNG cannot store an estimate that has NaN or infinite values: write .tif or .npz")
        low, high = min(low, float(image.min())), max(high, float(image.max()))
        overshoot = np.abs(image - image.clip(0, 1)) - 0.5 / level_count
        clipped_count += int(np.count_nonzero(overshoot > 0))
        fits_unit_range &= not np.any(overshoot > np.fmin(_MAX_OVERSHOOT_STDS * stds, _MAX_OVERSHOOT))
    if low == high:
        low, high = min(low, 0.0), max(high, 0.0)
    if low == high or (fits_unit_range and high - low >= level_count**-0.5):
        return (0.0, 1.0), clipped_count
    return (low, high), 0


def _write_images(paths: list[Path], mean: ChunkedArray, value_range: tuple[float, float]) -> None:
    targets = iter(paths)
    for image in _iterate_signals(mean):
        is_complex = np.iscomplexobj(image)
        parts = (
            [(np.abs(image), value_range), (np.angle(image), (-np.pi, np.pi))] if is_complex else [(image, value_range)]
        )
        for values, part_range in parts:
            with atomic_write(next(targets)) as temporary:
                write_image(temporary, values, part_range)


def _write_volume(path: Path, suffix: str, shape: Shape, signals: Callable[[], Iterator[Array]]) -> None:
    """Write column-major values, after a NIfTI header unless `suffix` is ".cfl"."""
    dtype = np.result_type(*{narrow_precision(signal).dtype for signal in signals()})
    if suffix == ".cfl" and dtype not in (np.float32, np.complex64):
        raise ValueError(".cfl is single precision, in which these values overflow or underflow: write .nii or .npz")
    with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw) if suffix == ".nii.gz" else nullcontext(raw) as file:
        if suffix != ".cfl":
            import nibabel

            header_class: Any = nibabel.Nifti1Header if max(shape) <= _MAX_NIFTI1_LENGTH else nibabel.Nifti2Header
            header = header_class()
            header.set_data_shape(shape)
            header.set_data_dtype(dtype)
            header.write_to(file)
        for signal in signals():
            file.write(signal.astype(CFL_DTYPE if suffix == ".cfl" else dtype).tobytes("F"))


def write_estimates(
    path: PathName,
    mean: Array | ChunkedArray,
    variance: Array | ChunkedArray,
    *,
    status: Array | ChunkedArray | None = None,
    signal_names: Sequence[str] | None = None,
    entry_names: Sequence[str] | None = None,
) -> dict[str, object]:
    """Write estimates in the format that the suffix of `path`, one of `ESTIMATE_SUFFIXES`, selects.

    Args:
        path: The output. Some formats add files beside it; `docs/formats.md` lists them.
        mean: (signals, *shape) estimates.
        variance: Their variances, of the same shape.
        status: (signals,) strings, for .csv.
        signal_names: One name for each signal, for .csv.
        entry_names: One name for each entry of a signal, for .csv.

    Returns:
        The "files" written. For PNG, also the "value_range" from black to white, and the count of
        "png_clipped_values", which lie outside it by less than their estimation error.

    Raises:
        ValueError: If the format cannot hold the values.
        OSError: If a file is not writable.
    """
    means, variances = as_chunked_array(mean), as_chunked_array(variance)
    (count, *shape), suffix, is_complex = means.shape, get_suffix(path), means.dtype.kind == "c"
    check_estimate_output(path, count, tuple(shape), is_complex)
    paths = _list_output_paths(Path(path), count, is_complex)
    if suffix in _IMAGE_SUFFIXES:
        value_range, clipped_count = _select_png_range(means, variances) if suffix == ".png" else ((0.0, 1.0), 0)
        _write_images(paths, means, value_range)
        png_report = {"value_range": value_range, "png_clipped_values": clipped_count} if suffix == ".png" else {}
        return {"files": paths, **png_report}
    with ExitStack() as stack:  # No file is replaced unless all of them are complete.
        temporaries = [stack.enter_context(atomic_write(target)) for target in paths]
        if suffix == ".csv":
            statuses = None if status is None else as_chunked_array(status)
            _write_csv(temporaries[0], means, variances, statuses, signal_names, entry_names)
        else:
            volume_shape = (*shape, count) if count > 1 else tuple(shape)
            _write_volume(temporaries[0], suffix, volume_shape, lambda: _iterate_signals(means))
            _write_volume(temporaries[1], suffix, volume_shape, lambda: _iterate_signals(variances, np.sqrt))
            for header in temporaries[2:]:
                header.write_text(f"# Dimensions\n{' '.join(map(str, volume_shape))}\n")
    return {"files": paths}
