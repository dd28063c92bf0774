import json
import math
import multiprocessing
import os
import subprocess
import sys
import time
from multiprocessing.connection import wait

import psutil
import pytest

from ampkit.backend.tasks import LocalThreads, LocalWorkers, map_tasks, open_client

ITEMS = [(index, float(index**2)) for index in range(20)]
EXPECTED = {index: float(index) for index in range(20)}


@pytest.fixture(autouse=True)
def join_workers():
    """The pool kills its workers, and does not wait for them."""
    yield
    for worker in multiprocessing.active_children():
        worker.join(10)


def test_local_threads_yield_values_before_exception(monkeypatch):
    monkeypatch.setattr("ampkit.backend.tasks.get_thread_count", lambda: 4)
    results = map_tasks(LocalThreads(), math.sqrt, [*ITEMS[:3], (3, -1.0)])
    assert [next(results) for _ in range(3)] == [(0, 0), (1, 1), (2, 2)]
    with pytest.raises(ValueError, match="-1"):
        next(results)


def test_local_workers_open_no_socket():
    with open_client(None, 2) as client:
        results = map_tasks(client, math.sqrt, ITEMS)
        first = next(results)
        workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
        assert len(workers) == 2
        assert [worker.net_connections("inet") for worker in workers] == [[], []]
        assert dict([first, *results]) == EXPECTED


def test_local_workers_survive_killed_worker():
    results = map_tasks(LocalWorkers(1), math.sqrt, ITEMS)
    first = next(results)
    (worker,) = multiprocessing.active_children()
    worker.kill()
    assert sorted([first, *results]) == sorted(EXPECTED.items())


def test_local_workers_report_repeated_crash():
    with pytest.raises(OSError, match="died 3 times"):
        list(map_tasks(LocalWorkers(1), os._exit, [(0, 1)]))


def test_local_workers_exit_with_killed_parent():
    program = (
        "import math, time; from ampkit.backend.tasks import *; "
        "results = map_tasks(LocalWorkers(1), math.sqrt, [(0, 1.0), (1, 4.0)]); print(next(results), flush=True); "
        "time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        parent.stdout.readline()
        workers = [child for child in psutil.Process(parent.pid).children() if "spawn_main" in str(child.cmdline())]
        parent.kill()
        assert len(workers) == 1
        assert parent.stdout.read() == b""  # The pipe ends once every process that inherited it has exited.


def test_local_workers_propagate_exception():
    with pytest.raises(ValueError, match="-1"):
        list(map_tasks(LocalWorkers(1), math.sqrt, [(0, -1.0)]))
    sentinels = [worker.sentinel for worker in multiprocessing.active_children()]
    assert all(wait([sentinel], 10) for sentinel in sentinels)


@pytest.fixture
def start_dask(tmp_path):
    """Return a function that starts a Dask scheduler or worker on the loopback interface."""
    processes, scheduler_file = [], tmp_path / "scheduler.json"

    def start_process(role):
        arguments = {"scheduler": ["--port", "0"], "worker": ["--no-nanny", "--nthreads", "1"]}[role]
        arguments += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", role, "--scheduler-file", scheduler_file, *arguments]
        processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        deadline = time.monotonic() + 60
        while not (scheduler_file.exists() and scheduler_file.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.1)
        return processes[-1], json.loads(scheduler_file.read_text())["address"]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def test_dask_survives_lost_worker_and_reports_lost_scheduler(start_dask, capfd):
    (scheduler, address), (worker, _) = start_dask("scheduler"), start_dask("worker")
    with (
        pytest.raises(OSError, match="lost the connection to the Dask scheduler"),
        open_client(address, None) as client,
    ):
        results = map_tasks(client, math.sqrt, ITEMS)
        first = next(results)
        worker.kill()
        start_dask("worker")
        assert dict([first, *results]) == EXPECTED

        results = map_tasks(client, time.sleep, [(index, 0.5) for index in range(20)])
        next(results)
        scheduler.kill()
        list(results)
    assert "Traceback" not in capfd.readouterr().err
