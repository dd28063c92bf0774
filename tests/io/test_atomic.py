import os
import subprocess
import sys

import pytest

from ampkit.io.atomic import atomic_write, create_private_directory, lock_output

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")


def get_mode(path):
    return path.stat().st_mode & 0o777


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o664])
def test_atomic_write_preserves_mode(tmp_path, mode):
    path = tmp_path / "result.npz"
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert get_mode(temporary) == 0o600
    assert (get_mode(path), path.read_text()) == (mode, "new")
    assert path.stat().st_mtime > 0


@posix_only
def test_atomic_write_applies_umask_unless_private(tmp_path):
    (tmp_path / "reference").touch()
    with atomic_write(tmp_path / "default"), atomic_write(tmp_path / "private", private=True):
        pass
    assert get_mode(tmp_path / "default") == get_mode(tmp_path / "reference")
    assert get_mode(tmp_path / "private") == 0o600


def test_atomic_write_keeps_previous_file_on_failure(tmp_path):
    path = tmp_path / "result.npz"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary:
        temporary.write_text("partial")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_lock_output_refuses_second_job_and_removes_lock_file(tmp_path):
    with lock_output(tmp_path / "out.npz"), lock_output(tmp_path / "other.npz"):
        for _ in range(2):  # A refused job must not remove the holder's lock.
            with pytest.raises(OSError, match="another running job"), lock_output(f"{tmp_path}/./out.npz"):
                pass
    assert not list(tmp_path.iterdir())


def test_lock_output_is_released_by_killed_process(tmp_path):
    program = "import os, ampkit.io.atomic as a\nwith a.lock_output('out.npz'): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    with lock_output(tmp_path / "out.npz"):
        pass
    assert not list(tmp_path.iterdir())


@posix_only
def test_create_private_directory_restricts_mode(tmp_path):
    (tmp_path / "existing").mkdir(0o755)
    assert [get_mode(create_private_directory(tmp_path / name)) for name in ("new", "existing")] == [0o700] * 2
