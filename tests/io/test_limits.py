"""Input past a limit is refused with a message, by a process that has too little memory to hold it."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pytest

pytest.importorskip("resource", reason="needs a platform that can cap a process's memory")

READER = """
import contextlib, json, resource, sys
from pathlib import Path
import psutil
from dissonance import DissonanceError
from dissonance.io import images
from dissonance.io import maps
from dissonance.io import tables
from dissonance.io import text
from dissonance.io import tidy

def trials(path):
    return tables.read_table(path, tidy.TRIALS)

readers = {".json": text.read_json, ".toml": lambda path: text.read_toml(path, text.StrictModel),
           ".npy": maps.read_map, ".ppm": images.read_image, ".txt": tables.read_grid}
cap = psutil.Process().memory_info().vms + (300 << 20)
with contextlib.suppress(ValueError):  # macOS declines.
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        outcome = f"read {len(readers.get(path.suffix, trials)(path)):,} rows"
    except (DissonanceError, MemoryError) as error:
        outcome = repr(error)
    print(json.dumps([path.name, outcome]), flush=True)
"""
HEADER = b"observer,item,response,truth\n"


def make_workbook(cell):
    book = openpyxl.Workbook()
    book.active.append(HEADER.decode().strip().split(","))
    book.active.append(["a", "b", "c", "c"])
    book.active[cell].number_format = "0.00"
    book.active[cell] = None if cell == "XFD1048575" else "stray"
    book.save(content := io.BytesIO())
    return content.getvalue()


def make_ods(rows, columns):
    """The header, empty rows, and a row that ends in a stray cell."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    row = '<table:table-row table:number-rows-repeated="{}">{}</table:table-row>'.format
    gap = f'<table:table-cell table:number-columns-repeated="{columns}"/>'
    body = row(1, "".join(map(cell, HEADER.decode().split(",")))) + row(rows, gap) + row(1, gap + cell("x"))
    urn = "urn:oasis:names:tc:opendocument:xmlns"
    names = " ".join(f'xmlns:{name}="{urn}:{name}:1.0"' for name in ("office", "table", "text"))
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        sheet = f'<table:table table:name="data">{body}</table:table>'
        archive.writestr("content.xml", f"<office:document-content {names}>{sheet}</office:document-content>")
    return content.getvalue()


def make_zip_bomb():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("xl/sharedStrings.xml", b"")
        archive.filelist[0].file_size = 1 << 30  # What it declares: zipfile will not unpack more.
    return content.getvalue()


def make_npy_header(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    return content.getvalue()


CASES = {
    "huge.csv": (lambda: None, "over the limit of 512 MiB"),
    "bomb.csv.gz": (lambda: gzip.compress(bytes(1 << 20)) * 600, "over the limit of 512 MiB"),
    "long.csv": (lambda: HEADER + b"\n" * 11_000_000, "over the limit of 10,000,000 rows"),
    "one line.csv": (lambda: b"a," * 10_000_000, "a line over the limit of 8 MiB"),
    "open quote.csv": (lambda: HEADER + b'"' + b"a,b,c,c\n" * 1_200_000, "row 2: a quote is left open"),
    "wide.csv": (lambda: HEADER[:-1] + b",x" * 20_000 + b"\na,b,c,c\n", "limit of 16,384 columns"),
    "wide later.txt": (lambda: b"1,2\n" * 100 + b"1," * 1_000_000, "limit of 16,384 columns"),
    "ragged.txt": (lambda: b"1,2\n" * 100 + b"1," * 16_000 + b"\n1,2" * 10_000, "limit of 60,000,000 cells"),
    "bomb.xlsx": (make_zip_bomb, "unpacks to over the limit of 512 MiB"),
    "far cell.xlsx": (lambda: make_workbook("XFD1048576"), "reaches to row 1,048,576 and column 16,384"),
    "far format.xlsx": (lambda: make_workbook("XFD1048575"), "read 1 rows"),
    "far cell.ods": (lambda: make_ods(1_000_000, 90), "reaches to row 1,000,002 and column 91"),
    "near cell.ods": (lambda: make_ods(10, 90), "row 12: observer is empty"),
    "deep.json": (lambda: b"[" * 100_000, "nested too deeply"),
    "deep.toml": (lambda: b"a = " + b"[" * 100_000, "nested too deeply"),
    "deep key.toml": (lambda: b"a." * 100_000 + b"a = 1", "nested too deeply"),
    "long.toml": (lambda: b"\n" * (2 << 20), "over the limit of 1 MiB"),
    "huge.npy": (lambda: make_npy_header((10**6, 10**6)), "is truncated"),
    "vast.npy": (lambda: make_npy_header((10**30, 2)), "not a NumPy file"),
    "huge.ppm": (lambda: b"P6 60000 60000 255\n", "over the limit of 120 megapixels"),
    "usual.csv": (lambda: HEADER + b"subject-01,cat1.png,cat,cat\n" * 500_000, "read 500,000 rows"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name, (make, _) in CASES.items():
        with (directory / name).open("wb") as file:
            file.write(content) if (content := make()) else file.truncate(1 << 30)
    process = subprocess.run(
        [sys.executable, "-c", READER, directory], capture_output=True, text=True, timeout=600
    )
    for path in directory.iterdir():
        path.unlink()
    assert (process.returncode, process.stderr) == (0, "")
    return dict(map(json.loads, process.stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_under_a_memory_cap(outcomes, name):
    assert CASES[name][1] in outcomes[name]
