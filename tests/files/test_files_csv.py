"""CSV files that can be read in two ways, beside what pandas makes of them."""

import csv

import numpy as np
import pandas as pd
import pytest
import shardfeed
from formats import refusal, samples, warned, write

TEXTS = ['say "hi" now', '"Go" she said, "now"', "a,b;c\td", "two\nlines, 2", "back\\slash", 'end"']
FRAME = pd.DataFrame({"id": range(6), "text": TEXTS, "score": np.linspace(-1, 1.5, 6)})


def records(frame):
    return frame.rename(columns=str).to_dict("records")


@pytest.mark.parametrize(
    ("written", "options"),
    [
        ({}, {}),
        ({"sep": "\t"}, {}),
        ({"quoting": csv.QUOTE_ALL}, {}),
        ({"sep": ";", "decimal": ","}, {}),
        ({"decimal": ","}, {"decimal": ","}),
        ({"sep": "\t", "decimal": ","}, {"decimal": ","}),
        ({"header": None}, {"header": False}),
        (
            {"quoting": csv.QUOTE_NONNUMERIC, "doublequote": False, "escapechar": "\\"},
            {"quote": "backslash"},
        ),
    ],
    ids=str,
)
def test_what_pandas_writes_is_read_as_pandas_reads_it(tmp_path, written, options):
    FRAME.to_csv(path := tmp_path / "a.csv", index=False, **written)
    expected = records(pd.read_csv(path, **written))
    assert [list(row.values())[1] for row in expected] == TEXTS
    assert samples(path, **options) == expected
    assert samples(path, shuffle_window=1, **options) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,0\nb.jpg,3\nc.jpg,9\n",
        "a.jpg,cat\nb.jpg,dog\n",
        "good film,pos\nbad film,neg\nfine,pos\n",
        "2026-01-01,rain\n2026-01-02,sun\n",
        "0,1\n1,5\n2,7\n",
    ],
)
def test_a_first_row_that_looks_like_data_is_warned_of(tmp_path, text):
    path = write(tmp_path / "a.csv", text)
    assert warned(path, "a.csv", "header=False") == samples(path, header=True)
    assert samples(path, header=True) == records(pd.read_csv(path))
    assert samples(path, header=False) == records(pd.read_csv(path, header=None))


@pytest.mark.parametrize("text", ["land,2019,2020\nNO,5,6\n", "0,1,2\n5,6,7\n", ",0,1\n0,0.5,1\n"])
def test_years_and_the_numbers_of_pandas_are_names(tmp_path, text):
    path = write(tmp_path / "a.csv", text)
    assert samples(path) == records(pd.read_csv(path))


def test_a_file_of_fractions_names_the_option(tmp_path):
    path = write(tmp_path / "a.csv", "1.5,0\n3.5,1\n")
    assert "header=False" in refusal(path)
    assert samples(path, header=False) == [{"0": 1.5, "1": 0}, {"0": 3.5, "1": 1}]


def test_an_index_without_a_name_is_a_column(tmp_path):
    path = write(tmp_path / "a.csv", "a,b\n0,5,6\n1,7,8\n")
    expected = records(pd.read_csv(path).reset_index(names="Unnamed: 0"))
    assert warned(path, "index") == samples(path, header=True) == expected


def test_a_repeated_name_gets_a_number(tmp_path):
    path = write(tmp_path / "a.csv", "x,x,y,x\n1,2,3,4\n")
    assert warned(path, '"x.1"') == samples(path, header=True) == records(pd.read_csv(path))


def test_a_question_mark_in_the_first_row_is_data(tmp_path):
    path = write(tmp_path / "a.csv", "kind,age\ncat,?\ndog,3\nhen,4\nowl,5\n")
    assert warned(path, '"?"') == records(pd.read_csv(path))


def test_a_backslash_before_a_quote_is_warned_of(tmp_path):
    path = write(tmp_path / "a.csv", 'text,y\n"say \\"hi\\" now",1\nplain,2\n')
    assert warned(path, "line 2", 'quote="backslash"') == samples(path, quote="double")
    assert samples(path, quote="backslash")[0]["text"] == 'say "hi" now'


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize(
    "texts",
    [['"Go" she said', "plain"], ['"Opens', "plain", 'closes"'], ['"Whole"', 'a 5" disk']],
    ids=["trailed", "merged", "mixed"],
)
def test_quotes_that_are_text_are_warned_of(tmp_path, texts, delimiter):
    lines = [f"{number}{delimiter}{text}\n" for number, text in enumerate(texts)]
    path = write(tmp_path / "a.csv", f"id{delimiter}text\n" + "".join(lines))
    assert warned(path, "line 2", 'quote="none"') == records(pd.read_csv(path, sep=delimiter))
    assert [row["text"] for row in samples(path, quote="none")] == texts


def test_a_quote_that_is_never_closed_names_the_option(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n0\t"Never closed\n1\tplain\n')
    assert 'quote="none"' in refusal(path)
    assert samples(path, quote="none") == records(pd.read_table(path, quoting=csv.QUOTE_NONE))


def test_a_comma_between_tabs_may_be_a_list(tmp_path):
    labels = ["4,27", "3", "0,10"]
    path = write(tmp_path / "a.tsv", "text\tlabels\n" + "".join(f"x\t{one}\n" for one in labels))
    assert warned(path, '"labels"', 'decimal="."') == samples(path, decimal=",")
    assert [row["labels"] for row in samples(path, decimal=".")] == labels


def test_options_that_confirm_the_reading_keep_a_saved_state_good(tmp_path):
    path = write(tmp_path / "a.csv", "a,b\n1,2\n")
    with shardfeed.load(path, workers=1) as loader:
        state = loader.state_dict()
    with shardfeed.load(path, workers=1, header=True, quote="double") as loader:
        assert loader.state_dict() == state
