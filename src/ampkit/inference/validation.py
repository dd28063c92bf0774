"""From the arguments of `recover` to a checked `Problem`."""

from dataclasses import replace
from math import prod
from os import PathLike
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import create_probe_rng, get_float_dtype, is_single_precision
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.channels import Channel, Gaussian
from ampkit.denoisers.function import Function
from ampkit.inference.coherence import is_well_conditioned
from ampkit.inference.constraints import is_nonnegative, restrict_prior
from ampkit.inference.normalization import MAX_DENSIFIED_ENTRIES, normalize_operator
from ampkit.operators import DCT, Mask, Matrix, Operator, Wavelet, as_operator, dot_test
from ampkit.operators.base import Composition
from ampkit.operators.parameters import SupportsParameters
from ampkit.priors.loading import load_prior
from ampkit.priors.sparse import SparseMixture
from ampkit.solvers.problem import Problem
from ampkit.steps import SignalSpec, SignalStep, validate_spec

_ALWAYS_DENSIFIED_ENTRIES = 1 << 19  # Up to here, writing an operator out and decomposing it takes under 0.1 s.


def build_problem(
    y: Any,
    A: Any,
    prior: Any,
    *,
    noise_var: Any = None,
    channel: Channel | None = None,
    shape: Shape | int | None = None,
    channel_axis: int | None = None,
    basis: Any = None,
    nonnegative: bool = False,
    complex_signal: bool | None = None,
    order: str = "C",
    seed: int = 0,
) -> Problem:
    """Check the arguments of `recover` that define the model. Only the shape and dtype of `y` are read."""
    checks.check_choice("order", order, ("C", "F"))
    source = as_operator(A, shape)
    row_count, column_count = source.shape
    if len(y.shape) not in (1, 2) or y.shape[-1] != row_count:
        raise ValueError(
            f"y must have shape ({row_count},) or (batch, {row_count}), to match A's {row_count} rows, got {y.shape}"
        )
    if has_user_code := source.is_external:
        dot_test(source, 1e-2)
    noise_var, channel = _check_noise_model(noise_var, channel, row_count)

    shape = source.signal_shape if shape is None else checks.check_shape("shape", shape)
    if prod(shape) != column_count:
        raise ValueError(f"shape {shape} has {prod(shape)} entries, but A has {column_count} columns")
    if channel_axis is None and shape == source.signal_shape:
        channel_axis = source.channel_axis
    channel_axis = checks.check_axis("channel_axis", channel_axis, shape)
    transform = _build_basis(basis, shape, channel_axis)
    step = _build_signal_step(prior, nonnegative, transform)
    is_complex = _is_signal_complex(y, source, step.traits.is_real or nonnegative, channel, complex_signal)

    is_single = step.traits.single_precision or is_single_precision(y.dtype if source.dtype is None else source.dtype)
    seed = checks.check_integer("seed", seed, 0)
    spec = validate_spec(step, SignalSpec(shape, get_float_dtype(is_single, is_complex), channel_axis, seed=seed))
    if order == "F" and len(spec.shape) > 1:
        source = _reorder_columns(source, spec.shape)
    operator = source.for_signal(is_complex)
    spec = replace(spec, rate=operator.shape[0] / column_count)
    # A small operator without structure is written out, and is then analysed and solved exactly like its array.
    # An image denoiser needs none of that from a built-in operator, which has its own regularized solve.
    is_small = not isinstance(operator, Matrix) and prod(operator.shape) <= MAX_DENSIFIED_ENTRIES
    needs_entries = (has_user_code or not step.traits.is_spatial) and not isinstance(source, SupportsParameters)
    if is_small and needs_entries and not _is_solved_implicitly(operator, spec):
        operator = Matrix(operator.to_array(get_float_dtype(False, is_complex and operator.is_complex)))
    normalization = normalize_operator(
        operator,
        spec.dtype,
        allows_gain=step.traits.entry_precision and transform is None,
        allows_centering=channel is None,
        is_reused=source is A,
    )
    needs_projection = bool(nonnegative) and not (transform is None and is_nonnegative(step))
    return Problem(source, normalization, spec, step, noise_var, channel, transform, needs_projection)


def drop_unmeasured_rows(y: Array, A: Any, shape: Shape | int | None) -> tuple[Array, Any]:
    """Remove the rows where both `A` and `y` are exactly zero, as masked operators of other libraries leave them.

    They carry no noise, so they would lower its estimate.
    """
    if y.ndim not in (1, 2) or (is_measured := np.atleast_2d(y).any(0)).all() or not is_measured.any():
        return y, A
    source = as_operator(A, shape)
    if source.shape[0] != y.shape[-1] or not (source.is_external or isinstance(source, Matrix)):
        return y, A
    with np.errstate(all="ignore"):
        is_measured |= source.apply(create_probe_rng(0).standard_normal((1, source.shape[1])))[0] != 0
    if is_measured.all():
        return y, A
    rows = np.flatnonzero(is_measured)
    return y[..., rows], Matrix(source.array[rows]) if isinstance(source, Matrix) else Mask(y.shape[-1], rows) @ source


def _is_solved_implicitly(operator: Operator, spec: SignalSpec) -> bool:
    """Whether its entries would add nothing: it has a structure, or is sizeable, well conditioned and incoherent."""
    if operator.squared() is not None or operator.decomposition() is not None:
        return True
    if prod(operator.shape) <= _ALWAYS_DENSIFIED_ENTRIES:
        return False
    with np.errstate(all="ignore"):
        return is_well_conditioned(operator, spec.dtype)


