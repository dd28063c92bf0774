import numpy as np

from ampkit.priors.neural import has_torch


def test_info_lists_unreadable_entries_and_continues(run_command):
    np.savez("mixed.npz", objects=np.array([{}]), values=np.array([1.0, 2, 6]))
    report = run_command("info mixed.npz")
    assert report["arrays"] == [{"name": "values", "shape": [3], "type": "float64", "least": 1, "mean": 3, "most": 6}]
    assert [entry["unreadable"] for entry in report["unreadable"]] == ["objects"]
    assert "objects" in run_command("info mixed.npz", as_json=False)


def test_info_lists_shipped_priors(run_command):
    for name in run_command("info")["shipped_priors"]:
        if name != "mnist-best" or has_torch():
            assert run_command(f"info {name}")["family"]
