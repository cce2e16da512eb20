"""Dialects and encodings of delimited text."""

import csv
import io

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mf_torch.io import read_ratings
from mf_torch.io.formats import text
from tests.reading.helpers import format_csv, get_error_message, list_triples, read

ROWS = [("a", "x", 4.5), ("a", "é", 2.0), ("b", "x", 0.0)]
CLEAN = format_csv(ROWS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n \n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "::"),
        CLEAN.replace(",", " \t  ").replace("\n", " \n  "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("4.5", '"4,5"').replace("2.0", "2e0"),
        CLEAN.replace(",x", ', "x"'),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        "sep=,\n" + CLEAN,
        CLEAN.replace("rating", '"rating\n(0 to 5)"'),
        "User item rating report\n\nExported,2024-01-31\nRows,3\n" + CLEAN,
        "# user ratings by item\n" + CLEAN + "# the end\n\x1a",
        "```csv\n" + CLEAN + "```\n",
        "# " + CLEAN.replace(",", " "),
        CLEAN + ",,\nTotal,,6.5\n",
        format_csv(ROWS, header=""),
        format_csv(ROWS, header="").replace(",", "\t\t"),
        format_csv(ROWS, header="My ratings\n").replace(",", "\t"),
        format_csv(ROWS, header="% bip weighted\n").replace(",", " "),
        format_csv([(n, *row) for n, row in enumerate(ROWS)], header=",0,1,2\n"),
    ],
)
def test_dialects_and_encodings(write, content):
    assert read(write(content)) == ROWS


def test_a_spreadsheet_export(write):
    rows = read_ratings(
        write(
            "Ratings export\r\n\r\nUser ID;Item ID;Rating;Date\r\na;x;4,5;31.01.2024\r\n"
            "a;y;2;01.02.2024\r\n\r\nb;x;3,5;02.02.2024\r\nb;y;1;03.02.2024\r\n;;;\r\n"
        )
    )
    assert list_triples(rows) == [("a", "x", 4.5), ("a", "y", 2), ("b", "x", 3.5), ("b", "y", 1)]
    assert rows.columns == {
        "user": "User ID",
        "item": "Item ID",
        "rating": "Rating",
        "time": "Date",
    }
    assert rows.left_out == {}


@pytest.mark.parametrize(
    "items",
    [
        ["007", "7", "NA", "1e5", "9007199254740993", "9007199254740992"],
        ["7", "007", "0", "00"],
        ["7", "0x7"],
        ["0", "-0", "-5"],
        ["7", "+7"],
        ["7", "7.0"],
        ["7", "4294967303"],
        ["=1+1", "#1", '12" single', "a:b"],
    ],
)
def test_id_text_is_preserved(write, items):
    rows = [("u", item, 1) for item in items]
    assert read(write(format_csv(rows))) == rows
    assert read(write(format_csv(rows).replace(",", "::"))) == rows


def test_integer_ids_that_pandas_saved_as_floats(write):
    assert read(write("user,item,rating\n1.0,7,4\n,8,3\n20.0,7,2\n")) == [
        ("1", "7", 4),
        ("20", "7", 2),
    ]


def test_unmatched_quote_merges_no_rows(write):
    text = 'user\titem\trating\treview\na\tx\t1\t"So good\nb\ty\t2\tfine\nc\tz\t3\ta 12" one\tr\n'
    assert "line 4" in get_error_message(write(text))
    text = text.replace("\tr\n", "\n")
    assert read(write(text)) == [("a", "x", 1), ("b", "y", 2), ("c", "z", 3)]


def test_quotes_escaped_with_backslashes(write):
    text = '"User-ID";"ISBN";"Book-Rating"\n"1";"05\\"";"0"\n"2";"\\"06\\" b";"7"\n'
    assert read(write(text)) == [("1", '05"', 0), ("2", '"06" b', 7)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_first_non_ascii_character_in_a_later_block(write, small_batches, encoding):
    rows = [(f"u{n}", "x", 1) for n in range(300)] + [("señor", "€ à", 2)]
    assert read(write(format_csv(rows).encode(encoding))) == rows


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("a,y,five", "'five'"),
        ("a,y,inf", "'inf'"),
        ("a,y,1e39", "'1e39'"),
        ("a,y,#DIV/0!", "'#DIV/0!'"),
        ("a,y", "truncated"),
        ("a,y,4,5", "too long"),
        ('a,y,"1,250"', "thousands"),
        ("a," + "y" * 1001 + ",1", "longer than 1,000"),
    ],
)
def test_invalid_row_error_reports_line(write, row, expected_message):
    message = get_error_message(
        write(f"user,item,rating\na,x,4\n{row}\nb,x,3\nb,y,1\n", "bad-rating.csv")
    )
    assert "bad-rating.csv, line 3" in message
    assert expected_message in message


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row", ["a,y,five,", "a,y"])
def test_lines_are_counted_across_blocks_blanks_and_quotes(write, small_batches, end, row):
    above = "Title\n\nuser,item,rating,note\n" + 'a,x,4,"two\nlines"\n\n' * 100
    path = write((above + row + "\nb,x,1,\n").replace("\n", end))
    assert f"line {above.count(chr(10)) + 1}:" in get_error_message(path)


def test_line_longer_than_limit_is_rejected(write, small_batches, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 2048)
    assert "limit" in get_error_message(write(CLEAN + "a," * 5000))


IDS = st.one_of(
    st.integers(0, 30).map(str),
    st.text("07abNAé€ ,;|:\"'\n", min_size=1, max_size=6).map(str.strip).filter(bool),
)


@settings(
    max_examples=250,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking a table takes minutes
    suppress_health_check=list(HealthCheck),
)
@given(
    rows=st.lists(
        st.tuples(IDS, IDS, st.integers(-40, 40).map(lambda n: n / 4)), min_size=1, max_size=60
    ),
    separator=st.sampled_from([",", ";", "\t", "|", "::", " ", "   "]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    decimal=st.sampled_from(".,"),
    order=st.permutations(range(4)),
    has_header=st.booleans(),
)
def test_random_tables_in_random_dialects(
    write, small_batches, rows, separator, quoting, line_end, encoding, decimal, order, has_header
):
    if not has_header:  # without a header: the default order, and no ambiguous separator
        order = range(3)
        rows = [(f"u{len(user)}", item, rating) for user, item, rating in rows]
    table = [["User ID", "movieId", "STARS", "note"]] * has_header
    table += [
        [user, item, f"{rating:g}".replace(".", decimal), user] for user, item, rating in rows
    ]

    def quote(cell):
        text = io.StringIO()
        csv.writer(text, delimiter=separator[0], quoting=quoting).writerow([cell])
        return text.getvalue().removesuffix("\r\n")

    text = "".join(
        separator.join(quote(row[position]) for position in order) + line_end for row in table
    )
    assert read(write(text.encode(encoding)), missing=[]) == rows
