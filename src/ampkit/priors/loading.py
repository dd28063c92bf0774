"""Reading saved and shipped priors."""

from functools import cache
from pathlib import Path

import numpy as np

from ampkit import priors
from ampkit.backend.catalog import SHIPPED_PRIORS
from ampkit.backend.types import PathName
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.tensors import read_tensors
from ampkit.priors.base import LearnedPrior, Prior


def load_prior(name: PathName) -> Prior:
    """Load a prior. No code in the file is ever run.

    Args:
        name: The name of a shipped prior, or the path of a saved one.

    Raises:
        FileNotFoundError: If `name` is neither.
        ValueError: If the file is damaged, is not a prior, or comes from a newer release.
        ImportError: If the prior is a network and PyTorch is not installed.
    """
    if name in SHIPPED_PRIORS:
        return _load_shipped_prior(str(name))
    if not Path(name).exists():
        raise FileNotFoundError(f"{name} is neither a file nor a shipped prior ({', '.join(SHIPPED_PRIORS)})")
    return _read_prior(name)


@cache
def _load_shipped_prior(name: str) -> Prior:
    return _read_prior(Path(__file__).with_name("shipped") / f"{name}.safetensors")


def _read_prior(path: PathName) -> Prior:
    header, arrays = read_tensors(path, "prior")
    if header.get("family") == "Neural":
        priors.Neural()  # A missing PyTorch is an ImportError, not a damaged file.
    with wrap_file_errors(path, "not an ampkit prior"):
        if header["family"] not in priors.__all__:
            raise ContentError(f"unknown prior family {header['family']!r}")
        settings = {
            name: tuple(value) if isinstance(value, list) else value for name, value in header["settings"].items()
        }
        prior: Prior = getattr(priors, header["family"])(**settings)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ContentError("an array of the prior contains NaN or infinity")
        return prior.restore(header["facts"], arrays) if isinstance(prior, LearnedPrior) else prior
