"""Running independent tasks in this process, in local worker processes or on a Dask cluster."""

import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from ampkit.backend.threads import get_thread_count, parallel_map

if TYPE_CHECKING:
    from distributed import Client

_TASKS_PER_WORKER = 2  # Queued ahead. More hides the latency of reading the input, and costs memory.
_MAX_ATTEMPT_COUNT = 3  # If this many pools break with no result between, a task itself is the cause.
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class LocalWorkers:
    """`count` single-threaded processes on this machine. They open no port."""

    count: int


class LocalThreads:
    """The threads of this process."""


type TaskClient = LocalWorkers | LocalThreads | Client | None


@contextmanager
def open_client(scheduler: str | None, worker_count: int | None) -> Iterator[TaskClient]:
    """Yield the client for `map_tasks`: a Dask client, local workers, or None if both arguments are None.

    Raises:
        ValueError: If both `scheduler` and `worker_count` are given.
        OSError: If no scheduler responds at the address `scheduler`.
        ImportError: If `scheduler` is given and Dask is not installed.
    """
    if scheduler is None:
        yield None if worker_count is None else LocalWorkers(worker_count)
        return
    if worker_count is not None:
        raise ValueError("expected --scheduler or --workers, got both")
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise ImportError("--scheduler requires Dask: install ampkit's 'cluster' extra") from None
    # Dask logs a traceback for each failure that `map_tasks` reports in one line.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    with client:
        yield client


def map_tasks[Key, Item, Value](
    client: TaskClient, function: Callable[[Item], Value], items: Iterable[tuple[Key, Item]]
) -> Generator[tuple[Key, Value]]:
    """Yield `(key, function(item))` for each `(key, item)`, in order of completion.

    Only a few items are read ahead, `function` is sent once to each worker, and a lost worker's tasks run again.

    Args:
        client: Local workers or threads, a `distributed.Client`, or None to run one at a time.
        function: A picklable callable.
        items: Keys, which stay in this process, and picklable arguments.

    Raises:
        OSError: If the scheduler is lost, the cluster has no worker, or a task repeatedly kills its worker.
    """
    if client is None:
        return ((key, function(item)) for key, item in items)
    if isinstance(client, LocalThreads):
        return _map_on_threads(function, iter(items))
    if isinstance(client, LocalWorkers):
        return _map_on_processes(client.count, function, iter(items))
    return _map_on_dask(client, function, iter(items))


def _map_on_threads[Key, Item, Value](
    function: Callable[[Item], Value], items: Iterator[tuple[Key, Item]]
) -> Generator[tuple[Key, Value]]:
    def run_item(entry: tuple[Key, Item]) -> Value | Exception:
        try:
            return function(entry[1])
        except Exception as error:  # Raised after the values that precede it.
            return error

    group_size = 1  # The first item runs alone, and fills the caches that all share.
    while group := list(islice(items, group_size)):
        for (key, _), outcome in zip(group, parallel_map(run_item, group), strict=True):
            if isinstance(outcome, Exception):
                raise outcome
            yield key, outcome
        group_size = get_thread_count()


def _initialize_worker(directory: str) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")})
    threadpool_limits(1)  # For the libraries that were loaded before the environment changed.
    threading.Thread(target=exit_with_parent, daemon=True).start()


@cache
def _load_function(directory: Path) -> Any:
    return pickle.loads((directory / "function").read_bytes())


def _run_task(path: Path, item: object) -> None:
    """Return the value through a private file: a worker that dies while it writes to the pool's pipe hangs the pool."""
    value = _load_function(path.parent)(item)
    with path.open("wb") as file:
        pickle.dump(value, file)


def _map_on_processes[Key, Item, Value](
    worker_count: int, function: Callable[[Item], Value], items: Iterator[tuple[Key, Item]]
) -> Generator[tuple[Key, Value]]:
    with TemporaryDirectory(prefix="ampkit-", ignore_cleanup_errors=True) as directory:
        Path(directory, "function").write_bytes(pickle.dumps(function))
        tasks = ((Path(directory, str(index)), entry) for index, entry in enumerate(items))
        unfinished: dict[Path, tuple[Key, Item]] = {}
        failure_count = 0
        while failure_count < _MAX_ATTEMPT_COUNT:
            context = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (directory,))
            try:
                paths = {pool.submit(_run_task, path, item): path for path, (_, item) in unfinished.items()}
                while True:
                    for path, entry in islice(tasks, _TASKS_PER_WORKER * worker_count - len(paths)):
                        unfinished[path] = entry
                        paths[pool.submit(_run_task, path, entry[1])] = path
                    if not paths:
                        return
                    future = wait(paths, return_when=FIRST_COMPLETED).done.pop()
                    future.result()
                    path = paths.pop(future)
                    value = pickle.loads(path.read_bytes())
                    path.unlink()
                    failure_count = 0
                    yield unfinished.pop(path)[0], value
            except BrokenProcessPool:  # One dead worker stops the pool, so a new one takes over its tasks.
                failure_count += 1
            finally:
                pool.kill_workers()
    raise OSError(f"a worker process died {_MAX_ATTEMPT_COUNT} times in a row: for more memory, lower --workers")


def _return_argument[Value](value: Value) -> Value:
    return value


def _call_function[Item, Value](function: Callable[[Item], Value], item: Item) -> Value:
    return function(item)


def _map_on_dask[Key, Item, Value](
    client: Any, function: Callable[[Item], Value], items: Iterator[tuple[Key, Item]]
) -> Generator[tuple[Key, Value]]:
    from distributed import KilledWorker, as_completed
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    def submit_task(task: Callable[..., object], *arguments: object) -> object:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(task, *arguments, pure=False)

    def fill_queue() -> None:
        capacity = _TASKS_PER_WORKER * sum(client.nthreads().values()) + 1
        for key, item in islice(items, max(0, capacity - len(keys))):
            future = submit_task(_call_function, shared_function, item)
            keys[future] = key
            completed.add(future)

    keys: dict[object, Key] = {}
    completed: Any = as_completed(loop=client.loop)  # type: ignore[no-untyped-call]
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        # A task, unlike scattered data, is restored by the scheduler when its workers die.
        shared_function = submit_task(_return_argument, function)
        fill_queue()
        for future in completed:
            yield keys.pop(future), future.result()
            fill_queue()
    except KilledWorker:
        raise OSError("a task repeatedly killed its Dask worker: check the workers' memory limit") from None
    except Exception as error:
        if isinstance(error, CancelledError | CommClosedError | ClosedClientError) or client.status != "running":
            raise OSError("lost the connection to the Dask scheduler: run the same job again to resume") from None
        if isinstance(error, TimeoutError):
            raise OSError(
                f"the cluster has had no worker for {_WORKER_TIMEOUT_SECONDS} s: start one with 'dask worker ADDRESS'"
            ) from None
        raise
