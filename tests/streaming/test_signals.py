import subprocess
import sys

import numpy as np
import pytest

import ampkit
from ampkit.backend.tasks import LocalWorkers
from ampkit.streaming import chunks, signals


@pytest.fixture
def batch_problem(sparse_problem, tmp_path, monkeypatch):
    """Return a file of twelve signals that streams in six chunks, its matrix, and the mean from one `recover` call."""
    A = sparse_problem[1]
    y = ampkit.priors.GaussBernoulli(0.05).sample((12, 400), 1) @ A.T
    np.save(tmp_path / "y.npy", y)
    monkeypatch.setattr(signals, "_CHUNK_ENTRY_COUNT", 800)
    return tmp_path / "y.npy", A, ampkit.recover(y, A).mean


def test_recover_file_resumes_in_another_process(batch_problem, tmp_path, monkeypatch):
    (source, A, expected), output = batch_problem, tmp_path / "out.npz"
    np.save(tmp_path / "A.npy", A)
    program = """
import os, ampkit
from ampkit.streaming import chunks, signals
signals._CHUNK_ENTRY_COUNT, write_chunk = 800, chunks._write_chunk
chunks._write_chunk = lambda path, *arguments: os._exit(9) if path.stem == "3" else write_chunk(path, *arguments)
ampkit.recover_file("y.npy", "A.npy", "out.npz")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    for changed_A, options in ((A, {"noise_var": 1.0}), (A + 1e-9, {})):
        with pytest.raises(ValueError, match="different job"):
            ampkit.recover_file(source, changed_A, output, **options)

    written, write_chunk = [], chunks._write_chunk
    monkeypatch.setattr(
        chunks, "_write_chunk", lambda path, *rest: (written.append(path.stem), write_chunk(path, *rest))
    )
    assert ampkit.recover_file(source, A, output)["status"] == {"converged": 12}
    assert written == ["3", "4", "5"]
    np.testing.assert_allclose(np.load(output)["mean"], expected, atol=1e-9)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["A.npy", "out.npz", "y.npy"]


def test_recover_file_is_independent_of_workers(batch_problem, tmp_path):
    source, A, expected = batch_problem
    ampkit.recover_file(source, A, tmp_path / "out.h5", client=LocalWorkers(2))
    np.testing.assert_allclose(ampkit.io.read_array(f"{tmp_path}/out.h5:mean"), expected, atol=1e-9)
