import json

import numpy as np

from ampkit.cli.reporting import print_report


def test_print_report_keeps_table_cells_as_text(capsys):
    names = ["[bold]a[/]", ":smile:", "x" * 300]
    print_report({"arrays": [{"array_name": name} for name in [*names, "\x1b[2J"]]}, as_json=False)
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()] == ["array name", *names, r"\x1b[2J"]


def test_print_report_writes_strict_json(capsys):
    print_report({"values": np.array([1.5, np.nan, np.inf]), "absent": None}, as_json=True)
    assert json.loads(capsys.readouterr().out) == {"values": [1.5, None, None]}
