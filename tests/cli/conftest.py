import json
import shlex
import sys

import numpy as np
import pytest

import ampkit
from ampkit import cli


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in `tmp_path`, checks its exit status, and returns its JSON or stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line, expected_status=0, as_json=True):
        monkeypatch.setattr(sys, "argv", ["ampkit", *shlex.split(line), *["--json"] * as_json])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code in (expected_status if isinstance(expected_status, tuple) else [expected_status]), (
            stdout + stderr
        )
        if exit_info.value.code in (2, 130):
            assert stderr.strip().count("\n") == 0
            return stderr
        return json.loads(stdout) if as_json else stdout

    return run


@pytest.fixture
def calls(monkeypatch):
    """Replace the camera functions with the identity, and return the list of their keyword arguments."""
    recorded = []

    def return_input(image, **arguments):
        recorded.append({"image": image, **arguments})
        mean = np.asarray(image, np.result_type(image, np.float32))
        for axis in range(arguments.get("ndim", 2)):
            mean = mean.repeat(arguments.get("upsampling", 1), axis)
        learned = {"gain": 1.5, "model": "größer", "offsets": np.arange(20.0), "misfit_cause": ""}
        return ampkit.Result(mean, np.full(mean.shape, 4, np.float32), "converged", 1, "mock", 1.0, 9.0, learned, {})

    for name in ("denoise", "inpaint", "deconvolve"):
        monkeypatch.setattr(ampkit.imaging, name, return_input)
    monkeypatch.setattr("ampkit.streaming.chunks.compute_fingerprint", lambda *values: "0" * 64)
    monkeypatch.setattr("ampkit.streaming.slices.can_run_concurrently", lambda *_: False)  # Keeps the calls in order.
    return recorded
