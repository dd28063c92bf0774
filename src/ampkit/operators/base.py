"""The operator interface, and the operators that wrap another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import as_complex, as_real, cast_like
from ampkit.backend.devices import Constant, get_device, get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.operators.conjugate_gradient import LinearMap, solve_conjugate_gradient


@dataclass(frozen=True)
class Decomposition:
    """A = U diag(singular values) rows, without the null part.

    `rows` has orthonormal rows, sorted into runs: `counts[i]` of them share `singular[i]`. `rotate` applies Uᴴ.
    """

    rows: Operator
    singular: Array
    counts: Array
    rotate: Callable[[Array], Array]

    def solve_regularized(self, residual: Array, ridge: float) -> Array:
        """(AᴴA + ridge I)⁻¹ Aᴴ residual, exactly."""
        gains = np.repeat(self.singular / (self.singular**2 + ridge), self.counts)
        return self.rows.apply_adjoint(self.rotate(residual) * cast_like(gains, residual))


class Operator(ABC):
    """A linear map from signals to M measurements. A subclass implements `apply` and `apply_adjoint`.

    Calls into a subclass are serialised unless it sets `thread_safe = True`.

    Args:
        signal_shape: The shape of one signal, with N entries.
        measurements: M.
        channel_axis: The axis of `signal_shape` that holds colour.
    """

    __array_ufunc__ = None  # Makes NumPy defer `array @ operator` to `__rmatmul__`.
    thread_safe = False  # Whether a user's subclass may be called from several threads at once.
    is_external = False  # Whether it runs code from outside this package, whose adjoint needs a dot test.
    is_complex = False  # Whether it gives complex measurements of a real signal.
    complex_signal: bool | None = None  # Whether the signal is complex; None leaves that to the data.
    is_randomised = True  # Whether AᴴA turns a structured error into white noise.
    has_orthonormal_rows = False
    rounding = 0.0  # For a `sketch`: its squared error as a fraction of the operator's squared norm.
    dtype: Any = None  # The precision it is stored in; None if it follows its input.

    def __init__(self, signal_shape: Shape | int, measurements: int, channel_axis: int | None = None) -> None:
        self.signal_shape = checks.check_shape("shape", signal_shape)
        self.channel_axis = checks.check_axis("channel_axis", channel_axis, self.signal_shape)
        self.shape = measurements, prod(self.signal_shape)

    @abstractmethod
    def apply(self, x: Array) -> Array:
        """(batch, N) to (batch, M), unchecked, in the precision of `x`."""

    @abstractmethod
    def apply_adjoint(self, y: Array) -> Array:
        """(batch, M) to (batch, N), unchecked, in the precision of `y`."""

    def forward(self, x: Any) -> Array:
        """Measure one signal, or a batch with the signals first, each flat or with `signal_shape`.

        Returns `(M,)` or `(batch, M)` on the device of `x`. Raises `ValueError` for another shape, NaN or infinity.
        """
        device = get_device(x)
        x = checks.check_array("x", x)
        if np.iscomplexobj(x) and self.complex_signal is False:
            raise ValueError("x is complex but this operator takes real signals: build it with complex_signal=True")
        for shape in (self.signal_shape, self.shape[1:]):
            if shape in (x.shape, x.shape[1:]):
                y = self.apply(x.reshape(-1, self.shape[1]))
                return device.convert(y[0] if x.shape == shape else y)
        raise ValueError(f"x must have shape {self.signal_shape}, or be a batch of such, got {x.shape}")

    def adjoint(self, y: Any) -> Array:
        """Map (M,) or (batch, M) measurements back to signals. Raises `ValueError` for any other shape."""
        device = get_device(y)
        y = checks.check_array("y", y)
        if y.ndim not in (1, 2) or y.shape[-1] != self.shape[0]:
            raise ValueError(f"y must have shape ({self.shape[0]},) or (batch, {self.shape[0]}), got {y.shape}")
        return device.convert(self.apply_adjoint(np.atleast_2d(y)).reshape(y.shape[:-1] + self.signal_shape))

    @property
    def H(self) -> Operator:
        """The adjoint, as an operator."""
        return Adjoint(convert_operand(self))

    def __matmul__(self, other: Any) -> Any:
        """Compose with an operator, or multiply an array: `(N, K)` as in NumPy, and otherwise as `forward` does."""
        if isinstance(other, Operator):
            return Composition(convert_operand(self), convert_operand(other))
        shape = tuple(np.shape(other))
        if len(shape) != 2 or shape[0] != self.shape[1] or shape == self.signal_shape:
            return self.forward(other)
        if shape[1] == shape[0] > 1:
            raise ValueError(
                f"operator @ x is ambiguous for x of shape {shape}: use operator.forward(x) if its rows are signals, "
                "or operator.forward(x.T).T if its columns are"
            )
        return get_device(other).convert(self.forward(checks.check_array("x", other).T).T)

    def __rmatmul__(self, other: Any) -> Operator:
        return Composition(convert_operand(other), convert_operand(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.signal_shape} -> {self.shape[0]})"

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        """Return (AᴴA + ridge I)⁻¹ Aᴴ residual: the x that minimises ‖A x - residual‖² + ridge ‖x‖².

        It is exact where the operator's structure allows, and otherwise runs a bounded number of conjugate gradient
        iterations. A subclass can speed those up with `apply_normal` and `build_preconditioner`.

        Args:
            residual: `(batch, M)` measurements, unchecked. The `(batch, N)` result has their precision.
            ridge: A positive number.
            tolerance: The relative residual at which conjugate gradients stop.
            start: `(batch, N)` estimates of the result, such as the last solve's. They change only the cost.
        """
        if (decomposition := self.decomposition()) is not None:
            return decomposition.solve_regularized(residual, ridge)
        return self._solve_iteratively(residual, float(ridge), tolerance, start)

    def solve_weighted(
        self, residual: Array, weights: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array | None:
        """Return the x that minimises Σ weights |A x - residual|² + ridge ‖x‖², or None for `RowWeighted`'s own solve.

        `weights` are `(M,)` precisions on the device of `residual`, and may be zero. The other arguments are those of
        `solve_regularized`.
        """
        if not self.has_orthonormal_rows:
            return None
        return self.apply_adjoint(residual * (weights / (weights + ridge)))

    def _solve_iteratively(self, residual: Array, ridge: float, tolerance: float, start: Array | None) -> Array:
        if (preconditioner := self.build_gram_preconditioner(ridge)) is not None:
            # The same solution, as Aᴴ (A Aᴴ + ridge I)⁻¹ residual. `start` is unused: mapping it to these unknowns
            # divides its error by `ridge`.
            weights = solve_conjugate_gradient(self.apply_gram, residual, tolerance, preconditioner, ridge=ridge)
            return self.apply_adjoint(weights)
        rhs = self.apply_adjoint(residual)
        preconditioner = self.build_preconditioner(ridge)
        return solve_conjugate_gradient(self.apply_normal, rhs, tolerance, preconditioner, ridge=ridge, start=start)

    def apply_normal(self, x: Array) -> Array:
        """AᴴA x for `(batch, N)` signals, unchecked, in the precision of `x`."""
        return self.apply_adjoint(self.apply(x))

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        """A positive definite approximation of (AᴴA + ridge I)⁻¹ on `(batch, N)` signals, or None."""
        return None

    def apply_gram(self, y: Array) -> Array:
        """A Aᴴ y for `(batch, M)` measurements, unchecked, in the precision of `y`."""
        return self.apply(self.apply_adjoint(y))

    def build_gram_preconditioner(self, ridge: float) -> LinearMap | None:
        """A positive definite approximation of (A Aᴴ + ridge I)⁻¹ on `(batch, M)` measurements, or None."""
        return None

    # Structure that a solver can exploit.

    def for_signal(self, is_complex: bool) -> Operator:
        """The same map between spaces of one field: a real signal's complex measurements become pairs of reals."""
        return Interleaved(self) if self.is_complex and not is_complex else self

    def decomposition(self) -> Decomposition | None:
        """A singular value decomposition, if one is known or affordable."""
        if not self.has_orthonormal_rows:
            return None
        return Decomposition(self, np.ones(1), np.array(self.shape[:1]), lambda y: y)

    def squared(self) -> Operator | None:
        """The operator with entries |A|², if it is known."""
        return None

    @property
    def mean_column_power(self) -> float | None:
        """tr(AᴴA) / N, if it is known. It spares normalisation its probes."""
        return None

    def residual_and_adjoint(self, x: Array, y: Array) -> tuple[Array, Array]:
        """r = y - A x and Aᴴ r."""
        residual = y - self.apply(x)
        return residual, self.apply_adjoint(residual)

    def sketch(self, x: Array) -> Operator | None:
        """A rounded copy that is faster on signals like `x`, if there is one."""
        return None

    def to_array(self, dtype: Any = np.float64) -> Array:
        """The matrix, found from the shorter side. The operator must map one field to itself."""
        count = min(self.shape)
        parts = []
        for first in range(0, count, 256):
            basis = np.eye(min(256, count - first), count, first, dtype)
            parts.append(self.apply_adjoint(basis).conj() if count == self.shape[0] else self.apply(basis))
        return np.concatenate(parts) if count == self.shape[0] else np.concatenate(parts).T


