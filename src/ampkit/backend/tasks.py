"""Running independent tasks in this process, in local worker processes or on a Dask cluster."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

if TYPE_CHECKING:
    from distributed import Client

_TASKS_PER_WORKER = 2  # Queued ahead. More hides the latency of reading the input, and costs memory.
_MAX_ATTEMPT_COUNT = 3  # Per task. If this many workers die, the task itself is the cause.
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class LocalWorkers:
    """`count` single-threaded processes on this machine. They communicate over pipes, and open no port."""

    count: int


type TaskClient = LocalWorkers | Client | None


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
        client: Local workers, a `distributed.Client`, or None to run in this process.
        function: A picklable callable.
        items: Keys, which stay in this process, and picklable arguments.

    Raises:
        OSError: If the scheduler is lost, the cluster has no worker, or a task repeatedly kills its worker.
    """
    if client is None:
        return ((key, function(item)) for key, item in items)
    if isinstance(client, LocalWorkers):
        return _map_on_processes(client.count, function, iter(items))
    return _map_on_dask(client, function, iter(items))


def _serve_tasks(connection: Connection) -> None:
    """Receive a function, then reply to each item with `(value, exception)`, until the parent closes or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")})
    with suppress(EOFError, OSError):
        function = connection.recv()
        threadpool_limits(1)  # For the libraries that were loaded before the environment changed.
        while True:
            item = connection.recv()
            try:
                reply: tuple[object, Exception | None] = function(item), None
            except Exception as error:
                reply = None, error
            connection.send(reply)


class _ProcessPool:
    """One worker process, with its own pipe, for each thread that calls `run_task`.

    `ProcessPoolExecutor` shares one result pipe, so a killed worker breaks the pool, or hangs it if it was writing.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._pickled_function = pickle.dumps(function)
        self._connections: dict[int, Connection] = {}
        self._processes: list[BaseProcess] = []
        self._lock, self._is_closed = threading.Lock(), False

    def run_task(self, item: object) -> Any:
        thread = threading.get_ident()
        for _ in range(_MAX_ATTEMPT_COUNT):
            connection = self._connections.get(thread) or self._start_worker()
            try:
                if self._connections.pop(thread, None) is None:
                    connection.send_bytes(self._pickled_function)
                connection.send(item)
                value, error = connection.recv()
            except EOFError, OSError:
                continue
            self._connections[thread] = connection
            if error is not None:
                raise error
            return value
        raise OSError(f"a worker process died {_MAX_ATTEMPT_COUNT} times on one task: for more memory, lower --workers")

    def _start_worker(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        connection, worker_connection = context.Pipe()
        with self._lock, worker_connection:
            if self._is_closed:
                raise CancelledError
            process = context.Process(target=_serve_tasks, args=(worker_connection,), daemon=True)
            process.start()
            self._processes.append(process)
        return connection

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.kill()
            process.join()


def _map_on_processes[Key, Item, Value](
    worker_count: int, function: Callable[[Item], Value], items: Iterator[tuple[Key, Item]]
) -> Generator[tuple[Key, Value]]:
    keys: dict[Future[Value], Key] = {}
    with ThreadPoolExecutor(worker_count) as threads, closing(_ProcessPool(function)) as pool:
        while True:
            for key, item in islice(items, _TASKS_PER_WORKER * worker_count - len(keys)):
                keys[threads.submit(pool.run_task, item)] = key
            if not keys:
                return
            future = wait(keys, return_when=FIRST_COMPLETED).done.pop()
            yield keys.pop(future), future.result()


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