class _ColumnMajor(Operator):
    """Maps a flat signal to its entries in column-major order."""

    has_orthonormal_rows = True
    is_randomised = False

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, prod(shape))

    def apply(self, x: Array) -> Array:
        return _reverse_axes(x, self.signal_shape)

    def apply_adjoint(self, y: Array) -> Array:
        return _reverse_axes(y, self.signal_shape[::-1])


def _reverse_axes(rows: Array, shape: Shape) -> Array:
    xp = get_namespace(rows)
    return xp.reshape(xp.permute_dims(xp.reshape(rows, (-1, *shape)), (0, *range(len(shape), 0, -1))), rows.shape)


def _reorder_columns(operator: Operator, shape: Shape) -> Operator:
    """From an operator on `x.ravel("F")` to the same one on `x.ravel()`."""
    if isinstance(operator, Matrix):
        return Matrix(operator.array[:, np.arange(prod(shape)).reshape(shape, order="F").ravel()])
    return Composition(operator, _ColumnMajor(shape))


def _check_noise_model(noise_var: Any, channel: Channel | None, row_count: int) -> tuple[float | None, Channel | None]:
    if channel is not None and not isinstance(channel, Channel):
        raise TypeError(f"channel must be an instance of one of ampkit.channels, got {channel!r}")
    if np.ndim(noise_var) > 0:
        if channel is not None:
            raise ValueError("noise_var must be one number when there is a channel, got an array")
        if (checks.check_array("noise_var", noise_var).real < 0).any():
            raise ValueError(f"noise_var must not be negative, got {np.min(noise_var):g}")
        noise_var, channel = None, Gaussian(noise_var)
    noise_var = None if noise_var is None else checks.check_number("noise_var", noise_var, 0)
    if isinstance(channel, Gaussian):
        if channel.variance.size not in (1, row_count):
            raise ValueError(
                f"expected one noise variance for each of the {row_count} measurements, got {channel.variance.size}"
            )
        if np.ptp(channel.variance) == 0:
            return (noise_var or 0) + float(channel.variance.flat[0]), None
    return (noise_var or 0.0 if channel is not None and channel.adds_noise else noise_var), channel


def _build_basis(basis: Any, shape: Shape, channel_axis: int | None) -> Operator | None:
    if basis is None:
        return None
    if isinstance(basis, str):
        if basis.lower() == "dct":
            return DCT(shape, channel_axis=channel_axis)
        try:
            return Wavelet(shape, "sym4" if basis.lower() == "wavelet" else basis.lower(), channel_axis=channel_axis)
        except ValueError:
            raise ValueError(
                f"basis must be 'wavelet', 'dct' or the name of an orthogonal wavelet, got {basis!r}"
            ) from None
    transform, size = as_operator(basis), prod(shape)
    if transform.shape != (size, size) or transform.is_complex:
        raise ValueError(f"basis must be a real ({size}, {size}) transform, got one of shape {transform.shape}")
    probe = np.random.default_rng(0).standard_normal((1, size))
    if not np.allclose(transform.apply_adjoint(transform.apply(probe)), probe, atol=1e-3):
        raise ValueError("basis must be orthogonal, but its adjoint does not undo it")
    return transform


def _build_signal_step(prior: Any, nonnegative: bool, basis: Operator | None) -> SignalStep:
    if prior is None:
        groups = tuple(map(int, basis.edges)) if isinstance(basis, Wavelet) else None
        return SparseMixture(nonnegative=bool(nonnegative) and basis is None, groups=groups)
    step = as_signal_step(prior)
    if basis is not None and not step.traits.is_separable:
        raise ValueError(f"basis cannot go with {type(step).__name__}, which describes the signal itself")
    return restrict_prior(step) if nonnegative and basis is None else step


def as_signal_step(prior: Any) -> SignalStep:
    """A prior or denoiser as it is, a saved prior by its name or path, or a function `f(noisy, sigma)` wrapped."""
    if isinstance(prior, SignalStep):
        return prior
    if isinstance(prior, str | PathLike):
        return load_prior(prior)
    if callable(prior) and not isinstance(prior, type):
        return Function(prior)
    raise TypeError(f"prior must be an instance of a prior or denoiser, a function or a name, got {prior!r:.60}")


def _is_signal_complex(
    y: Any, source: Operator, has_real_prior: bool, channel: Channel | None, is_complex: bool | None
) -> bool:
    complex_y, mode = y.dtype.kind == "c", "parts" if channel is None else channel.complex_mode
    if is_complex is None:
        is_complex = source.complex_signal
    if is_complex is None:
        is_complex = (source.is_complex or complex_y) and not has_real_prior
    if is_complex and has_real_prior:
        raise ValueError("the signal is declared complex, but the prior, or nonnegative=True, describes real signals")
    if complex_y and (mode != "parts" or not (is_complex or source.is_complex)):
        raise ValueError(
            "y is complex, but "
            f"{'a real A and a real signal give' if mode == 'parts' else 'this channel gives'} real measurements"
        )
    if mode == "never" and (is_complex or source.is_complex):
        raise ValueError(f"channel {type(channel).__name__} needs a real A and a real signal")
    return bool(is_complex)