@singledispatch
def convert_operand(value: Any) -> Operator:
    """An operand as an operator. The adapters subclass `Operator`, so their module registers `as_operator` here."""
    raise TypeError(f"expected an operator, got {type(value).__name__}")


class Adjoint(Operator):
    """`inner.H`."""

    def __init__(self, inner: Operator) -> None:
        is_square = inner.shape[0] == inner.shape[1]
        super().__init__(inner.signal_shape if is_square else inner.shape[0], inner.shape[1])
        self.inner = inner
        self.dtype = inner.dtype
        self.is_randomised = inner.is_randomised
        self.is_complex = inner.is_complex and inner.complex_signal is not False
        self.complex_signal = True if inner.is_complex else None
        self.is_external = inner.is_external
        self.has_orthonormal_rows = is_square and inner.has_orthonormal_rows

    def apply(self, x: Array) -> Array:
        return self.inner.apply_adjoint(x)

    def apply_adjoint(self, y: Array) -> Array:
        return self.inner.apply(y)


class Composition(Operator):
    """`outer @ inner`."""

    def __init__(self, outer: Operator, inner: Operator) -> None:
        if outer.shape[1] != inner.shape[0]:
            raise ValueError(f"cannot compose {outer}, which takes {outer.shape[1]} entries, with {inner}")
        if inner.is_complex:
            outer = outer.for_signal(True)
        super().__init__(inner.signal_shape, outer.shape[0], inner.channel_axis)
        self.outer = outer
        self.inner = inner
        self.is_complex = outer.is_complex or inner.is_complex
        self.complex_signal = inner.complex_signal if inner.is_complex else outer.complex_signal
        self.is_external = outer.is_external or inner.is_external
        self.is_randomised = outer.is_randomised or inner.is_randomised
        self.has_orthonormal_rows = outer.has_orthonormal_rows and inner.has_orthonormal_rows
        self.dtype = inner.dtype if outer.dtype is None else outer.dtype

    def apply(self, x: Array) -> Array:
        return self.outer.apply(self.inner.apply(x))

    def apply_adjoint(self, y: Array) -> Array:
        return self.inner.apply_adjoint(self.outer.apply_adjoint(y))

    def for_signal(self, is_complex: bool) -> Operator:
        if self.inner.is_complex and not is_complex:
            return Interleaved(self)
        return Composition(self.outer.for_signal(is_complex), self.inner.for_signal(is_complex))

    def decomposition(self) -> Decomposition | None:
        outer = self.outer.decomposition() if self.inner.has_orthonormal_rows else None
        return outer and replace(outer, rows=Composition(outer.rows, self.inner))

    def apply_normal(self, x: Array) -> Array:
        return self.inner.apply_adjoint(self.outer.apply_normal(self.inner.apply(x)))

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        if self.inner.has_orthonormal_rows:
            start = None if start is None else self.inner.apply(start)
            return self.inner.apply_adjoint(self.outer.solve_regularized(residual, ridge, tolerance, start))
        return super().solve_regularized(residual, ridge, tolerance, start)

    def apply_gram(self, y: Array) -> Array:
        return self.outer.apply(self.inner.apply_gram(self.outer.apply_adjoint(y)))

    @property
    def _keeps_most_rows(self) -> bool:
        """Whether `outer` only rotates the measurements and drops a few, so that `inner`'s preconditioners apply."""
        return self.outer.has_orthonormal_rows and 2 * self.shape[0] > self.inner.shape[0]

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        return self.inner.build_preconditioner(ridge) if self._keeps_most_rows else None

    def build_gram_preconditioner(self, ridge: float) -> LinearMap | None:
        inner = self.inner.build_gram_preconditioner(ridge) if self._keeps_most_rows else None
        return inner and (lambda y: self.outer.apply(inner(self.outer.apply_adjoint(y))))


