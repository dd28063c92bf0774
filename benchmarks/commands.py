"""The command line and large jobs"""

import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
from harness import load_test_images, make_row, run_sections, simulate_measurements, time_call

import ampkit


def start_python(line, options, environment=None, **keywords):
    threads = {"OMP_NUM_THREADS": str(options.threads), "OPENBLAS_NUM_THREADS": str(options.threads)}
    environment = os.environ | threads | (environment or {})
    return subprocess.Popen(
        [sys.executable, *shlex.split(line)], stdout=subprocess.DEVNULL, env=environment, **keywords
    )


def time_python(line, options, repeat_count=1, warm_up=False, **keywords):
    """Return the seconds that `python LINE` takes. Exit status 3 only means that some signals did not converge."""

    def run_python():
        if (status := start_python(line, options, **keywords).wait()) not in (0, 3):
            raise RuntimeError(f"python {line} exited with status {status}")

    return time_call(run_python, repeat_count, warm_up=warm_up)[1]


@contextmanager
def enter_temporary_directory():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        yield


def benchmark_startup(options):
    digits = load_test_images(options.data / "mnist", 1)
    time_warm = partial(time_python, options=options, repeat_count=3, warm_up=True)
    with enter_temporary_directory():
        peers = {"importing Numba and SciPy": time_warm("-c 'import numba, scipy'")}
        yield make_row("`ampkit --help`", time_warm("-m ampkit --help"), peers, unit=" s", digits=2)
        import_seconds = time_warm("-c 'import ampkit.cli, ampkit.streaming'")
        for prior, row_count in ((None, 400), ("mnist-grbm", 78)):
            y, A = simulate_measurements(digits, row_count)
            np.savez("scan.npz", y=y, A=A)
            line = f"-m ampkit recover scan.npz:y --matrix scan.npz:A -o x.npz {f'--prior {prior}' if prior else ''}"
            peers = {"imports and `recover` alone": import_seconds + time_call(partial(ampkit.recover, y, A, prior))[1]}
            label = f"`ampkit recover`, one digit, {f'`{prior}`' if prior else 'no prior'}"
            yield make_row(label, time_warm(line), peers, unit=" s", digits=2)


def benchmark_commands(options):
    digits = load_test_images(options.data / "mnist", 300)
    with enter_temporary_directory():
        seconds = time_python("-m ampkit demo", options, environment={"NUMBA_CACHE_DIR": "empty"})
        yield make_row("`ampkit demo`, including compilation", seconds, unit=" s", digits=2)
        np.save("x.npy", digits.reshape(-1, 28, 28))
        for line in (
            "measure x.npy -o y.npz",
            "train x.npy --family mixture -o prior.safetensors",
            "recover y.npz --prior prior.safetensors -o result.npz",
            "evaluate result.npz x.npy",
            "info result.npz",
            "plan --density 0.1 --size 100000",
            "phase-diagram -o diagram.png",
            *(f"demo {kind}" for kind in ("digits", "photo", "mri", "ct")),
        ):
            label = f"`ampkit {line}`{', 300 digits' * ('.np' in line)}"
            yield make_row(label, time_python(f"-m ampkit {line}", options), unit=" s", digits=2)


def benchmark_instruments(options):
    data = shlex.quote(str(options.data.resolve()))
    with enter_temporary_directory():
        for line in (
            "mri {}mri/espirit.cfl",
            "mri {}mri/spiral.mat",
            "ct {}ct/tooth.h5",
            "ct {}ct/htc2022_07a_full.mat",
            "deconvolve {0}lensless/hand.tif --psf {0}lensless/psf.tif --boundary zero",
        ):
            seconds = time_python(f"-m ampkit {line.format(data + '/')} -o result.npz", options)
            yield make_row(f"`ampkit {line.format('')}`", seconds, unit=" s", digits=2)


def benchmark_large_file(options):
    rng = np.random.default_rng(0)
    A = ampkit.operators.random_matrix(1000, 100, seed=rng)
    x = ampkit.priors.GaussBernoulli(0.1).sample((5000, 100), rng)
    block = x @ A.T + 0.01 * rng.standard_normal((5000, 1000))
    with enter_temporary_directory():
        np.save("A.npy", A)
        with open("y.npy", "wb") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": (500_000, 1000)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(100):
                block.tofile(file)
        limit_memory = partial(resource.setrlimit, resource.RLIMIT_AS, (2_000_000_000,) * 2)
        seconds = time_python("-m ampkit recover y.npy --matrix A.npy -o x.h5", options, preexec_fn=limit_memory)
        with h5py.File("x.h5") as result:
            mse = np.mean((result["mean"][495_000:] - x) ** 2)
    yield make_row("4 GB of measurements with 2 GB of address space", f"{seconds:.0f} s, MSE {mse:.1e}")


def wait_for_chunks(chunk_count, process):
    while len(list(Path("killed.npz.parts").glob("[0-9]*.npy"))) < chunk_count:
        if process.poll() is not None:
            raise RuntimeError("the job ended before it could be killed")
        time.sleep(0.02)


def benchmark_workers(options):
    y, A = simulate_measurements(np.tile(load_test_images(options.data / "mnist", 10_000), (6, 1)), 78)
    with enter_temporary_directory():
        np.save("y.npy", y)
        np.save("A.npy", A)
        line = "-m ampkit recover y.npy --matrix A.npy --prior mnist-grbm --noise-var 1e-8"
        one, two = (time_python(f"{line} --workers {count} -o {count}.npz", options) for count in (1, 2))
        yield make_row("60,000 digits, whole command, `--workers 2`", two, {"`--workers 1`": one}, unit=" s")

        process = start_python(f"{line} --workers 2 -o killed.npz", options, start_new_session=True)
        wait_for_chunks(5, process)
        max(psutil.Process(process.pid).children(), key=lambda child: child.cpu_times().user).kill()
        wait_for_chunks(20, process)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        time_python(f"{line} --workers 2 -o killed.npz", options)
        expected = np.load("1.npz")["mean"]
        for label, name in (("two workers", "2.npz"), ("a worker and then the command killed", "killed.npz")):
            difference = np.abs(np.load(name)["mean"] - expected).max()
            yield make_row(f"largest difference from one worker's result: {label}", difference)


if __name__ == "__main__":
    run_sections(
        __doc__, benchmark_startup, benchmark_commands, benchmark_instruments, benchmark_large_file, benchmark_workers
    )
