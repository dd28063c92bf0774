"""`recover`, the library's entry point."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Shape
from ampkit.channels.base import Channel
from ampkit.inference.batches import Recovery, build_result
from ampkit.inference.models.draws import create_sampler
from ampkit.inference.transfer import preserve_array_library
from ampkit.inference.validation import drop_unmeasured_rows
from ampkit.result import Iterate, Result


@preserve_array_library
def recover(
    y: Any,
    A: Any,
    prior: Any = None,
    *,
    noise_var: Any = None,
    channel: Channel | None = None,
    shape: Shape | int | None = None,
    channel_axis: int | None = None,
    order: str = "C",
    basis: Any = None,
    nonnegative: bool = False,
    complex_signal: bool | None = None,
    start: Any = None,
    solver: str = "auto",
    max_iterations: int | None = None,
    tolerance: float | None = None,
    damping: float | None = None,
    callback: Callable[[Iterate], object] | None = None,
    progress: bool | None = None,
    seed: int = 0,
    device: Any = None,
) -> Result:
    """Recover x, with error bars, from measurements y of A x.

    Args:
        y: `(M,)` or `(batch, M)` measurements. A PyTorch or CuPy array gives a mean and a variance of that library,
            on its device. A Dask array gives a result whose fields are Dask arrays.
        A: An `(M, N)` array, a SciPy sparse matrix, a SciPy or PyLops linear operator, or one of `operators`.
        prior: A prior, a denoiser, a function `f(noisy, sigma)`, or the name or path of a saved prior.
            None chooses a model from each signal's measurements: sparse entries, sparsity in a DCT or wavelet
            basis, or a stationary Gaussian process.
        noise_var: The variance of Gaussian noise on the measurements, or one for each. None learns it.
        channel: How A x, with that noise, is observed: one of `channels`.
        shape: The signal's shape, if neither `A` nor the prior gives it.
        channel_axis: The axis of `shape` that holds colour.
        order: "F" if `A` acts on `x.ravel("F")`, as a matrix from MATLAB does. Results keep the signal's shape.
        basis: What the signal is sparse in: "wavelet", a wavelet's name, "dct", or an orthogonal operator
            that maps the signal to its coefficients.
        nonnegative: Whether the signal is real and has no negative entry. It combines with any prior or basis.
        complex_signal: By default the signal is complex if `A` is, unless the prior or the operator says otherwise.
        start: A first estimate, shaped like one signal or like the batch.
        solver: "auto", "amp", "vamp", or "no-onsager" (AMP without its memory, for comparison).
        max_iterations: The step limit, which never changes the solver. The default depends on the prior and the size.
            The solver "vamp-entries" returns its average after 70 steps, whatever the limit, unless `tolerance` is 0.
        tolerance: A signal stops when its undamped step is below this share of its error bar. 0 never stops early.
        damping: The weight of the old estimate in each step, from 0 to below 1. By default it adapts.
        callback: Called after every iteration with an `Iterate`.
        progress: Whether to show a progress bar. By default, only for long batches on a terminal.
        seed: Seeds any random probes.
        device: Where to compute: "cpu", "cuda" or "cuda:N". By default, on the device of `y`.

    Returns:
        A `Result` in the units of the input, with the signals first if `y` is a batch.

    Raises:
        ValueError: If an argument has a wrong shape or value, or contradicts another.
        TypeError: If an argument has a wrong type.
    """
    options = {name: value for name, value in locals().items() if name not in ("y", "A", "prior", "start", "progress")}
    if type(y).__module__.startswith("dask.array"):  # xarray has Dask's methods too, but is read eagerly.
        from ampkit.cluster import recover_lazily

        return recover_lazily(y, A, prior, start, options)
    y = checks.check_array("y", y)
    if channel is None and np.ndim(noise_var) == 0:
        y, A = drop_unmeasured_rows(y, A, shape)
    recovery = Recovery(y, A, prior, **options)
    arrays = recovery.run(y, start=start, progress=progress)
    return build_result(arrays, y.ndim == 1, create_sampler(recovery.system, y, arrays))