class Interleaved(Operator):
    """Complex measurements of a real signal, as twice as many real ones."""

    def __init__(self, inner: Operator) -> None:
        super().__init__(inner.signal_shape, 2 * inner.shape[0], inner.channel_axis)
        self.inner = inner
        self.dtype = inner.dtype
        self.is_randomised = inner.is_randomised

    def apply(self, x: Array) -> Array:
        return as_real(self.inner.apply(x))

    def apply_adjoint(self, y: Array) -> Array:
        return _copy_real_part(self.inner.apply_adjoint(as_complex(y)))

    def apply_normal(self, x: Array) -> Array:
        return _copy_real_part(self.inner.apply_normal(x))

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        inner = self.inner.build_preconditioner(ridge)
        return inner and (lambda x: _copy_real_part(inner(x)))


def _copy_real_part(values: Array) -> Array:
    xp = get_namespace(values)
    return np.ascontiguousarray(values.real) if xp is np else xp.real(values)


class Scaled(Operator):
    """`inner` with its columns multiplied by `factors`: one number, or one per column."""

    def __init__(self, inner: Operator, factors: Array | float) -> None:
        super().__init__(inner.signal_shape, inner.shape[0], inner.channel_axis)
        self.inner = inner
        self.factors = np.asarray(factors, float)
        self.rounding = inner.rounding
        self._factors = Constant(self.factors)
        self.is_complex = inner.is_complex
        self.dtype = inner.dtype
        self.is_randomised = inner.is_randomised

    def _scale(self, x: Array) -> Array:
        return x * self._factors.match(x)

    def apply(self, x: Array) -> Array:
        return self.inner.apply(self._scale(x))

    def apply_adjoint(self, y: Array) -> Array:
        return self._scale(self.inner.apply_adjoint(y))

    def residual_and_adjoint(self, x: Array, y: Array) -> tuple[Array, Array]:
        residual, adjoint = self.inner.residual_and_adjoint(self._scale(x), y)
        return residual, self._scale(adjoint)

    def decomposition(self) -> Decomposition | None:
        inner = self.inner.decomposition() if self.factors.ndim == 0 else None
        return inner and replace(inner, singular=inner.singular * self.factors)

    def apply_normal(self, x: Array) -> Array:
        return self._scale(self.inner.apply_normal(self._scale(x)))

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        if self.factors.ndim:
            return self._solve_iteratively(residual, float(ridge), tolerance, start)
        factor = float(self.factors)
        start = None if start is None else start * factor
        return self.inner.solve_regularized(residual, ridge / factor / factor, tolerance, start) / factor

    def solve_weighted(
        self, residual: Array, weights: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array | None:
        if self.factors.ndim:
            return None
        factor = float(self.factors)
        start = None if start is None else start * factor
        solution = self.inner.solve_weighted(residual, weights, ridge / factor / factor, tolerance, start)
        return None if solution is None else solution / factor

    def apply_gram(self, y: Array) -> Array:
        if self.factors.ndim:
            return super().apply_gram(y)
        return self._scale(self.inner.apply_gram(self._scale(y)))

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        return self._scale_preconditioner(self.inner.build_preconditioner, ridge)

    def build_gram_preconditioner(self, ridge: float) -> LinearMap | None:
        return self._scale_preconditioner(self.inner.build_gram_preconditioner, ridge)

    def _scale_preconditioner(self, build: Callable[[float], LinearMap | None], ridge: float) -> LinearMap | None:
        if self.factors.ndim:
            return None
        factor = float(self.factors)
        inner = build(ridge / factor / factor)
        return inner and (lambda values: inner(values / factor) / factor)

    def squared(self) -> Operator | None:
        inner = self.inner.squared()
        return inner and Scaled(inner, self.factors**2)

    def sketch(self, x: Array) -> Operator | None:
        inner = self.inner.sketch(x)
        return inner and Scaled(inner, self.factors)

    def to_array(self, dtype: Any = np.float64) -> Array:
        return self._scale(self.inner.to_array(dtype))
