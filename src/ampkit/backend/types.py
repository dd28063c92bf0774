"""Type aliases shared across the package."""

from os import PathLike
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
PathName = str | PathLike[str]
# Arrays by name, as a file stores them.
NamedArrays = dict[str, Array]
