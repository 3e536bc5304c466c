"""Every kind of table, saved in every way that people save tables, gives the same values."""

import gzip
import re
from unicodedata import normalize

import openpyxl
import pytest
from table_kinds import KINDS, write_referenced_files

import dissonance as dn


def join_rows(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def map_cells(change, rows):
    return [[change(cell) for cell in row] for row in rows]


def use_decimal_commas(rows):
    return map_cells(lambda cell: re.sub(r"(\d)\.(\d)", r"\1,\2", cell), rows)


def convert_numbers(rows):
    """Numbers as a spreadsheet stores them. `007` is a cell of text."""
    return map_cells(lambda c: float(c) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", c) else c or None, rows)


def add_title(rows):
    return [["Pilot, week 2"], [], *rows]


GENERAL_VARIANTS = {
    "plain": lambda rows, s: join_rows(rows, s),
    "byte-order mark": lambda rows, s: join_rows(rows, s).encode("utf-8-sig"),
    "UTF-16": lambda rows, s: join_rows(rows, s, "\r\n").encode("utf-16"),
    "Windows": lambda rows, s: join_rows(rows, s, "\r\n").encode("cp1252"),
    "old Mac": lambda rows, s: join_rows(rows, s, "\r"),
    "separate accents": lambda rows, s: normalize("NFD", join_rows(rows, s)),
    "no last line end": lambda rows, s: join_rows(rows, s)[:-1],
    "stray spaces": lambda rows, s: join_rows(map_cells(lambda cell: f"  {cell} ", rows), s),
    "empty rows": lambda rows, s: join_rows(rows, s, f"\n\n  \n{s * (len(rows[0]) - 1)}\n"),
    "Markdown fence": lambda rows, s: f"```csv\n{join_rows(rows, s)}```\n",
    "quoted": lambda rows, s: join_rows(map_cells(lambda cell: f'"{cell}"', rows), s),
}
"""Variants that keep the separator `s`, and so suit lists and fixed formats too."""
DELIMITED_VARIANTS = {
    "tabs.tsv": lambda rows, _: join_rows(rows, "\t"),
    "packed.csv.gz": lambda rows, _: gzip.compress(join_rows(rows).encode()),
    "semicolons.csv": lambda rows, _: join_rows(use_decimal_commas(rows), ";"),
    "quoted decimal commas.csv": lambda rows, _: join_rows(
        map_cells(lambda cell: f'"{cell}"', use_decimal_commas(rows))
    ),
    "trailing separators.csv": lambda rows, _: join_rows(rows, end=",,\n"),
    "separator hint.csv": lambda rows, _: "sep=;\n" + join_rows(rows, ";"),
    "workbook.xlsx": lambda rows, _: convert_numbers(rows),
    "workbook of text.XLSX": lambda rows, _: rows,
    "workbook misnamed.csv": lambda rows, _: convert_numbers(rows),
    "text misnamed.xls": lambda rows, _: join_rows(rows, "\t"),
}
HEADER_VARIANTS = {
    "capitals.csv": lambda rows, _: join_rows([[name.upper() for name in rows[0]], *rows[1:]]),
    "title.csv": lambda rows, _: join_rows(add_title(rows)),
    "title and semicolons.csv": lambda rows, _: join_rows(add_title(use_decimal_commas(rows)), ";"),
    "title and margin.xlsx": lambda rows, _: add_title([[None, *row] for row in convert_numbers(rows)]),
    "columns reversed.csv": lambda rows, _: join_rows([row[::-1] for row in rows]),
    "another column.csv": lambda rows, _: join_rows(
        [[*row, "ok" if i else "notes"] for i, row in enumerate(rows)]
    ),
    "Markdown table.txt": lambda rows, _: join_rows(
        [["", *row, ""] for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])], " | "
    ),
}
CASES = [
    (name, variant)
    for name, kind in KINDS.items()
    for variant in (
        *GENERAL_VARIANTS,
        *(DELIMITED_VARIANTS if "#" not in kind.separator else ()),
        *(HEADER_VARIANTS if kind.has_header else ()),
    )
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_referenced_files(tmp_path_factory.mktemp("tablés and images"))


def write_variant(path, content):
    if isinstance(content, list):
        book = openpyxl.Workbook()
        for row in content:
            book.active.append(row)
        book.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.filterwarnings("ignore:.* the rows with no segments count as never recognised")
@pytest.mark.parametrize(("name", "variant"), CASES)
def test_the_values_are_the_same(directory, name, variant):
    kind = KINDS[name]
    suffix = variant.partition(".")[2] or ("csv" if kind.separator == "," else "txt")
    content = (GENERAL_VARIANTS | DELIMITED_VARIANTS | HEADER_VARIANTS)[variant](kind.rows, kind.separator)
    assert kind.read(write_variant(directory / f"{kind.stem}.{suffix}", content), directory) == kind.expected


@pytest.mark.parametrize("name", KINDS)
def test_a_corrupt_file_is_named_in_the_error(directory, name):
    kind = KINDS[name]
    with pytest.raises(dn.DissonanceError, match=kind.stem):
        kind.read(write_variant(directory / f"{kind.stem}.txt", b"PK\x03\x04 cut short"), directory)


def test_ids_reach_the_results(tmp_path):
    rows = [["participant", "image", "ordering", "segments"], ["1", "007", "Human", "4"]]
    rows += [["1", "NA", "human", "9"], ["1", "7", "human", "2"], ["1", "NA", "RANDOM", "1"]]
    difficulty = dn.image_difficulty(
        write_variant(tmp_path / "recognitions.xlsx", convert_numbers(rows)), n_segments=50
    )
    assert difficulty.to_dict() == {"007": 4, "7": 2, "NA": 9}
