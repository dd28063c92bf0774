"""Estimates in the formats of other programs: spreadsheets, images, BART and NIfTI."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import repeat
from math import prod
from pathlib import Path

import numpy as np

from ampkit.backend.types import Array, PathName, Shape
from ampkit.io import bart
from ampkit.io.atomic import atomic_write
from ampkit.io.chunked import ChunkedArray, LabeledArray, as_chunked_array
from ampkit.io.geometry import UNDECLARED_AXES, Geometry
from ampkit.io.image_files import OUTPUT_IMAGE_SUFFIXES, list_image_paths, select_single_precision, write_images
from ampkit.io.reading import NIFTI_SUFFIXES, get_suffix
from ampkit.io.writing import check_output

ESTIMATE_SUFFIXES = (".csv", *OUTPUT_IMAGE_SUFFIXES, ".cfl", *NIFTI_SUFFIXES)


def _list_output_paths(path: Path, geometry: Geometry, is_complex: bool) -> list[Path]:
    """Return the files that stand for the output `path`, in the order in which its writer takes them."""
    suffix = get_suffix(path)
    if suffix in OUTPUT_IMAGE_SUFFIXES:
        return list_image_paths(path, geometry, is_complex)
    std_path = path.with_name(f"{path.name[: -len(suffix)]}-std{path.name[-len(suffix) :]}")
    paths = [path] if suffix == ".csv" else [path, std_path]
    return paths + [bart.get_header_path(path) for path in paths if suffix == ".cfl"]


def label_signals(path: PathName, count: int, shape: Shape) -> tuple[str, Geometry]:
    """Return the axes of `(count, *shape)` signals that have no geometry, and the geometry to write them with."""
    if get_suffix(path) in OUTPUT_IMAGE_SUFFIXES:
        if len(shape) != 2 and shape[2:] != (3,):
            raise ValueError(f"cannot write {path}: signals of shape {shape} are not images; give their --shape")
        axes = "QYXS"[: 1 + len(shape)]
        return axes, Geometry(axes, (count, *shape))
    stored_axes = ("YXZ" + UNDECLARED_AXES)[: 1 + len(shape)]  # The signals lie along the last dimension.
    axis_count = len(shape) + (count > 1)
    return stored_axes[-1] + stored_axes[:-1], Geometry(
        stored_axes[:axis_count][::-1], (*shape, count)[:axis_count][::-1]
    )


def check_estimate_output(
    path: PathName, geometry: Geometry, is_complex: bool, inputs: Iterable[PathName] = ()
) -> None:
    """Check before any work that estimates with `geometry` can be stored at `path`.

    Raises:
        ValueError: If the format cannot hold them, or one of its files would replace one of `inputs`.
        OSError: If `path` is not writable.
    """
    sources = [Path(source).resolve() for source in inputs]
    check_output(path, ESTIMATE_SUFFIXES, sources)
    for target in _list_output_paths(Path(path), geometry, is_complex):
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


def _write_volumes(path: Path, mean: LabeledArray, variance: LabeledArray, geometry: Geometry) -> list[Path]:
    """Write the means and the standard deviations as BART or NIfTI files, and return those."""
    suffix = get_suffix(path)
    paths = _list_output_paths(path, geometry, False)
    with ExitStack() as stack:  # No file is replaced unless all of them are complete.
        temporaries = [stack.enter_context(atomic_write(target)) for target in paths]
        for index, array in enumerate([mean, variance.map_values(np.sqrt)]):
            dtype = select_single_precision(array.values.iterate_chunks(), array.values.dtype)
            if suffix != ".cfl":
                from ampkit.io.nifti import order_nifti_axes, write_nifti

                blocks = array.transpose(order_nifti_axes(geometry)[::-1], path.parent).iterate_chunks()
                write_nifti(temporaries[index], blocks, geometry, dtype, suffix.endswith(".gz"))
            elif dtype in (np.float32, np.complex64):
                blocks = array.transpose("".join(bart.order_bart_axes(geometry))[::-1], path.parent).iterate_chunks()
                bart.write_cfl(temporaries[index], temporaries[index + 2], blocks, geometry)
            else:
                raise ValueError(
                    ".cfl is single precision, in which these values overflow or underflow: write .nii or .npz"
                )
    return paths


def write_labeled_estimates(
    path: Path, mean: LabeledArray, variance: LabeledArray, geometry: Geometry, inputs: Iterable[Path] = ()
) -> dict[str, object]:
    """Write estimates as images, BART or NIfTI with their `geometry`. The rest is as in `write_estimates`."""
    if get_suffix(path) in OUTPUT_IMAGE_SUFFIXES:
        return write_images(path, mean, variance, geometry, inputs)
    return {"files": _write_volumes(path, mean, variance, geometry)}


def write_estimates(
    path: PathName,
    mean: Array | ChunkedArray,
    variance: Array | ChunkedArray,
    *,
    status: Array | ChunkedArray | None = None,
    signal_names: Sequence[str] | None = None,
    entry_names: Sequence[str] | None = None,
    inputs: Iterable[Path] = (),
) -> dict[str, object]:
    """Write estimates in the format that the suffix of `path`, one of `ESTIMATE_SUFFIXES`, selects.

    Args:
        path: The output. Some formats add files beside it; `docs/formats.md` lists them.
        mean: (signals, *shape) estimates.
        variance: Their variances, of the same shape.
        status: (signals,) strings, for .csv.
        signal_names: One name for each signal, for .csv.
        entry_names: One name for each entry of a signal, for .csv.
        inputs: The files that the job reads, which are never taken for an earlier run's output.

    Returns:
        The "files" written. For PNG, also the "value_range" from black to white, and the count of
        "png_clipped_values", which lie outside it by less than their estimation error.

    Raises:
        ValueError: If the format cannot hold the values.
        OSError: If a file is not writable.
    """
    means = as_chunked_array(mean)
    variances = as_chunked_array(variance)
    axes, geometry = label_signals(path, means.shape[0], means.shape[1:])
    check_estimate_output(path, geometry, means.dtype.kind == "c")
    if get_suffix(path) != ".csv":
        arrays = [LabeledArray(values, axes, len(axes) - 1) for values in (means, variances)]
        return write_labeled_estimates(Path(path), arrays[0], arrays[1], geometry, inputs)
    with atomic_write(path) as temporary:
        statuses = None if status is None else as_chunked_array(status)
        _write_csv(temporary, means, variances, statuses, signal_names, entry_names)
    return {"files": [Path(path)]}
