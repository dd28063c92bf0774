from pathlib import Path

import pytest


def test_plan_matches_spinodal(run_command):
    report = run_command("plan --density 0.1 --size 100000 --picture plan.png")
    assert report["rate"] == pytest.approx(0.2075, abs=1e-3)
    assert Path("plan.png").exists()


def test_phase_diagram_removes_checkpoint(run_command):
    assert run_command("phase-diagram --rates 0.1,0.9 --densities 0.2,0.3 --size 100 --trials 3 -o d.png")["exact"] == 6
    assert [path.name for path in Path().iterdir()] == ["d.png"]
