"""`recover` for Dask arrays. It is imported only once the caller has passed one."""

from itertools import pairwise
from typing import Any

import dask.array
import numpy as np
from dask.delayed import delayed

from ampkit.backend import checks
from ampkit.backend.catalog import DIAGNOSTIC_DTYPES
from ampkit.backend.types import Array, NamedArrays
from ampkit.inference.batches import Job, build_result
from ampkit.inference.models.inclusion import has_inclusion_probability
from ampkit.result import Result


def _run_block(job: Job, y: Array, first_index: int, start: Array | None) -> NamedArrays:
    return job((y, first_index), start)


def recover_lazily(y: Any, A: Any, prior: Any, start: Any, options: dict[str, Any]) -> Result:
    """Build the graph of `recover`: one task per block of rows of `y`, all sharing one copy of `A` and `prior`.

    Returns:
        A result whose fields are Dask arrays. It has no `history` or `learned`.

    Raises:
        ValueError: If `y` is not a non-empty `(M,)` or `(batch, M)` array of known shape, or `recover` would raise it.
    """
    if y.ndim not in (1, 2) or not np.isfinite(y.shape).all() or y.size == 0:
        raise ValueError(f"y must be a non-empty (M,) or (batch, M) Dask array of known shape, got {y.shape}")
    job = Job(checks.check_array("y", np.zeros((1, y.shape[-1]), y.dtype)), A, prior, options)
    recovery = job.recovery
    rows = dask.array.atleast_2d(y).rechunk({1: -1})
    starts = None if start is None else recovery.check_start(start, len(rows))
    shared_job = delayed(job, traverse=False)
    bounds = pairwise(np.cumsum([0, *rows.chunks[0]]).tolist())
    tasks = [
        (delayed(_run_block)(shared_job, block, first, None if starts is None else starts[first:last]), last - first)
        for block, (first, last) in zip(rows.to_delayed().ravel(), bounds, strict=True)
        if last > first
    ]
    signal_dtypes = {"mean": recovery.dtype, "variance": np.finfo(recovery.dtype).dtype}
    if has_inclusion_probability(recovery.problem):
        signal_dtypes["inclusion_probability"] = signal_dtypes["variance"]
    fields = {}
    for name, dtype in (signal_dtypes | DIAGNOSTIC_DTYPES).items():
        shape = recovery.problem.spec.shape if name in signal_dtypes else ()
        blocks = [
            dask.array.from_delayed(task[name], (count, *shape), dtype)  # type: ignore[no-untyped-call]
            for task, count in tasks
        ]
        fields[name] = np.concatenate(blocks)[0 if y.ndim == 1 else slice(None)]
    return build_result(fields, False)
