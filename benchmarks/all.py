"""Run every benchmark script: python benchmarks/all.py --data DIRECTORY. The options are passed to each script."""

import subprocess
import sys
from pathlib import Path


def find_scripts() -> list[Path]:
    """Return the scripts in this directory that print a table."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return [path for path in paths if "run_sections(__doc__" in path.read_text("utf-8") and not path.samefile(__file__)]


if __name__ == "__main__":
    failures = [path.name for path in find_scripts() if subprocess.call([sys.executable, path, *sys.argv[1:]])]
    if failures:
        sys.exit(f"Benchmark scripts failed: {', '.join(failures)}")
