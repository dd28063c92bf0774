import csv
import datetime

import numpy as np
import openpyxl
import pandas
import pytest

from ampkit.io import fast_csv, read_array, tables, text
from ampkit.io.cells import parse_number
from ampkit.io.orientation import read_measurements
from ampkit.io.reading import read_column_names

TABLE = [[1.5, -2.0, 3e-3], [4.25, 5.0, 6.0]]
PAIRS = [[1.5, 10.0], [-2.25, 20.0], [3.0, 30.0]]
COLUMN = [1.5, -2.25, 3.0]


@pytest.fixture(params=["rows", "chunks"])
def read_text(request, tmp_path, monkeypatch):
    """Read text as a small file is read, and as a large one is: both must give one result."""
    if request.param == "blocks":
        monkeypatch.setattr(text, "MIN_FAST_PATH_BYTES", 0)
        monkeypatch.setattr(fast_csv, "MAX_CHUNK_CELLS", 4)

    def read(content, column=None, encoding="utf-8", **options):
        (path := tmp_path / "Y.CSV").write_bytes(content.encode(encoding))
        return read_array(path if column is None else f"{path}:{column}", **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2,3e-3\n4.25,5,6\n",
        "a,b,c\r\n1.5, -2, 0.003\r\n\r\n,,\r\n4.25, 5, 6",
        "Run 7, 2026\n\nx;y;z\n1,5;-2;0,003\n4,25;5;6;\n",
        "# comment\n  1.5   -2  3E-3  # first\n4.25 5 6\n",
        "1,5 -2 0,003\n4,25 5 6\n",
        "1.5\t\u22122\t0.003\n4.25\t5\t6\n",
        '"1,5","-2","0,003"\n"4,25","5","6"\n',
        "1.5|-2|0.003\r4.25|5|6\r",
        ",0,1,2\n0,1.5,-2,0.003\n1,4.25,5,6\n",
        '"","V1","V2","V3"\n"1",1.5,-2,0.003\n"2",4.25,5,6\n',
        '"V1" "V2" "V3"\n"1" 1.5 -2 0.003\n"2" 4.25 5 6\n',
        "Run summary\n1.5 -2 0.003\n4.25 5 6\n",
        ",a,b,c,\n,1.5,-2,0.003,\n,4.25,5,6,\n",
        "0.15D+01 -0.2D+01 0.3D-02\n4.25d0 5 6\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_array_accepts_dialect(content, encoding, read_text):
    assert read_text(content, encoding=encoding).tolist() == TABLE


@pytest.mark.parametrize(
    "content",
    [
        ",a,b\n4,1.5,10\n9,-2.25,20\n17,3.0,30\n",
        "Run 7, day two, north\n,a,b\n4,1.5,10\n9,-2.25,20\n17,3.0,30\n",
        '"","a","b"\n"s1",1.5,10\n"s2",-2.25,20\n"s3",3,30\n',
        "Spectrum\n>>>>>Begin<<<<<\n1.5\t10\n-2.25\t20\n3\t30\n>>>>>End<<<<<\n",
        "t,y\n,V\n1.5,10\n-2.25,20\n3,30\n",
        "Gain,2\nOffset,0\nt,y\n1.5,10\n-2.25,20\n3,30\nTotal,60\n",
        "Gain,2\n\n1.5,10\n-2.25,20\n3,30\n",
        "key: 12\n" * 40 + "1.5;10\n-2.25;20\n3;30\n",
    ],
)
def test_read_array_skips_row_names_preamble_and_footer(content, read_text):
    assert read_text(content).tolist() == PAIRS


@pytest.mark.parametrize(
    "content",
    [
        "t,y,note\n1,1.5,\n2,-2.25,\n3,3.0,\n",
        "t,y,note\n1,1.5\n2,-2.25,lamp 2 failed\n3,3.0\n",
        "t,gap,Y\n1,,1.5\n2,7,-2.25\n,,3.0\n",
        "time,y\n2024-03-01 10:00:00,1.5\n2024-03-01 10:00:01,-2.25\n2024-03-01T10:00:02Z,3\n",
        "sample,y\nleaf,1.5\nroot,-2.25\nstem,3\nTotal,2.25\n",
        'sample,y\n"leaf; young",1.5\n"two\nlines",-2.25\n#dropped,9\nstem,3\n',
        "Gain,2\nsample,y\nleaf,1.5\nroot,-2.25\nstem,3\nExported by the instrument\n",
        "# y z\n1.5 10\n-2.25 20\n3 30\n",
        "# z y\n10,1.5\n20,-2.25\n30,3\n",
        "#,y\n1,1.5\n2,-2.25\n3,3\n",
        "t,y\ns,V\n1,1.5\n2,-2.25\n3,3\n",
        "t;y\n01.03.2024;1,5\n02.03.2024;-2,25\n03.03.2024;3\n",
        '"y" "z"\n"a" 1.5 1\n"b" -2.25 1\n"c" 3 1\n',
        "y\n1.5\n-2.25\n3\n>>>End<<<\n",
    ],
)
def test_read_array_selects_named_column(content, read_text):
    assert read_text(content, "y").tolist() == COLUMN


def test_read_array_takes_only_numeric_column(read_text):
    assert read_text("time,y,note\n10:00:00,1.5,ok\n10:00:01,-2.25,\n10:00:02,3,ok\n").ravel().tolist() == COLUMN


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
        ("1,5\n2,25\n", {"decimal": "."}, [[1, 5], [2, 25]]),
        ("a,b\n1,5\n2,25\n", {}, [[1, 5], [2, 25]]),
        ("400.125,5\n401.125,25\n", {}, [[400.125, 5], [401.125, 25]]),
        ("-588,45\n1.344,09\n", {}, [[-588.45], [1344.09]]),
        ("79.916\n12.500\n", {"decimal": ","}, [[79916], [12500]]),
        ("1,234;2\n3;4\n", {"decimal": "."}, [[1234, 2], [3, 4]]),
        ("400;1.234,5\n401;7\n", {}, [[400, 1234.5], [401, 7]]),
        ("1+2i,(3-1j)\n", {}, [[1 + 2j, 3 - 1j]]),
        ("0,1\n1.5,2.5\n", {"header": True}, [[1.5, 2.5]]),
        ("0,1\n1.5,2.5\n", {"header": False}, [[0, 1], [1.5, 2.5]]),
        ("0\n1.5\n0\n", {}, [[0], [1.5], [0]]),
    ],
)
def test_read_array_settles_ambiguity(content, options, expected, read_text):
    assert read_text(content, **options).tolist() == expected


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        ("1,2,3\n4,5\n", None, "ragged: line 2"),
        ("1,2\n3,4\n5,6,7\n", None, "ragged: line 3"),
        ("1,2,3\n4,oops,6\n", None, "line 2, column 2, got 'oops'"),
        ("1,oops,3\n4,5,6\n", None, "line 1, column 2, got 'oops'"),
        ("1.5,,3\n4,5,6\n", None, "column 2, got an empty cell"),
        ("1.5\n2.5\noops\n", None, "line 3, column 1, got 'oops'"),
        ("y\nabout 1.5\n2.5\n3.5\n", None, "line 2"),
        ("1.5,2\n2.5,3\na,b\n3.5,4\n", None, "line 3, column 1, got 'a'"),
        ("1,5\n2,25\n", None, "one number or two.*--decimal"),
        ("1,234;2\n3;4\n", None, "decimals or thousands.*--decimal"),
        ("0,1,2\n0.5,0.1,0.7\n", None, "header or data.*--header"),
        ("0\n1.5\n-2.25\n3.0\n", None, "header or data.*--header"),
        ("1,(2.5)\n3,4\n", None, r"got '\(2.5\)'"),
        ("#DIV/0!\n3\n4\n", None, "line 1, column 1, got '#DIV/0!'"),
        ("1,2\n#N/A,3\n4,5\n", None, "line 2, column 1, got '#N/A'"),
        ("just words\n", None, "no table"),
        ("name,a,b\nleaf,1.5,2\nroot,2.5,3\n", None, "got 'leaf': select a column"),
        ("name,y\nleaf,\nroot,2.5\nstem,3.5\n", "y", "line 2, column 2, got an empty cell"),
        ("name,y\nleaf,1.5\nroot,2.5\nstem,\n", "y", "line 4, column 2, got an empty cell"),
        ("time (s) y z\n1 2 3\n4 5 6\n", "y", "4 names, but line 2 has 3"),
        ("y,y\n1.5,2\n", "y", "found 2"),
        ("a,b\n1.5,2\n", "y", "the header has a, b"),
        ('y,note\n1.5,a\n2.5,"b\n3.5,c\n', "y", "closing quote"),
    ],
)
def test_read_array_names_fault(content, column, message, read_text):
    with pytest.raises(ValueError, match=f"Y.CSV: .*{message}"):
        read_text(content, column)


