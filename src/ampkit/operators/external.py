"""Adapters for operators whose code is not ours: SciPy, PyLops, SigPy, DeepInverse and users' subclasses."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import create_probe_rng, draw_gaussian_noise, get_float_dtype, is_single_precision
from ampkit.backend.devices import get_device, run_on_host, to_numpy
from ampkit.backend.threads import get_call_lock, is_user_defined
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Decomposition, Operator, convert_operand
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.matrices import Matrix

_ROUNDING_LEVEL = 1e-5  # An imaginary part below this fraction of the largest magnitude is rounding error.
_ADJOINT_TOLERANCE = 1e-4  # Relative. Single precision stays well below it.


def as_operator(A: Any, shape: Shape | int | None = None) -> Operator:
    """Wrap anything that `recover` takes as `A`. One of this package's operators is returned as it is.

    Args:
        A: An array, a sparse matrix, a SciPy or PyLops linear operator, a SigPy `Linop`, DeepInverse linear physics,
            or an `Operator`. Calls into other libraries and users' subclasses are serialised, unless `A.thread_safe`
            is True. An operator whose adjoint is real for complex measurements takes real signals.
        shape: The signal's `(channels, height, width)` or `(height, width)`, for DeepInverse physics that lack it.

    Raises:
        TypeError: If `A` is none of these.
        ValueError: If `A` is empty or not 2-D, or `shape` is needed and missing.
    """
    if isinstance(A, Operator):
        return _SubclassAdapter(A) if is_user_defined(A) else A
    if hasattr(A, "matvec"):
        matrix = getattr(A, "A", None)
        is_wrapper = type(A).__name__ in ("MatrixLinearOperator", "MatrixMult")
        # The matrix itself offers moments and a decomposition, which its wrapper hides.
        return Matrix(matrix) if is_wrapper and getattr(matrix, "shape", None) == A.shape else _SciPyAdapter(A)
    if hasattr(A, "ishape") and hasattr(A, "oshape"):
        return _SigPyAdapter(A)
    return _DeepInverseAdapter(A, shape) if hasattr(A, "A_adjoint") else Matrix(A)


convert_operand.register(object, as_operator)


class External(Operator):
    """The base of the adapters. It guards the calls into `inner`, and measures which fields `inner` maps between."""

    is_external = True

    def __init__(self, inner: Any, signal_shape: Shape | int, measurement_count: int, declares_complex: bool) -> None:
        super().__init__(signal_shape, int(measurement_count))
        self.inner = inner
        self._declares_complex = declares_complex
        # Declared dtypes are unreliable, and cannot express a real signal with complex measurements.
        rng = create_probe_rng(0)
        x = rng.standard_normal((1, self.shape[1]))
        y = draw_gaussian_noise(rng, (1, self.shape[0]), np.complex128)
        if declares_complex or _has_imaginary_part(self._call(self._forward, x)):
            takes_real = not _has_imaginary_part(self._call(self._adjoint, y))
            self._declares_complex = not takes_real
            self.is_complex = _has_imaginary_part(self._call(self._forward, x if takes_real else x + 0j))
            self.complex_signal = False if takes_real and self.is_complex else None

    @abstractmethod
    def _forward(self, x: Array) -> Array: ...

    @abstractmethod
    def _adjoint(self, y: Array) -> Array: ...

    def _call(self, function: Callable[[Array], Array], values: Array) -> Array:
        # The copies protect against code that works in place or reuses its output buffer.
        with nullcontext() if getattr(self.inner, "thread_safe", False) is True else get_call_lock(self.inner):
            return get_device(values).convert(np.array(to_numpy(function(to_numpy(values).copy()))))

    def _multiply(self, function: Callable[[Array], Array], values: Array, is_adjoint: bool) -> Array:
        if np.iscomplexobj(values) and not self.is_complex:
            real, imaginary = (self._multiply(function, part, is_adjoint) for part in (values.real, values.imag))
            return real + 1j * imaginary
        is_single = is_single_precision(values.dtype)
        takes_complex = self._declares_complex or np.iscomplexobj(values) or (is_adjoint and self.is_complex)
        result = self._call(function, values.astype(get_float_dtype(is_single, takes_complex), copy=False))
        if result.shape != (expected := (len(values), self.shape[is_adjoint])):
            raise ValueError(f"A{'.H' * is_adjoint} must return shape {expected} for this batch, got {result.shape}")
        gives_complex = self.is_complex and not (is_adjoint and self.complex_signal is False)
        return np.ascontiguousarray(result if gives_complex else result.real, get_float_dtype(is_single, gives_complex))

    @run_on_host
    def apply(self, x: Array) -> Array:
        return self._multiply(self._forward, x, False)

    @run_on_host
    def apply_adjoint(self, y: Array) -> Array:
        return self._multiply(self._adjoint, y, True)


def _has_imaginary_part(values: Array) -> bool:
    return bool(abs(values.imag).max() > _ROUNDING_LEVEL * abs(values).max())


def _map_rows(function: Callable[[Array], Any], rows: Array, shape: Shape) -> Array:
    # `flatten` copies each result before the next call can overwrite it.
    return np.stack([np.asarray(to_numpy(function(row.reshape(shape)))).flatten() for row in rows])


class _SciPyAdapter(External):
    """SciPy and PyLops. Row by row: given a batch, SciPy passes `matvec` (N, 1) columns, which few functions expect."""

    def __init__(self, inner: Any) -> None:
        super().__init__(
            inner, getattr(inner, "dims", inner.shape[1]), inner.shape[0], np.dtype(inner.dtype).kind == "c"
        )

    def _cast(self, values: Array) -> Array:
        return values.astype(
            get_float_dtype(is_single_precision(self.inner.dtype), np.iscomplexobj(values)), copy=False
        )

    def _forward(self, x: Array) -> Array:
        return _map_rows(self.inner.matvec, self._cast(x), (-1,))

    def _adjoint(self, y: Array) -> Array:
        try:
            return _map_rows(self.inner.rmatvec, self._cast(y), (-1,))
        except NotImplementedError, AttributeError:
            raise ValueError("A has no adjoint: give the linear operator an rmatvec") from None


class _SigPyAdapter(External):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner, tuple(inner.ishape), prod(inner.oshape), declares_complex=True)

    def _forward(self, x: Array) -> Array:
        return _map_rows(self.inner, x, self.inner.ishape)

    def _adjoint(self, y: Array) -> Array:
        return _map_rows(self.inner.H, y, self.inner.oshape)


class _DeepInverseAdapter(External):
    def __init__(self, inner: Any, shape: Shape | int | None) -> None:
        import torch  # Whoever has DeepInverse has PyTorch.

        if shape is None:
            shape = getattr(inner, "img_size", None) or getattr(inner, "imsize", None)
        if shape is None:
            raise ValueError(f"shape must be given, as (channels, height, width): {type(inner).__name__} has no size")
        shape = checks.check_shape("shape", shape)
        tensors = [tensor for tensor in (*inner.parameters(), *inner.buffers()) if tensor.ndim]
        if not getattr(inner, "adjoint_via_backprop", True):  # Tomography then approximates even its gradient.
            inner = copy(inner)
            inner.adjoint_via_backprop = True
        self.inner = inner
        self._is_single = not any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
        self._device = tensors[0].device if tensors else "cpu"
        self._input_shape = (1, *(1,) * (3 - len(shape)), *shape)
        # A complex buffer may only be a filter's spectrum, or coil maps for an image of two real channels.
        takes_complex = any(tensor.is_complex() for tensor in tensors) and self._accepts_complex_signal()
        dtype = get_float_dtype(self._is_single, takes_complex)
        self._probe = self._to_tensor(draw_gaussian_noise(create_probe_rng(0), self._input_shape, dtype))
        self._output = inner.A(self._probe)
        self._has_exact_adjoint = True  # The test calls it.
        self._has_exact_adjoint = self._test_adjoint()
        super().__init__(inner, shape, len(self._output.flatten()), takes_complex)
        self.channel_axis = 0 if len(shape) > 2 else None

    def _to_tensor(self, values: Array) -> Any:
        import torch

        values = values.astype(get_float_dtype(self._is_single, np.iscomplexobj(values)), copy=False)
        return torch.as_tensor(values, device=self._device)

    def _accepts_complex_signal(self) -> bool:
        try:
            self.inner.A(self._to_tensor(np.zeros(self._input_shape, complex)))
        except RuntimeError, TypeError:
            return False
        return True

    def _test_adjoint(self) -> bool:
        """Return whether `A_adjoint` is the adjoint. In some physics it is an approximation, or is missing.

        Automatic differentiation then gives the adjoint.
        """
        forward = self._output.flatten().numpy(force=True)
        y = draw_gaussian_noise(create_probe_rng(1), forward.shape, forward.dtype)
        try:
            adjoint = self._apply_adjoint(y)
        except AttributeError, RuntimeError, ValueError:
            return False
        if adjoint.shape != self._input_shape:
            return False
        difference = np.vdot(y, forward) - np.vdot(adjoint, self._probe.numpy(force=True))
        return bool(abs(difference.real) <= _ADJOINT_TOLERANCE * np.linalg.norm(forward))

    def _apply_forward(self, x: Array) -> Array:
        return np.asarray(self.inner.A(self._to_tensor(x)).flatten().numpy(force=True))

    def _apply_adjoint(self, y: Array) -> Array:
        import torch

        is_stacked = not isinstance(self._output, torch.Tensor)  # Stacked physics returns a list of tensors.
        parts = list(self._output) if is_stacked else [self._output]
        values = self._to_tensor(y if any(part.is_complex() for part in parts) else y.real)
        if self._has_exact_adjoint:
            pieces = values.split([part.numel() for part in parts])
            pieces = [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]
            result = self.inner.A_adjoint(type(self._output)(pieces) if is_stacked else pieces[0])
        else:
            with torch.enable_grad():
                x = torch.zeros_like(self._probe, requires_grad=True)
                (result,) = torch.autograd.grad(self.inner.A(x).flatten(), x, values)
        return np.asarray(result.numpy(force=True))

    def _forward(self, x: Array) -> Array:
        return _map_rows(self._apply_forward, x, self._input_shape)

    def _adjoint(self, y: Array) -> Array:
        return _map_rows(self._apply_adjoint, y, (-1,))


class _SubclassAdapter(External):
    """A user's subclass, with its declared attributes and any fast paths that it overrides."""

    inner: Operator

    def __init__(self, inner: Operator) -> None:
        super().__init__(
            inner, inner.signal_shape, inner.shape[0], inner.is_complex and inner.complex_signal is not False
        )
        for name in ("channel_axis", "dtype", "is_randomised", "has_orthonormal_rows"):
            setattr(self, name, getattr(inner, name))
        if inner.complex_signal is not None:
            self.complex_signal = inner.complex_signal

    def _forward(self, x: Array) -> Array:
        return self.inner.apply(x)

    def _adjoint(self, y: Array) -> Array:
        return self.inner.apply_adjoint(y)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self.inner), name) is not getattr(Operator, name)

    def apply_normal(self, x: Array) -> Array:
        return self._call(self.inner.apply_normal, x) if self._overrides("apply_normal") else super().apply_normal(x)

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        if not self._overrides("solve_regularized"):
            return super().solve_regularized(residual, ridge, tolerance, start)
        return self._call(lambda values: self.inner.solve_regularized(values, ridge, tolerance), residual)

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        preconditioner = self.inner.build_preconditioner(ridge)
        return preconditioner and partial(self._call, preconditioner)

    def build_gram_preconditioner(self, ridge: float) -> LinearMap | None:
        preconditioner = self.inner.build_gram_preconditioner(ridge)
        return preconditioner and partial(self._call, preconditioner)

    def decomposition(self) -> Decomposition | None:
        if not self._overrides("decomposition"):
            return super().decomposition()
        svd = self.inner.decomposition()
        return svd and replace(svd, rows=as_operator(svd.rows), rotate=partial(self._call, svd.rotate))

    def squared(self) -> Operator | None:
        squared = self.inner.squared()
        return squared and as_operator(squared)
