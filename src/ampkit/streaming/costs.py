"""A rough estimate of a job's duration, from its size and this machine's speed."""

import time
from math import prod

import numpy as np

from ampkit.backend.threads import get_thread_count, limit_blas_threads
from ampkit.streaming.slices import SliceJob

# The operations of a matrix product that take as long as one output pixel does, with the default prior. The key is
# the name of the measurements.
_OPERATIONS_PER_PIXEL = {"image": 2.4e6, "kspace": 4.4e6, "sinogram": 2.5e6}
_VOLUME_FACTOR = 2  # The prior runs along each axis, in fewer passes.
_PROBE_SIDE = 384


def _measure_operation_rate() -> float:
    """Return the floating-point operations per second of a matrix product on one thread."""
    matrix = np.ones((_PROBE_SIDE, _PROBE_SIDE), np.float32)
    durations = []
    with limit_blas_threads():
        for _ in range(5):
            start = time.perf_counter()
            np.matmul(matrix, matrix)
            durations.append(time.perf_counter() - start)
    return 2 * _PROBE_SIDE**3 / min(durations)


def estimate_seconds(job: SliceJob, slab_depth: int | None, worker_count: int | None) -> float:
    """Return the duration of the whole job on this machine's processors, to two significant digits."""
    slabs = job.plan_slabs(slab_depth)
    chunk_count = len(job.list_planes()) * len(slabs)
    pixel_count = chunk_count * slabs[0].stop * job.upsampling * prod(job.geometry.get_shape("YX"))
    operation_count = pixel_count * _OPERATIONS_PER_PIXEL[next(iter(job.arguments))]
    operation_count *= 1 if job.depth_axis is None else _VOLUME_FACTOR
    core_count = min(worker_count or get_thread_count(), get_thread_count())
    return float(f"{operation_count / _measure_operation_rate() / core_count:.2g}")