@pytest.mark.parametrize(
    ("last_line", "message"), [("1.5,,x", "column 3, got 'x'"), ("1.5,7,2", "ragged"), ("1.5", "ragged")]
)
def test_read_array_finds_fault_beyond_sample(last_line, message, read_text, monkeypatch):
    monkeypatch.setattr(tables, "_SAMPLE_CHARACTERS", 20)
    with pytest.raises(ValueError, match=message):
        read_text("1.5,,2\n" * 20 + last_line + "\n1.5,,2\n")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("0.1234-100", 0.1234e-100), ("1'234.5", 1234.5), ("1\u00a0234", 1234), ("１．５", 1.5), ("2.5-", -2.5)]
    + [(cell, None) for cell in ("1_2", "2024-03", "1.5.2", "12 34", "3d2", "--")],
)
def test_parse_number_formats(cell, expected):
    assert parse_number(cell) == expected


@pytest.mark.parametrize("seed", range(12))
def test_read_array_inverts_pandas(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((30, 1 + seed % 4)) * 10.0 ** rng.integers(-9, 9, (30, 1))
    separator, decimal = [(",", "."), (";", ","), ("\t", ".")][seed % 3]
    frame = pandas.DataFrame(values, rng.permutation(99)[:30], list("abcd"[: values.shape[1]]))
    frame.to_csv(path := tmp_path / "y.csv", sep=separator, decimal=decimal, index=seed % 5 < 3)
    np.testing.assert_array_equal(read_array(path), values)
    assert read_column_names(path) == list(frame.columns)
    monkeypatch.setattr(text, "MIN_FAST_PATH_BYTES", 0)
    monkeypatch.delattr(tables, "parse_rows")  # A regular file must not need the slow parser.
    np.testing.assert_array_equal(read_array(path), values)


def test_read_measurements_uses_length_and_rejects_axis(tmp_path, rng):
    y = rng.standard_normal(10)
    with (path := tmp_path / "y.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("nm", "signal"), *zip(range(400, 410), y, strict=True)])
    with pytest.raises(ValueError, match="like an axis"):
        read_measurements(path, 10)
    batch = read_measurements(f"{path}:signal", 10)
    assert (batch.rows.tolist(), batch.names) == ([y.tolist()], ["signal"])
    path.write_text("0\n5\n3\n")
    assert read_measurements(path, 3).rows.tolist() == [[0, 5, 3]]
    assert read_measurements(path, 2).rows.tolist() == [[5, 3]]
    path.write_text(",0,1\n0,1.5,2.5\n1,3.5,4.5\n")
    assert read_measurements(f"{path}:1", 2).rows.tolist() == [[2.5, 4.5]]


def test_read_array_selects_sheet_and_column(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet("Run 1")
    for row in [["Run 7"], [], [None, "y", "z"], *([None, *pair] for pair in PAIRS)]:
        sheet.append(row)
    workbook.save(path)
    assert read_array(path, decimal=",").tolist() == PAIRS
    sheet = workbook.create_sheet("Run 2")
    for row in [["time", "y", "w"], [datetime.datetime(2024, 3, 1), 7, 1], [datetime.datetime(2024, 3, 2), 8, "#N/A"]]:
        sheet.append(row)
    workbook.save(path)
    assert read_array(f"{path}:run 1/y").tolist() == COLUMN
    assert read_array(f"{path}:Run 2/y").tolist() == [7, 8]
    assert read_array(f"{path}:z").tolist() == [10, 20, 30]
    for name, message in [("y", "several.*Run 1/y, Run 2/y"), ("w", "line 3, column 3, got '#N/A'"), ("v", "no sheet")]:
        with pytest.raises(ValueError, match=message):
            read_array(f"{path}:{name}")
