import json
import shlex
import sys

import pytest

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
