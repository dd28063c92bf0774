import os

import numpy as np
import pytest

from ampkit.streaming.chunks import ChunkedJob, run_chunks

CHUNK_COUNT = 4


class SquareJob:
    """Squares the rows of `inputs`, one row per chunk, and records which chunks it computes."""

    def __init__(self, output):
        self.output, self.directory = output, output.with_name(output.name + ".parts")
        self.inputs = np.arange(CHUNK_COUNT * 3.0).reshape(CHUNK_COUNT, 1, 3)

    def run(self, settings="settings", interrupt_at=None):
        computed = []

        def compute(chunk):
            if chunk[0] == interrupt_at:
                raise KeyboardInterrupt
            computed.append(chunk[0])
            return {"mean": chunk[1] ** 2, "status": np.array(["converged"])}

        job = ChunkedJob(compute, lambda index: (index, self.inputs[index]), CHUNK_COUNT, CHUNK_COUNT, settings)
        with run_chunks(job, self.output, None, False) as fields:
            np.testing.assert_array_equal(list(fields["mean"].read()), self.inputs**2)
        assert not self.directory.exists()
        return computed

    def interrupt(self):
        with pytest.raises(KeyboardInterrupt):
            self.run(interrupt_at=2)


@pytest.fixture
def job(tmp_path):
    job = SquareJob(tmp_path / "out.npz")
    job.interrupt()
    return job


def test_run_chunks_resumes_missing_chunks(job):
    assert job.run() == [2, 3]


def test_run_chunks_rejects_other_settings(job):
    with pytest.raises(ValueError, match="different job"):
        job.run("other settings")
    assert job.run() == [2, 3]


def test_run_chunks_rejects_changed_input_of_finished_chunk(job):
    job.inputs[1, 0, 2] += 1e-9
    with pytest.raises(ValueError, match="different job"):
        job.run()


def test_run_chunks_accepts_corrected_input_of_missing_chunk(job):
    job.inputs[3] += 1
    assert job.run() == [2, 3]


def test_run_chunks_preserves_foreign_files(job):
    (job.directory / "notes.txt").write_text("notes")
    with pytest.raises(ValueError, match="different job"):
        job.run()
    assert (job.directory / "notes.txt").read_text() == "notes"


def test_run_chunks_recomputes_damaged_chunk(job, rng):
    content = (job.directory / "0.npz").read_bytes()
    variants = [b"", content[:4], content[:-1], bytes(len(content))]
    for bit in rng.integers(8 * len(content), size=20):
        variants.append(bytearray(content))
        variants[-1][bit // 8] ^= 1 << bit % 8
    for variant in variants:
        (job.directory / "0.npz").write_bytes(variant)
        assert job.run() == [0, 2, 3]
        job.interrupt()


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes")
def test_run_chunks_keeps_chunks_private(job):
    assert [path.stat().st_mode & 0o077 for path in (job.directory, *job.directory.iterdir())] == [0, 0, 0]


def test_run_chunks_joins_fields_that_differ_between_chunks(tmp_path):
    learned = [{"cause": ["arc"], "dead": [[3]]}, {"gain": [2]}, {"cause": ["wrong order"], "dead": [[4, 5]]}]

    def compute(index):
        return {"status": np.array(["converged"])} | {name: np.array(value) for name, value in learned[index].items()}

    with run_chunks(ChunkedJob(compute, int, 3, 3, None), tmp_path / "out.npz", None, False) as fields:
        assert fields["cause"].to_array().tolist() == ["arc", "", "wrong order"]
        np.testing.assert_array_equal(fields["gain"].to_array(), [np.nan, 2, np.nan])
        np.testing.assert_array_equal(fields["dead"].to_array(), [[3, np.nan], [np.nan, np.nan], [4, 5]])
