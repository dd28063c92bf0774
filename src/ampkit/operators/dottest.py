"""The dot test, which checks an operator's adjoint."""

from typing import Any

import numpy as np

from ampkit.backend.arrays import create_probe_rng, draw_gaussian_noise, get_float_dtype
from ampkit.operators.external import as_operator


def dot_test(A: Any, tolerance: float = 1e-4, seed: int = 0) -> float:
    """Return the difference between ⟨A x, y⟩ and ⟨x, Aᴴ y⟩ for random x and y, relative to their typical magnitude.

    The vectors are complex wherever `A` allows, so a missing conjugate shows. With a real signal, real parts are
    compared.

    Args:
        A: Anything that `as_operator` takes.
        tolerance: The largest relative difference that passes.
        seed: Seeds x and y.

    Raises:
        ValueError: If the difference exceeds `tolerance`, or a product is not finite.
    """
    operator, rng = as_operator(A), create_probe_rng(seed)
    is_real = operator.complex_signal is False
    x = draw_gaussian_noise(rng, (2, operator.shape[1]), get_float_dtype(False, not is_real))
    y = draw_gaussian_noise(rng, (2, operator.shape[0]), get_float_dtype(False, operator.is_complex or not is_real))
    forward, adjoint = operator.apply(x), operator.apply_adjoint(y)
    if not (np.isfinite(forward).all() and np.isfinite(adjoint).all()):
        raise ValueError("A must be finite, but applying it gave NaN or infinity")
    if not (scale := max(abs(forward).max(), abs(adjoint).max())):
        return 0.0
    forward, adjoint = forward / scale, adjoint / scale  # So that the norms neither underflow nor overflow.
    differences = np.vecdot(forward, y) - np.vecdot(x, adjoint)
    magnitude = np.linalg.norm(forward) + np.linalg.norm(adjoint)
    error = float(np.linalg.norm(differences.real if is_real else differences) / magnitude)
    if error > tolerance:
        raise ValueError(
            f"A has a wrong adjoint: <A x, y> and <x, adjoint(y)> have a relative difference of {error:.2g}"
        )
    return error
