"""Run the scripts in examples/ and the code blocks of the README and the manual, each file in a temporary directory.

A page's Python blocks share one namespace, and its shell blocks run after them. A block after `<!-- not run -->` is
skipped. Pass paths to run only those files.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"(<!-- not run -->\n+)?^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}


def build_commands(path: Path) -> list[list[str]]:
    """Return the commands that run a script, or the code blocks of a Markdown page."""
    if path.suffix == ".py":
        return [[sys.executable, str(path.resolve())]]
    sources = dict.fromkeys(INTERPRETERS, "")
    for skip_marker, language, source in CODE_BLOCK_PATTERN.findall(path.read_text("utf-8")):
        if not skip_marker:
            sources[language] += source
    return [[*INTERPRETERS[language], source] for language, source in sources.items() if source]


def run_file(path: Path) -> bool:
    """Run the code of one file, and return whether all of it succeeded."""
    print("running", path, flush=True)
    with tempfile.TemporaryDirectory() as directory:
        return all(
            subprocess.call(command, cwd=directory, stdout=subprocess.DEVNULL) == 0 for command in build_commands(path)
        )


if __name__ == "__main__":
    default_paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*.py"))]
    failures = [str(path) for path in [*map(Path, sys.argv[1:])] or default_paths if not run_file(path)]
    if failures:
        sys.exit(f"Examples failed: {', '.join(failures)}")
