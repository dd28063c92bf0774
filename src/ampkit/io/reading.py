"""Arrays from users' files. Every failure is a `FileError` of one line, with the path and the cause."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ampkit.backend import checks
from ampkit.backend.types import Array, PathName
from ampkit.io import audio, bart, binary, tables, text
from ampkit.io.entries import Entries, Entry, FileArray
from ampkit.io.errors import ContentError, FileError, wrap_file_errors
from ampkit.io.frames import FrameList
from ampkit.io.geometry import ImageStack
from ampkit.io.images import IMAGE_SUFFIXES, Conversion, convert_to_unit_range, list_series, read_frames
from ampkit.io.matlab import list_matlab_entries
from ampkit.io.tables import Layout, TableOptions

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".asc", ".prn")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".xlsm", ".xls", ".ods")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs", ".nx", ".mrd")
CONTAINER_SUFFIXES = (".npz", ".mat", *HDF5_SUFFIXES)
NIFTI_SUFFIXES = (".nii", ".nii.gz")
_NO_OPTIONS = TableOptions()


def _read_nifti(path: Path, lazy: bool) -> FileArray:
    from ampkit.io.nifti import read_nifti

    return read_nifti(path)


_SINGLE_ARRAY_READERS: dict[str, Callable[[Path, bool], FileArray]] = {
    ".npy": binary.read_npy,
    ".mtx": binary.read_matrix_market,
    ".mtx.gz": binary.read_matrix_market,
    ".wav": lambda path, lazy: audio.read_wav(path).samples,
    ".cfl": bart.read_cfl,
    **dict.fromkeys(NIFTI_SUFFIXES, _read_nifti),
}


def get_suffix(path: PathName) -> str:
    """Return the lower-case suffix of `path`. It includes the one before ".gz", as in ".nii.gz"."""
    path = Path(path)
    return ((Path(path.stem).suffix if path.suffix.lower() == ".gz" else "") + path.suffix).lower()


def split_source(source: PathName) -> tuple[Path, str | None]:
    """Split `data.mat:y` into the path and the entry's name, which is None if `source` is only a path."""
    spelling = str(source)
    if not Path(source).exists():
        for index in reversed(range(len(spelling))):
            if spelling[index] == ":" and Path(spelling[:index]).is_file():
                return Path(spelling[:index]), spelling[index + 1 :]
    return Path(source), None


def is_image_source(path: Path) -> bool:
    """Return whether `path` is an image file or a directory."""
    return path.is_dir() or get_suffix(path) in IMAGE_SUFFIXES


class _Table(NamedTuple):
    infer_layout: Callable[[], Layout]
    read: Callable[[Layout], Array]
    is_vector: bool  # Whether one column was selected by name.

    def load(self, lazy: bool) -> Array:
        values = self.read(self.infer_layout())
        return values[:, 0] if self.is_vector else values


def _list_tables(path: Path, name: str | None, options: TableOptions) -> dict[str, _Table]:
    """Return the tables of a text file or workbook that `name` can refer to."""
    if get_suffix(path) in TEXT_SUFFIXES:
        infer_layout = partial(text.infer_text_layout, path, name, options)
        return {name or "table": _Table(infer_layout, partial(text.read_text_table, path), name is not None)}
    from ampkit.io.spreadsheets import iterate_sheet_rows, select_sheets

    sheets, column = select_sheets(path, name)
    return {
        key if column is None else f"{key}/{column}": _Table(
            partial(tables.infer_layout, iterate_sheet_rows(sheet, options.decimal), "", column, options),
            partial(tables.parse_rows, iterate_sheet_rows(sheet, options.decimal)),
            column is not None,
        )
        for key, sheet in sheets.items()
    }


def _read_images(path: Path, frames: FrameList, lazy: bool) -> FileArray:
    stack = read_frames(path, frames, convert_to_unit_range, lazy and len(frames.geometry.axes) == 1)
    is_plain_stack = stack.geometry.axes[1:] == stack.geometry.plane_axes
    return stack.planes if is_plain_stack else stack.to_array()


def read_image_stack(source: PathName, convert: Conversion = convert_to_unit_range) -> ImageStack:
    """Read an image file, a series of one as `FILE:NAME`, or a directory. A large stack stays on disk."""
    path, name = split_source(source)
    with wrap_file_errors(path):
        check_file(path)
        entries = {key: Entry(partial(read_frames, path, frames, convert)) for key, frames in list_series(path).items()}
        stack: ImageStack = _select_entry(path, entries, name, None).load(True)
        return stack


def check_file(path: Path) -> None:
    """Raise `ContentError` unless `path` is a directory or a regular file that is not empty."""
    if not path.is_dir() and not path.is_file():
        raise ContentError("expected a regular file" if path.exists() else "the file does not exist")
    if path.is_file() and path.stat().st_size == 0:
        raise ContentError("the file is empty")


