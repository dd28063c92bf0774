"""Draw the README's picture: python tools/figure_mri.py DATA. It runs `ampkit mri` on the first `mri-4x` problem."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "benchmarks"))

from imaging_problems import build_problems  # noqa: E402

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "kspace.npy"), build_problems(Path(sys.argv[1]), "mri-4x")[0].peer_inputs["kspace"])
        picture = ROOT.resolve() / "docs" / "images" / "brain.png"
        command = [sys.executable, "-m", "ampkit", "mri", "kspace.npy", "-o", "brain.npz", "--picture", picture]
        subprocess.run(command, cwd=directory, check=True)
