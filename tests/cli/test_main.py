import subprocess
import sys

import numpy as np
import pytest

from ampkit.io.atomic import lock_output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recover missing.npy --matrix A.npy -o x.npz", "missing.npy"),
        ("recover y.npz -o x.npz", "--matrix"),
        ("recover y.npz --matrix A.npy -o y.npz", "is an input"),
        ("recover y.npz --matrix A.npy -o missing/x.npz", "cannot write missing/x.npz"),
        ("recover y.npz --matrix A.npy -o x.docx", "cannot write x.docx"),
        ("recover y.npz --matrix A.npy -o x.png", "cannot write x.png"),
        ("recover y.npz --matrix A.npy -o x.npz --prior mnist-grbm", "784"),
        ("recover y.npz --matrix A.npy -o x.npz --prior missing", "shipped prior"),
        ("recover y.npz --matrix A.npy -o x.npz --channel poisson:a", "--channel must"),
        ("recover y.npz --matrix A.npy -o x.npz --shape big", "--shape must"),
        ("recover y.npz --matrix A.npy -o x.npz --order X", "--order must"),
        ("recover y.npz --matrix A.npy -o x.npz --decimal x", "--decimal must"),
        ("recover nan.npy --matrix A.npy -o x.npz", "nan.npy: expected a finite value at measurement 1"),
        ("recover y.npz --matrix nan.npy -o x.npz", "nan.npy: the matrix must be finite"),
        ("recover y.npz --matrix A.npy -o x.npz --device abacus", "abacus"),
        ("denoise A.npy -o x.npz --prior total-variation --device abacus", "abacus"),
        ("recover future.npz -o x.npz", "upgrade ampkit"),
        ("train A.npy -o p.safetensors", "at least 20"),
        ("evaluate y.npz A.npy", "not a result"),
        ("plan --density 0.1 --size 100000 --target-db -90 --noise-var 0.01", "-90"),
        ("phase-diagram --rates a:b -o d.png", "--rates must"),
    ],
)
def test_main_reports_bad_input_and_writes_nothing(run_command, line, message, tmp_path):
    np.savez("y.npz", np.ones(3))
    np.save("A.npy", np.eye(3, 5))
    np.save("nan.npy", np.full((3, 1), np.nan))
    np.savez("future.npz", ampkit_measurements_version=2)
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run_command(line, 2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files


@pytest.mark.parametrize(
    "line",
    [
        "recover A.npy --matrix A.npy -o x.npz",
        "train A.npy --family mixture -o x.safetensors",
        "phase-diagram -o x.npz",
    ],
)
def test_main_rejects_locked_output(run_command, line):
    np.save("A.npy", np.eye(3, 5))
    with lock_output(line.split()[-1]):
        assert "locked by another running job" in run_command(line, 2)


def test_help_imports_no_numerical_library():
    program = (
        "import sys; from ampkit.cli import app; app(['--help'], standalone_mode=False); print(sorted(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "phase-diagram" in stdout
    assert not any(f"'{name}'" in stdout for name in ("numpy", "numba", "scipy", "matplotlib", "rich"))