def list_entries(path: Path, name: str | None = None, options: TableOptions = _NO_OPTIONS) -> Entries:
    """List a file without reading anything large. Call this, and each entry's `load`, inside `wrap_file_errors`.

    Only a table uses `name` and `options`.
    """
    check_file(path)
    suffix = get_suffix(path)
    if is_image_source(path):
        return {key: Entry(partial(_read_images, path, frames)) for key, frames in list_series(path).items()}
    if suffix in TABLE_SUFFIXES:
        return {key: Entry(table.load) for key, table in _list_tables(path, name, options).items()}
    if suffix in HDF5_SUFFIXES:
        from ampkit.io.hdf5 import list_hdf5_entries

        return list_hdf5_entries(path)
    if suffix in CONTAINER_SUFFIXES:
        return binary.list_npz_entries(path) if suffix == ".npz" else list_matlab_entries(path)
    if suffix in _SINGLE_ARRAY_READERS or re.search("idx|ubyte", path.name, re.IGNORECASE):
        return {"array": Entry(partial(_SINGLE_ARRAY_READERS.get(suffix, binary.read_idx), path))}
    suffixes = ", ".join([*_SINGLE_ARRAY_READERS, *CONTAINER_SUFFIXES, *TABLE_SUFFIXES, *IMAGE_SUFFIXES])
    raise ContentError(f"unsupported file type {suffix!r}; expected {suffixes}, IDX or a directory of images")


def _select_entry(path: Path, entries: Entries, name: str | None, default: str | None) -> Entry:
    name = name or (default if default in entries else None)
    numeric_names = [key for key, entry in entries.items() if entry.is_numeric]
    listing = ", ".join(numeric_names[:30]) or "none"
    if name is None:
        if len({entries[key].identity or key for key in numeric_names}) > 1:
            raise ContentError(f"found several arrays ({listing}): choose one, as in {path}:{numeric_names[0]}")
        if not entries:
            raise ContentError("found no array of numbers")
        return entries[(numeric_names or list(entries))[0]]
    if name in entries:
        return entries[name]

    def split_name(name: str) -> list[str]:  # MATLAB's run.scans{2}.y is the same as run/scans/2/y.
        return re.findall(r"[^./{}()]+", name.casefold())

    matches = [entry for key, entry in entries.items() if split_name(key) == split_name(name)]
    if len(matches) != 1:
        raise ContentError(f"found no array {name!r}; the arrays are: {listing}")
    return matches[0]


def make_table_options(decimal: str | None, header: bool | None, row_count: int | None = None) -> TableOptions:
    """Validate the user's `decimal` and `header`, as `read_array` takes them."""
    checks.check_choice("decimal", decimal, (".", ",", None))
    checks.check_choice("header", header, (True, False, None))
    return TableOptions(decimal, header, row_count)


def load_array(
    source: PathName, default: str | None = None, lazy: bool = False, options: TableOptions = _NO_OPTIONS
) -> FileArray:
    """Do the work of `read_array`, with validated table options."""
    path, name = split_source(source)
    with wrap_file_errors(path):
        entry_name = None if get_suffix(path) in TABLE_SUFFIXES else name  # A table's listing already selects.
        array = _select_entry(path, list_entries(path, name, options), entry_name, default).load(lazy)
        if 0 in array.shape:
            raise ContentError(f"the array is empty, with shape {array.shape}")
        if array.dtype.kind not in "biufc":
            raise ContentError(f"expected numbers, got {'text' if array.dtype.kind in 'US' else array.dtype}")
        return array


def read_array(
    source: PathName,
    *,
    default: str | None = None,
    lazy: bool = False,
    decimal: str | None = None,
    header: bool | None = None,
) -> FileArray:
    """Read one numeric array, dense or sparse, from a file or a directory of images.

    Args:
        source: The path. Select one of several arrays or columns by name, as in `data.mat:run.y`, `table.csv:y` or
            `book.xlsx:Sheet1/y`.
        default: The name to select, if the file has it and `source` names none.
        lazy: Whether a large array may stay on disk. It then has `shape` and `dtype`, and reads rows when indexed.
        decimal: A table's decimal mark, "." or ",". The other may group thousands. By default it is inferred.
        header: Whether a table's first row of numbers, such as 0, 1, 2, is a header. By default it is inferred.

    Returns:
        The array in its stored shape. A table is (rows, columns), and a named column (rows,). An image is
        (height, width) or (height, width, channels), with the axes of a stack or hyperstack in front.

    Raises:
        ValueError: If the file is missing, damaged, ambiguous or too large. The message names it and the cause.
    """
    return load_array(source, default, lazy, make_table_options(decimal, header))


def list_arrays(
    source: PathName, decimal: str | None = None, header: bool | None = None
) -> dict[str, FileArray | FileError]:
    """Return every entry of a file by name: its array, lazy if large, or the error that says why it is unreadable.

    Raises:
        ValueError: If the file as a whole is unreadable.
    """
    path, name = split_source(source)
    options = make_table_options(decimal, header)
    if name is not None:
        return {name: load_array(source, None, True, options)}
    with wrap_file_errors(path):
        entries = list_entries(path, None, options)
    arrays = {}
    for key, entry in entries.items():
        try:
            with wrap_file_errors(path):
                arrays[key] = entry.load(True)
        except FileError as error:
            if len(entries) == 1 and entry.is_numeric:
                raise
            arrays[key] = FileError(*error.args)  # Its traceback would keep the file open.
    return arrays


def read_column_names(source: PathName, decimal: str | None = None, header: bool | None = None) -> list[str] | None:
    """Return the names of the columns that `read_array` reads from a table, or None if there are none."""
    path, name = split_source(source)
    if get_suffix(path) not in TABLE_SUFFIXES:
        return None
    options = make_table_options(decimal, header)
    # An ambiguous header is a row of numbers, which names nothing. Reading the values reports any other fault.
    with wrap_file_errors(path), suppress(ContentError):
        table, *_ = _list_tables(path, name, options).values()
        return table.infer_layout().names
    return None
