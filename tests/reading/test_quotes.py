"""Unmatched quotes never merge rows, and quoted cells keep their line breaks."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mf_torch.errors import UserError
from mf_torch.io import read_ratings
from mf_torch.io.formats import quoting, text
from tests.reading.helpers import get_error_message, read, read_titles

ROWS = [(str(n // 5), str(n % 8), float(n % 5 + 1)) for n in range(60)]


def format_reviews(notes, separator="\t", note_position=3, header=True):
    """Format ROWS with a free-text column at `note_position`, quoting nothing."""
    table = [(["user", "item", "rating"], "review")] * header
    table += [([u, i, f"{r:g}"], notes.get(n, "fine")) for n, (u, i, r) in enumerate(ROWS)]
    return "".join(
        separator.join([*cells[:note_position], note, *cells[note_position:]]) + "\n"
        for cells, note in table
    )


@pytest.mark.parametrize("block_bytes", [97, 1 << 22])
@pytest.mark.parametrize("separator", ["\t", ",", ";", "|", "::"])
@pytest.mark.parametrize(("opening_row", "closing_row"), [(10, 30), (0, 1), (0, 59), (58, 59)])
def test_two_literal_quotes(write, monkeypatch, block_bytes, separator, opening_row, closing_row):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    notes = {opening_row: '"Best ever', closing_row: 'small at 12"'}
    for note_position in range(4):
        assert read(write(format_reviews(notes, separator, note_position))) == ROWS
    assert read(write(format_reviews(notes, separator, header=False))) == ROWS


def test_literal_quotes_in_titles(write):
    text = 'id,title\n1,"Heat\n2,Up\n3,Vinyl 12"\n4,"Two\nlines"\n'
    assert read_titles(write(text)) == {
        "1": '"Heat',
        "2": "Up",
        "3": 'Vinyl 12"',
        "4": "Two\nlines",
    }


@pytest.mark.parametrize("note_position", range(4))
@pytest.mark.parametrize(
    "note", ['"a\nb"', '"With 2, 3, 4, 5\nor 6, 7, 8, 9\n"', '"x\n""x""\n\ny"']
)
def test_multiline_cells_with_literal_quotes(write, small_batches, note_position, note):
    notes = dict.fromkeys(range(0, 60, 2), note) | {7: 'a 12" one', 21: '"Best ever'}
    assert read(write(format_reviews(notes, ",", note_position))) == ROWS


def test_ambiguous_quote_error_reports_opening_line(write):
    text = format_reviews({10: '"Best ever', 20: "fine\nand more", 30: 'small at 12"'})
    assert "line 12: a quote opens here" in get_error_message(write(text))


def test_literal_quote_does_not_mask_too_long_row(write):
    assert "line 12" in get_error_message(
        write(format_reviews({10: '"Best, they said', 11: '12"'}, ","))
    )


def test_literal_quotes_are_scanned_in_linear_time(write, monkeypatch):
    scan_lengths = []
    split = quoting._split_quoted

    def record_scan(text, position, separator):
        cells, end = split(text, position, separator)
        scan_lengths.append(end - position)
        return cells, end

    monkeypatch.setattr(quoting, "_split_quoted", record_scan)
    text = "user\titem\trating\ta\tb\n" + '1\t2\t3\t12"\t"Best\n' * 2000
    assert len(read(write(text))) == 2000
    assert sum(scan_lengths) < 30 * len(text)


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    notes=st.dictionaries(
        st.integers(0, 59),
        st.sampled_from(['"', '"so', '12"', '""', '"a" b', 'a "b', ' "', '"a\nb"', '"a"""', '\\"'])
        | st.text('"a 1', max_size=4),
        min_size=2,
    ),
    separator=st.sampled_from([",", ";", "\t", "|", "::"]),
    note_position=st.integers(0, 3),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_random_quotes_lose_no_row(write, small_batches, notes, separator, note_position, line_end):
    path = write(format_reviews(notes, separator, note_position).replace("\n", line_end))
    if any("\n" in note for note in notes.values()):  # only a multiline note can be ambiguous
        try:
            read_ratings(path)
        except UserError as error:
            assert ", line " in str(error)
            return
    assert read(path) == ROWS
