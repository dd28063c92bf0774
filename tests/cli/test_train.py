import os
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ampkit
from ampkit.priors.rbm import training


def test_train_resumes_after_interrupt(run_command, rng, monkeypatch):
    np.save("examples.npy", rng.random((100, 8)) * (rng.random((100, 8)) < 0.5))
    line = "train examples.npy --family support -o {}.safetensors"
    step_counts = []

    @contextmanager
    def count_steps(*arguments):
        step_counts.append(0)

        def advance(amount):
            step_counts[-1] += 1
            if len(step_counts) == 2 and step_counts[1] == step_counts[0] // 2:
                signal.raise_signal(signal.SIGINT)

        yield advance

    monkeypatch.setattr(training, "show_progress", count_steps)
    run_command(line.format("expected"))
    assert "resumes from actual.safetensors.checkpoint" in run_command(line.format("actual"), 130)
    assert os.name != "posix" or Path("actual.safetensors.checkpoint").stat().st_mode & 0o077 == 0
    run_command(line.format("actual"))
    assert step_counts[2] < 0.75 * step_counts[0]
    assert sorted(os.listdir()) == ["actual.safetensors", "examples.npy", "expected.safetensors"]
    noisy = rng.random(8)
    actual, expected = (ampkit.load_prior(f"{name}.safetensors").denoise(noisy, 0.3) for name in ("actual", "expected"))
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-5)


@pytest.mark.parametrize("family", ["mixture", "auto --time-limit 0.01"])
def test_train_learns_from_windows_of_recording(run_command, rng, family):
    recording = np.sin(0.3 * np.arange(2000)) + 0.01 * rng.standard_normal(2000)
    np.savetxt("recording.csv", recording, header="volts", comments="")
    assert run_command(f"train recording.csv --window 32 --family {family} -o prior.safetensors")["shape"] == [32]
    expected = np.sin(0.3 * np.arange(32) + 1)
    denoised = ampkit.load_prior("prior.safetensors").denoise(expected + 0.3 * rng.standard_normal((50, 32)), 0.3)
    assert np.mean((denoised.mean - expected) ** 2) < 0.3**2 / 5
