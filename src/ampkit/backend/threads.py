"""One thread pool for kernels and chunks.

Numba's own pool and the BLAS pool spin while idle and slow each other down, and Numba's is not safe under Dask.
So kernels release the GIL and run here, and BLAS is held to one thread while whole chunks run side by side.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from weakref import WeakValueDictionary

import numba
from threadpoolctl import ThreadpoolController

_MIN_TASK_NANOSECONDS = 100_000  # Below this, handing work to another thread costs more than it saves.
_MAX_THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_local = threading.local()
_lock = threading.Lock()
_call_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()


@dataclass
class _BlasLimit:
    """The process-wide limit of BLAS to one thread, which overlapping callers share."""

    holder_count: int = 0
    original_thread_count: int = 1
    restore: ExitStack = field(default_factory=ExitStack)


_blas_limit = _BlasLimit()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:  # Keyed by process: threads do not survive a fork.
    return ThreadPoolExecutor(_MAX_THREAD_COUNT, "ampkit", lambda: setattr(_local, "serial", True))


def get_thread_count() -> int:
    """Threads available here. `OMP_NUM_THREADS`, `NUMBA_NUM_THREADS` and threadpoolctl all limit it."""
    if getattr(_local, "serial", False):
        return 1
    with _lock:
        if _blas_limit.holder_count:
            return _blas_limit.original_thread_count
        return min([_MAX_THREAD_COUNT, *(library.num_threads for library in _get_blas_controller().lib_controllers)])


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Hold BLAS to one thread, without changing `get_thread_count`."""
    thread_count = get_thread_count()
    with _lock:
        if not _blas_limit.holder_count:
            _blas_limit.original_thread_count = thread_count
            _blas_limit.restore.enter_context(_get_blas_controller().limit(limits=1))
        _blas_limit.holder_count += 1
    try:
        yield
    finally:
        with _lock:
            _blas_limit.holder_count -= 1
            if not _blas_limit.holder_count:
                _blas_limit.restore.close()


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` over the threads. Inside `function`, everything runs on one thread."""
    thread_count = get_thread_count() if len(items) > 1 else 1
    if thread_count == 1:
        return [function(item) for item in items]
    slots = threading.Semaphore(thread_count)

    def run_in_slot(item: T) -> R:
        with slots:
            return function(item)

    with limit_blas_threads():
        return list(_get_pool(os.getpid()).map(run_in_slot, items))


def split_range(count: int, parts: int) -> list[slice]:
    """Cut `range(count)` into at most `parts` nearly equal, non-empty slices."""
    parts = max(1, min(parts, count))
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def split_kernel[R](kernel: Callable[..., R], count: int, cost: float, *arguments: object) -> list[R]:
    """Call `kernel(first, last, *arguments)` over `range(count)`; `cost` is rough nanoseconds per item."""
    parts = int(count * cost / _MIN_TASK_NANOSECONDS)
    pieces = split_range(count, min(parts, get_thread_count()) if parts > 1 else 1)
    return parallel_map(lambda piece: kernel(piece.start, piece.stop, *arguments), pieces)


def is_user_defined(instance: object) -> bool:
    """Return whether the class of `instance` is defined outside this package."""
    return not type(instance).__module__.startswith("ampkit.")


def get_call_lock(owner: object) -> threading.RLock:
    """Return the lock that serialises calls into a user's `owner`. All callers in this process get the same one."""
    with _lock:
        return _call_locks.setdefault(id(owner), threading.RLock())


@contextmanager
def lock_calls(owners: Iterable[object]) -> Iterator[None]:
    """Hold the call lock of each of `owners`. All callers acquire them in the same order, which avoids deadlock."""
    with ExitStack() as stack:
        for owner in sorted(owners, key=id):
            stack.enter_context(get_call_lock(owner))
        yield
