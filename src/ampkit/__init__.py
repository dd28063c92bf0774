"""Recover signals from few measurements, with error bars, by approximate message passing."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `ampkit --help` imports neither Numba nor SciPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("sklearn")  # `from ampkit import *` must work without that extra.
