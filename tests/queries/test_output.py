import csv
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from mf_torch.cli.output import print_frames
from mf_torch.io.spreadsheet import escape_formulas, write_csv
from tests.queries.models import build_model


def render_frames(frames, output_format):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdout", stdout := io.StringIO())
        print_frames(frames, output_format)
    return stdout.getvalue()


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.text() | st.text("=-5\"',\n\r\\ "), max_size=3), min_size=1, max_size=3)
)
def test_any_text_round_trips_through_each_format(blocks):
    frames = [pd.DataFrame({"id": pd.Series(block, dtype="string"), "n": 1}) for block in blocks]
    texts = [text for block in blocks for text in block]
    assert json.loads(render_frames(frames, "json")) == [{"id": text, "n": 1} for text in texts]
    rows = csv.DictReader(io.StringIO(render_frames(frames, "csv"), newline=""))
    assert all(row["id"] in (text, f"'{text}") for row, text in zip(rows, texts, strict=True))
    assert render_frames(frames, "table").count("\n") == 2 + len(texts)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("float32", [0.1, 123.456, 1.234567e-12]), ("float64", [1 / 3, 1.234567890123e-12])],
)
def test_json_floats_neither_gain_nor_lose_digits(dtype, values):
    frame = pd.DataFrame({"score": [*values, np.nan]}, dtype=dtype)
    assert [row["score"] for row in json.loads(render_frames([frame], "json"))] == [*values, None]


def test_escape_formulas_escapes_formulas_but_not_numbers():
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\tx", "\r=1", " =1", "-5\n=1"]
    non_formulas = ["-5", "+3.5", "-1e-5", "007", "a=b", ""]
    escaped = escape_formulas(pa.array(formulas + non_formulas)).to_pylist()
    assert escaped == [f"'{text}" for text in formulas] + non_formulas


def test_write_csv_takes_mixed_columns(tmp_path):
    write_csv(pd.DataFrame({"k": [8, "=x", None], "rmse": [0.5, -1, np.nan]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == 'k,rmse\n"8",0.5\n"\'=x",-1\n,\n'


def test_table_text_is_untruncated_escaped_and_aligned(saved, command):
    lines = command("similar", 20, "-n", 99, "--min-ratings", 1).splitlines()
    assert len(lines) == 2 + 48 and len(set(map(cell_len, lines))) == 1
    assert any(r"[bold]Loud[/bold] \x1b[31mand\nred" in line for line in lines)
    command("similar", 8)
    assert "Loud" in command.err and "\x1b" not in command.err


def test_table_formats_counts_as_integers():
    frame = pd.DataFrame({"metric": ["rmse", "ratings"], "value": [0.91234, 20000]})
    assert render_frames([frame], "table").splitlines()[2:] == [
        "rmse     0.9123",
        "ratings   20000",
    ]


def test_ids_are_identical_in_every_format(tmp_path, command):
    items = ["007", "7", "NA", "1e5", "9007199254740993", "9007199254740992", "-5", "-n1x", "=1+1"]
    build_model(np.ones((2, 9)), users=["-u", "null"], items=items).save(tmp_path)
    query = ["similar", "--all", "-n", 1, "--run", tmp_path]

    assert sorted(row["query"] for row in command.rows(*query)) == sorted(items)
    assert sorted(line.split()[0] for line in command(*query).splitlines()[2:]) == sorted(items)
    assert "spreadsheet" not in command.err
    rows = csv.DictReader(io.StringIO(command(*query, "--format", "csv")))
    assert sorted(row["query"] for row in rows) == sorted([*items[:-2], "'-n1x", "'=1+1"])
    assert command.err.count("spreadsheet") == 1

    for item in items:
        (row,) = command.rows("predict", "-u", item, "--run", tmp_path)
        assert (row["user"], row["item"]) == ("-u", item) and row["known_user"] & row["known_item"]
