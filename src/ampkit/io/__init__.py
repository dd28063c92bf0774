"""Reading and writing files."""

from ampkit.io.reading import read_array
from ampkit.io.records import read_operator
from ampkit.io.writing import write_arrays

__all__ = ["read_array", "read_operator", "write_arrays"]
