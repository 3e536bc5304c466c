import csv
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from openpyxl.xml.constants import SHEET_MAIN_NS

import dissonance as dn
from dissonance import DissonanceError
from dissonance.io.classes import read_classes
from dissonance.io.photos import ImageNames
from dissonance.io.tables import Column, format_csv, read_grid, read_table, reject_invalid_rows, write_table
from dissonance.io.text import decode_text
from dissonance.io.tidy import RECOGNITIONS
from dissonance.lenses.causality.read.pairs import read_pairs

LAYOUT = (Column("participant"), Column("rank", "integer"), Column("seconds", "number", required=False))


def read_content(tmp_path, text, layout=LAYOUT):
    (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(tmp_path / "t.csv", layout)


def save_workbook(tmp_path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    return book, tmp_path / "t.xlsx"


def test_joined_files_repeat_their_header(tmp_path):
    table = read_content(tmp_path, "participant,rank\n007,1\n\ufeffParticipant,Rank\n007,1\n")
    assert table.to_dict("index") == {row: {"participant": "007", "rank": 1} for row in (2, 4)}


@pytest.mark.parametrize(
    ("written", "expected"),
    [("1.0 1 20.0 007 NA", "1 1 20 007 NA"), ("1.0 1.1 2", "1.0 1.1 2"), ("1.0 1.00", "1.0 1.00")],
)
def test_ids_that_were_floats(tmp_path, written, expected):
    text = "participant,rank\n" + "".join(f"{name},1\n" for name in written.split())
    assert read_content(tmp_path, text)["participant"].tolist() == expected.split()
    assert (
        read_content(tmp_path, text, [Column("participant", as_written=True)]).squeeze().tolist()
        == written.split()
    )


def test_only_the_last_optional_cells_may_be_left_off(tmp_path):
    table = read_content(
        tmp_path, 'participant,rank,seconds,note\na,1\nb,2,"1,5","two\nlines"\nc,3,"1,250"\n'
    )
    np.testing.assert_equal(table["seconds"].to_numpy(), [np.nan, 1.5, 1.25])


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_truncated_row_is_not_read_as_an_empty_cell(tmp_path, end):
    with pytest.raises(DissonanceError, match="row 3: fewer cells"):
        read_content(tmp_path, "participant,image,ordering,segments\na,x,human,\na,y,hum" + end, RECOGNITIONS)


def test_rows_that_a_column_does_not_select_are_not_checked(tmp_path):
    layout = [Column("stimulus"), Column("truth", selects=True)]
    table = read_content(tmp_path, 'stimulus,truth\n"<p>\nHello",\ncat.png,cat\n', layout)
    assert (table["stimulus"].tolist(), table.skipped) == (["cat.png"], 1)


def test_hidden_sheets_are_skipped_and_merged_cells_are_filled(tmp_path):
    header = ["participant", "rank"]
    data = [[], [None, *header], [None, "007", 1], [None, None, 2], [None, 8, 1]]
    book, path = save_workbook(tmp_path, notes=[["Pilot"]], old=[header, ["x", 1]], data=data)
    with pytest.raises(DissonanceError, match="several sheets: 'old', 'data'"):
        read_table(path, LAYOUT)
    book["old"].sheet_state = "hidden"
    book["data"].merge_cells("B3:B4")
    book.save(path)
    assert read_table(path, LAYOUT)["participant"].to_dict() == {3: "007", 4: "007", 5: "8"}


def test_a_spreadsheet_error_is_not_an_empty_cell(tmp_path):
    _, path = save_workbook(tmp_path, data=[["participant", "rank", "seconds"], ["a", 1, "#DIV/0!"]])
    with pytest.raises(DissonanceError, match="row 2: seconds is '#DIV/0!'"):
        read_table(path, LAYOUT)


def test_a_dataframe_with_a_named_index():
    frame = pd.DataFrame({"Rank": [1.0, 2.0], "other": [[], {}]}, pd.Index([7.0, 8], name="participant"))
    assert read_table(frame, LAYOUT).to_numpy().tolist() == [["7", 1], ["8", 2]]


@pytest.mark.parametrize("read_file", [read_grid, read_classes, read_pairs, dn.read_image])
@pytest.mark.parametrize("source", [None, 3, {"rank": [1]}, [1], b"t.csv", np.zeros(2), "absent.csv", "a\0"])
def test_an_invalid_path_is_rejected(read_file, source):
    with pytest.raises(DissonanceError):
        read_file(source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("participant,place\na,1\n", "needs a header with the columns .participant, rank.*'place'"),
        ("title\n\nparticipant,rank\na,1\nb,first\n", "t.csv, row 5: rank is 'first', not a number"),
        ("participant,rank\na,1.5\n", "row 2: rank is '1.5', not a whole number"),
        ('participant,rank\na,"1,000"\n', "thousands separators"),
        ("participant,rank\n,1\n", "row 2: participant is empty"),
        ("participant,rank,seconds\na,1,1,5\n", "row 2: more cells than the header"),
        ("participant,rank,Rank\na,1,2\n", "2 columns named 'rank'"),
        ('rank,participant\n1,"a\n2,b\n', "row 2: a quote is left open"),
        ('participant,rank,note\na,1,"big\nb,2,\nc,3,"small\nd,4,\n', "row 2: a quote is left open"),
        ('participant,rank,seconds\na,1,1.5\nb,1,"1,250"\n', "row 3: seconds is '1,250'.*thousands"),
        ("participant;rank;seconds\na;1;1,5\nb;1;1.250\n", "row 3: seconds is '1.250'.*thousands"),
        ("participant;rank;seconds\na;1;1.250,5\n", "thousands"),
        ("participant,rank,seconds\na,1,2\nb,1", "row 3: fewer cells"),
        ("participant,rank\n#REF!,1\n", "a spreadsheet's error"),
        ("participant,rank\na,1\n".encode("utf-16-le"), "Save it as CSV UTF-8"),
        ("participant,rank\nZoë,1\n".encode() + "Zoë,2\n".encode("cp1252"), "mixes UTF-8 with another"),
        ("participant,rank\na,1\nb,1\0\0\0", "is damaged"),
        ("participant rank seconds\na 1 2\nb  2\n", "row 3: fewer cells"),
        (b"participant,rank\n\x81\x8d,1\n", "Save it as UTF-8"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(DissonanceError, match=message):
        read_content(tmp_path, text)


@pytest.mark.parametrize(
    "text", ["1,5;2\n3;4,5\n", "1.5 2\t\n3   4.5\t\n", "1.5,2\n3,4.5", "1,5 2\n3 4,5\n", "1.5, 2\n3, 4.5"]
)
def test_grid_without_a_header(tmp_path, text):
    (tmp_path / "g.txt").write_text(text)
    assert read_grid(tmp_path / "g.txt").replace(",", ".", regex=True).to_numpy().tolist() == [
        ["1.5", "2"],
        ["3", "4.5"],
    ]


@pytest.mark.parametrize("text", ["dose\n1,5\n2,25\n", "1,5\n2\n3,25\n"])
def test_one_column_with_decimal_commas(tmp_path, text):
    (tmp_path / "g.csv").write_text(text)
    assert read_grid(tmp_path / "g.csv").squeeze().tolist() == text.split()


def test_grid_width_is_that_of_the_widest_row(tmp_path):
    (tmp_path / "g.csv").write_text("1,2\n" * 60 + "3,4,5\n6\n")
    assert read_grid(tmp_path / "g.csv").tail(3).sum(axis=1).tolist() == ["12", "345", "6"]


@pytest.mark.parametrize(
    "text",
    ["oak\nlabel\nash, Fraxinus\n", "2,ash\n0,oak\n1,label\n", "no\tspecies\n1\toak\n2\tlabel\n3\tash\n"],
)
def test_class_names_in_a_list(tmp_path, text):
    (path := tmp_path / "classes.txt").write_text(text)
    assert read_classes(path).names == ["oak", "label", "ash"]
    path.write_text("index,name\n0,oak\n2,ash\n")
    with pytest.raises(DissonanceError, match="row 3: the index is 2"):
        read_classes(path)


def test_a_class_is_not_taken_for_a_header(tmp_path):
    (path := tmp_path / "classes.csv").write_text("first class\nlabel\nname tag\n")
    assert read_classes(path).names == ["first class", "label", "name tag"]
    path.write_text("Class\nlabel\nname tag\n")
    assert read_classes(path).names == ["label", "name tag"]
    path.write_text("My trees\n\noak\nash\n")
    with pytest.raises(DissonanceError, match="row 1: this could be a title or a class"):
        read_classes(path)


def test_an_image_whose_zeros_a_spreadsheet_dropped():
    names = ImageNames({image: f"{image}.jpg" for image in ("007", "08", "8", "01", "001")})
    assert [names.find(name) for name in "781"] == [["007"], ["8"], ["001", "01"]]


def test_the_extension_selects_the_output_format(tmp_path):
    table = pd.DataFrame({"id": ["007"], "label": ["NA"]})
    write_table(tmp_path / "t.TSV", table)
    assert (tmp_path / "t.TSV").read_bytes() == b"id\tlabel\n007\tNA\n"
    with pytest.raises(DissonanceError, match=r"\.csv or \.tsv"):
        write_table(tmp_path / "t.xlsx", table)
    assert not (tmp_path / "t.xlsx").exists()


def test_formulas_are_escaped_but_negative_numbers_are_not():
    table = pd.DataFrame({"guess": ["=1+1", "@x", "-1", "-1+1"], "n": [-1.5, 0, np.nan, 2]})
    assert format_csv(table) == "guess,n\n'=1+1,-1.5\n'@x,0.0\n-1,\n'-1+1,2.0\n"


@given(st.lists(st.text("=+-@',;\"é0 aN", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_text_round_trips(tmp_path_factory, names):
    assume(not {"0,0", "-0,0"} & set(names))  # These are whole numbers with a decimal comma.
    path = tmp_path_factory.mktemp("tables") / "t.csv"
    write_table(path, pd.DataFrame({"participant": names, "rank": 1}))
    assert read_table(path, LAYOUT)["participant"].tolist() == names


@given(st.text("=+-@',;\t\n\"1a ", min_size=1))
def test_no_spreadsheet_finds_a_formula_whatever_its_separator(guess):
    written = format_csv(pd.DataFrame({"n": [1], "guess": [guess]}))
    for separator in ",;\t":
        for row in csv.reader(io.StringIO(written), delimiter=separator):
            assert not [cell for cell in row if re.match(r" *[-=+@]", cell) and not re.fullmatch("-1+", cell)]


def test_formulas_behind_a_space_or_semicolon(tmp_path):
    guesses = ["x;=1+1", " =2+2"]
    written = format_csv(pd.DataFrame({"participant": guesses, "rank": 1}))
    assert written == "participant,rank\nx;'=1+1,1\n' =2+2,1\n"
    assert read_content(tmp_path, written)["participant"].tolist() == guesses


@given(st.lists(st.lists(st.text('a1,;" é'), min_size=1, max_size=5), max_size=70), st.sampled_from(",;\t"))
def test_ragged_rows_are_split_as_they_were_written(tmp_path_factory, rows, separator):
    rows = [["first", *row] for row in [["row"], *rows]]
    path = tmp_path_factory.mktemp("tables") / "t.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    width = max(map(len, rows))
    expected = [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows]
    assert read_grid(path, separator).to_numpy().tolist() == expected


@given(st.text("aé€ß“…°Ж猫😀\x1b,\n"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_taken_for_another_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "t.csv") == text


def test_windows_text_is_not_taken_for_two_encodings():
    text = "„weiß“, «\u00a0café\u00a0», GRÖßE, été… 5 €"
    assert decode_text(text.encode("cp1252"), "t.csv") == text


def test_stored_numbers_have_no_thousands_separators(tmp_path):
    seconds = [1.234, 2.345, 1.567, 30.0]
    frame = pd.DataFrame({"participant": "a", "rank": 1, "seconds": seconds})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for source in (frame, tmp_path / "t.xlsx"):
        assert read_table(source, LAYOUT)["seconds"].tolist() == seconds
    with pytest.raises(DissonanceError, match="thousands"):
        read_table(frame.assign(seconds=["1.234", "2.345", "1.567", "30"]), LAYOUT)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('<c r="C2"><f>1+1</f><v/></c>', None),
        ('<c r="C2"><f>1+1</f><v>0</v></c>', None),
        ('<c r="C2"><f>1+1</f><v>2</v></c>', 2),
        ('<c r="C2" t="str"><f>""</f><v></v></c>', np.nan),
        ('<c t="n" r="C2"><f>1+1</f><v/></c>', None),
        ("<c><f>1+1</f></c>", None),
        (f'<x:c xmlns:x="{SHEET_MAIN_NS}" r="C2"><x:f>1+1</x:f></x:c>', None),
    ],
    ids=["openpyxl", "XlsxWriter", "calculated", "calculated as empty", "type first", "no address", "prefix"],
)
def test_a_formula_without_a_value_is_not_an_empty_cell(tmp_path, cell, value):
    _, path = save_workbook(
        tmp_path, data=[["participant", "rank", "seconds", "other"], ["a", 1, "=1", "=2"]]
    )
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb'<c r="C2".*?</c>', cell.encode(), old.read(name)))
    if value is None:
        with pytest.raises(DissonanceError, match="row 2: seconds is a formula that has no value"):
            read_table(path, LAYOUT)
    else:
        np.testing.assert_equal(read_table(path, LAYOUT)["seconds"].tolist(), [value])


@pytest.mark.parametrize(
    "text",
    [
        "participant,image,ordering,segments,seconds\na,x,human,3\na,y,human,,4\n",
        "participant,image,ordering,segments,seconds\na,x,human,3,2\na,y,human,,4,\n",
        "participant,image,ordering,segments,notes,,more\na,x,human,3,,,\na,y,human,,4,,\n",
        "participant,image,ordering,,segments\na,x,human,,3\na,y,human,4,\n",
    ],
)
def test_a_stray_tab_is_not_read_as_an_empty_cell(tmp_path, text):
    with pytest.raises(DissonanceError, match=r"row 3: .*stray tab"):
        read_content(tmp_path, text.replace(",", "\t"), RECOGNITIONS)


def test_an_empty_cell_between_tabs_in_even_rows(tmp_path):
    text = "\tparticipant\timage\tordering\tsegments\tseconds\n0\ta\tx\thuman\t\t4\n"
    assert read_content(tmp_path, text, RECOGNITIONS)["segments"].isna().all()


@pytest.mark.parametrize("fence", ["```", "``` text", "````csv", "~~~", "```{r}"])
def test_a_markdown_fence_is_not_a_class(tmp_path, fence):
    (path := tmp_path / "classes.txt").write_text(f"{fence}\noak\nash\n{fence[:3]}\n")
    assert read_classes(path).names == ["oak", "ash"]


def test_a_selection_of_rows_still_names_its_file(tmp_path):
    table = read_content(tmp_path, "participant,rank\na,1\nb,2\n").query("rank > 1").assign(source="mine")
    with pytest.raises(DissonanceError, match=r"t\.csv, row 3: b"):
        reject_invalid_rows(table, table["rank"] > 0, "{participant}")


@pytest.mark.parametrize(
    ("written", "expected"), [(["0,0", "1,0"], ["0", "1"]), (["0,0", "0,1"], ["0,0", "0,1"])]
)
def test_ids_lose_a_decimal_comma_only_if_all_are_whole(tmp_path, written, expected):
    write_table(tmp_path / "t.csv", pd.DataFrame({"participant": written, "rank": 1}))
    assert read_table(tmp_path / "t.csv", LAYOUT)["participant"].tolist() == expected
