import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import mf_torch
from mf_torch.cli import queries
from mf_torch.cli.main import main

QUERIES = ["similar", "predict", "recommend", "evaluate", "export"]


def list_imported_modules(*commands):
    """Run `commands` in a new interpreter, and return the names of the imported modules."""
    script = (
        "import contextlib, sys; from mf_torch.cli.main import main\n"
        f"for words in {commands}:\n"
        "    try: main(words)\n"
        "    except SystemExit as stop: assert not stop.code\n"
        "print(*sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(process.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "query"),
    [
        ("similar matrix -n 3", lambda m: m.similar("matrix", 3)),
        ("similar --all --min-ratings 9", lambda m: pd.concat(m.similar_all(min_ratings=9))),
        ("similar 20 --only items.txt", lambda m: m.similar(20, only=[1, 2, 3])),
        ("predict 4 2", lambda m: m.predict(pairs=pd.DataFrame({"user": [4], "item": [2]}))),
        ("predict --pairs test.csv --raw", lambda m: m.predict(pd.read_csv("test.csv"), raw=True)),
        ("recommend 29 -n5", lambda m: m.recommend(29, 5)),
        ("recommend 4 --exclude items.txt", lambda m: m.recommend(4, exclude=[1, 2, 3])),
        ("recommend --all", lambda m: pd.concat(m.recommend_all())),
        ("recommend --ratings history.csv", lambda m: m.recommend(ratings={1: 5, 20: 2})),
        ("evaluate test.csv --threshold 3", lambda m: m.evaluate("test.csv", threshold=3)),
    ],
)
def test_the_command_and_the_api_agree(model, saved, command, arguments, query):
    Path("items.txt").write_text("1\n2\n3\n")
    Path("history.csv").write_text("item,rating\nStar Wars,5\n20,2\n")
    Path("test.csv").write_text("user,item,rating\n1,2,5\n3,4,3\n5,999,4\n")
    actual = pd.DataFrame(command.rows(*arguments.split()))
    expected = query(model).reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-6)
    assert "Using outputs/run" in command.err


def test_export_writes_a_file_and_nothing_on_stdout(saved, command):
    assert command("export", "out.parquet") == ""
    assert "--overwrite" in command.fails("export", "out.parquet")
    command("export", "out.parquet", "--overwrite")
    assert len(pd.read_parquet("out.parquet")) == 30 + 50


def test_export_format_is_set_only_by_the_extension(saved, command):
    assert "unrecognized arguments" in command.fails("export", "out.npz", "--format", "csv")
    assert not Path("out.npz").exists()
    command("export", "out.parquet")
    assert Path("out.parquet").read_bytes().startswith(b"PAR1")


def test_query_on_a_sweep_uses_its_best_job(saved, command):
    command("train", "-m", "k=1,8", "epochs=9", "ranker=none", "hydra.sweep.dir=outputs/sweep")
    assert command.rows("similar", "Space Opera 1")[0]["query"] == "1"
    assert "outputs/sweep/k=8, the winner" in command.err


def test_column_error_suggests_valid_flags(saved, command):
    Path("odd.csv").write_text("a,b,c,d\n4,x,2,1\n0,y,3,1\n")
    message = command.fails("evaluate", "odd.csv", "--user-column", "nope")
    assert "--user-column" in message and "data." not in message
    flags = [
        "--user-column",
        "d",
        "--item-column",
        "2",
        "--rating-column",
        "a",
        "--missing",
        "-1,0",
    ]
    actual = {row["metric"]: row["value"] for row in command.rows("evaluate", "odd.csv", *flags)}
    assert (actual["ratings"], actual["unknown_ratings"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("similar", "required"),
        ("similar 1 --all", "not allowed"),
        ("similar 1 -n -3", "whole number"),
        ("similar 1 -n -x", "invalid integer value: '-x'"),
        ("similar Warz", "closest titles"),
        ("similar 1 --run nowhere", "nowhere is not a directory"),
        ("similar 1 --only absent.txt", "absent.txt"),
        ("predict 1", "Give a user and an item"),
        ("predict 1 2 --pairs a.csv", "Give a user and an item"),
        ("recommend unknown", "--ratings"),
        ("recommend", "Give users"),
        ("recommend 1 --all", "or else --all"),
        ("recommend 1 --explain", "ranker=ials"),
        ("similar 1 --by ranking", "compares by both or ratings"),
        ("evaluate absent.csv", "absent.csv"),
    ],
)
def test_invalid_arguments_print_an_error_and_no_output(saved, command, arguments, message):
    assert message in command.fails(*arguments.split())


def test_options_are_accepted_between_user_and_item(saved, command):
    assert command.rows("predict", 4, "--title", 7)[0]["item"] == "6"


@pytest.mark.parametrize("name", QUERIES)
def test_help_has_an_example(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"  mf-torch {name} " in capsys.readouterr().out.partition("examples:")[2]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mf-torch {mf_torch.__version__}\n"


def test_help_imports_no_heavy_dependency():
    imported = list_imported_modules(
        ["--help"], ["--version"], *([name, "--help"] for name in QUERIES)
    )
    assert not imported & {"torch", "numpy", "pandas", "pyarrow", "hydra"}


def test_queries_do_not_import_torch_and_single_queries_do_not_import_numba(saved):
    Path("test.csv").write_text("user,item,rating\n1,2,5\n3,4,3\n")
    single_queries = [
        "similar matrix",
        "predict 1 2",
        "recommend 1",
        "recommend --ratings test.csv",
    ]
    imported = list_imported_modules(*map(str.split, single_queries))
    assert "numpy" in imported and not imported & {"numba", "hydra", "scipy", "pydantic", "torch"}
    bulk_queries = [
        "evaluate test.csv",
        "export a.npz",
        "recommend --all",
        "predict --pairs test.csv",
    ]
    assert "torch" not in list_imported_modules(*map(str.split, bulk_queries))


def test_keyboard_interrupt_exits_silently(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(queries, "run", interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["similar", "1"])
    assert capsys.readouterr() == ("", "")


def test_broken_pipe_exits_silently(saved, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(SystemExit, match="141"):
            main(["recommend", "--all", "--run", str(saved)])
    assert capsys.readouterr().err == ""


def test_missing_value_error_names_the_flag(saved, command):
    rows = (
        f"{row // 50},{row % 50},{99 if row % 7 == 0 else 1 + row % 5}\n" for row in range(1500)
    )
    Path("coded.csv").write_text("user,item,rating\n" + "".join(rows))
    message = command.fails("evaluate", "coded.csv")
    assert "--missing=99" in message and "--missing=none" in message
    assert " 1500\n" in command("evaluate", "coded.csv", "--missing=none")
    command("evaluate", "coded.csv", "--missing=99")
    assert "Left out 215" in command.err
