import gzip
import struct

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

from dissonance.errors import DissonanceError
from dissonance.lenses.causality.read.mnist import load_bundled_digits, read_mnist
from dissonance.lenses.causality.read.pairs import read_pairs

A, B = [1.5, 2, 3, 4, 5, 6], [10, -20, 30, 40, 50, 60]
ROWS = "1.5,10\n2,-20\n3,30\n4,40\n5,50\n6,60\n"
CHALEARN = "SampleID,A,B\np1, 1 2 3, 4 5 6\np2, 1 nan 3, 7 8 NA\np3, 0 1 0, 1 1 0\np4, 1 2, 2 1\n"


def read_text_pairs(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_pairs(tmp_path / name)[0]


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "dose,response\n" + ROWS,
        "My data\n\nA,B\n" + ROWS,
        "A,B\n" + ROWS.replace("3,30", "A,B\n3,30"),
        "x;y\n" + ROWS.replace(",", ";").replace(".", ","),
        ROWS.replace(",", "   ").replace("\n", "\t\r\n"),
        ",x,y\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS.split())),
        "id,A,B\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS.split())),
        "B,note,A\n" + "".join(f"{b},,{a}\n" for a, b in zip(A, B, strict=True)),
        '"A" "B"\n' + "".join(f'"{i}" {row.replace(",", " ")}\n' for i, row in enumerate(ROWS.split(), 1)),
        '"x" "y"\n' + "".join(f'"{i}" {row.replace(",", " ")}\n' for i, row in enumerate(ROWS.split(), 1)),
        "# A B\n" + ROWS.replace(",", " "),
        "# dose response\n" + ROWS.replace(",", " "),
        ",0,1\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS.split())),
        "x y\n" + ROWS.replace(",", " ").replace(".", ",") + "NA 7,5\n",
        "~~~ csv\n" + ROWS + "~~~\n",
        "x,y\n7,\nNA,8\n" + ROWS + "?,9\ninf,3\n",
    ],
)
def test_a_table_reads_alike_however_it_is_saved(tmp_path, text):
    (pair,) = read_text_pairs(tmp_path, text)
    assert [values.tolist() for values in pair.drop_missing()] == [A, B]
    assert (pair.id, pair.label, pair.categorical) == ("table", None, (False, False))


def test_pandas_column_numbers_are_not_an_observation(tmp_path):
    assert read_text_pairs(tmp_path, "0,1\n7.5,8.0\n9.0,3.5\n")[0].a.tolist() == [7.5, 9]
    assert read_text_pairs(tmp_path, "0,1\n1,2.7\n2,7\n")[0].a.tolist() == [0, 1, 2]
    with pytest.raises(DissonanceError, match="row 1: this could be a header or an observation"):
        read_text_pairs(tmp_path, "0,1\n1,2.7\n2,7.4\n")


def test_categories_and_dates(tmp_path):
    rows = [f"2024-01-{day:02},{dose}" for day, dose in enumerate(["None", "low", "Low", "", "none"] * 2, 1)]
    (pair,) = read_text_pairs(tmp_path, "\n".join(["day,dose", *rows]))
    assert pair.categorical == (False, True)
    np.testing.assert_array_equal(pair.a, range(10))
    np.testing.assert_array_equal(pair.b, [1, 0, 0, np.nan, 1] * 2)


@pytest.mark.parametrize("header", ["", "smoker,ill\n"])
def test_two_categories_with_or_without_a_header(tmp_path, header):
    (pair,) = read_text_pairs(tmp_path, header + "B,B\nB,A\nA,A\nA,B\nB,B\n" * 2)
    assert (pair.a.tolist(), pair.categorical) == ([1, 1, 0, 0, 1] * 2, (True, True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("1\n2\n3\n", "but has 1"),
        ("2019,2020\n" + ROWS, "row 1: this could be a header or an observation"),
        ("500,1000\n" + ROWS, "row 1: this could be a header or an observation"),
        ("2019,2020\n" + "950,1200\n3100,2900\n" * 4, "row 1: this could be a header or an observation"),
        ("dose\n1,5\n2,25\n3,5\n", "but has 1"),
        ("low 1,5\nhigh 2,25\n" * 4, "a separator or a decimal mark"),
        ("1,2,3\n4,5,6\n", "but has 3"),
        ("x,y\n" + ROWS + "7,<0.5\n", "row 8: '<0.5' is not a number"),
        ("x,y\nabout 1,5\n" + ROWS, "row 2: 'about 1' is not a number"),
        ('x,y\n950,1\n"1,050",2\n', "row 3: '1,050' is ambiguous"),
        ("x;y\n950;1,5\n1.050;2,5\n", "row 3: '1.050' is ambiguous"),
        ("".join(f"word{n},{n}\n" for n in range(1, 20)), "too many different values"),
        *(
            ("x,y\n" + "".join(f"{form.format(n % 4 + 1)},{n}\n" for n in range(20)), "row 2: .* not a plain")
            for form in ("{}%", "${}.50", "{}/2/2024", "{}:30", '"{},000,000"')
        ),
        ("A,B\n1,5,2,5\n3,5,4,5\n", "row 2: more cells than the header"),
        ("pair,A,B\np1,1,2\np1,2,3\np2,3,4\np2,4,4\n", "row 3: the id 'p1' recurs"),
        ("SampleID,A,B\np1, 1 2 3, 4 5\n", "3 values of A but 2 of B"),
        ("SampleID,A,B\np1, 1 2 x, 4 5 6\n", "row 2: 'x' is not a number"),
        (CHALEARN + "p1, 1 2, 3 4\n", "several pairs named p1"),
        ("SampleID,A,B\n", "no pairs"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(DissonanceError, match=message):
        read_text_pairs(tmp_path, text)


@pytest.mark.parametrize(
    "target",
    [
        "SampleID,Target\np1,1\np2,-1\np3,0\n",
        "p3,0\np1,1\np2,-1\nother,1\n",
        "ID,Target [1 for A->B; -1 otherwise],Details\np1,1,1\np2,-1,2\np3,-1,3\n",
        "label,id\nforward,p1\nB causes A,p2\nneither,p3\n,p4\n",
    ],
)
def test_chalearn_labels_come_from_the_target_file(tmp_path, target):
    (tmp_path / "train_target.csv").write_text(target)
    (tmp_path / "train_publicinfo.csv").write_text("SampleID,A type,B type\np1,Numerical,Categorical\n")
    pairs = read_text_pairs(tmp_path, CHALEARN, "train_pairs.csv")
    assert [pair.label for pair in pairs] == [1, -1, 0, None]
    assert [pair.categorical for pair in pairs[:2]] == [(False, True), (False, False)]
    assert [values.tolist() for values in pairs[1].drop_missing()] == [[1], [7]]
    assert [pair.label for pair in read_pairs(tmp_path)[0]] == [1, -1, 0, None]


def test_a_directory_of_tables_with_labels(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.csv").write_text(ROWS)
    labels = tmp_path / "labels.csv"
    labels.write_text("file,label\none.csv,1\ntwo,-1\n")
    assert {pair.id: pair.label for pair in read_pairs(tmp_path, labels)[0]} == {"one": 1, "two": -1}
    labels.write_text("file,label\none,2\n")
    with pytest.raises(DissonanceError, match="row 2: the label is '2'"):
        read_pairs(tmp_path, labels)


@pytest.mark.parametrize(
    "text",
    [
        ",id,label\n0,2,-1\n1,1,1\n2,0,0\n",
        "label,id\n0,0\n1,1\n-1,2\n",
        "id,label,details\n0,0,\n1,1,checked\n2,-1,\n",
    ],
)
def test_label_columns_are_found_by_name(tmp_path, text):
    for name in range(3):
        (tmp_path / f"{name}.csv").write_text(ROWS)
    labels = tmp_path / "labels.csv"
    labels.write_text(text)
    assert [pair.label for pair in read_pairs(tmp_path, labels)[0]] == [0, 1, -1]
    labels.write_text("id,weight,direction\n0,1,0\n1,1,1\n2,1,-1\n")
    with pytest.raises(DissonanceError, match="which column"):
        read_pairs(tmp_path, labels)


def test_pairs_and_labels_from_dataframes():
    (pair,), _ = read_pairs(pd.DataFrame(np.c_[A, B]), pd.DataFrame({"id": ["Pair"], "label": [-1.0]}))
    assert (pair.id, pair.a.tolist(), pair.b.tolist(), pair.label) == ("pair", A, B, -1)


def test_type_columns_are_found_by_name(tmp_path):
    (tmp_path / "publicinfo.csv").write_text("B type,A type,SampleID\nCategorical,Numerical,p1\n")
    assert read_text_pairs(tmp_path, CHALEARN, "pairs.csv")[0].categorical == (False, True)


def test_a_time_is_not_a_list_of_values(tmp_path):
    (pair,) = read_text_pairs(tmp_path, "id,A,B\n1,2024-01-01 00:00,5\n2,2024-01-01 12:00,6\n")
    assert pair.a.tolist() == [0, 0.5]


def test_an_empty_pairmeta(tmp_path):
    (tmp_path / "pairmeta.txt").touch()
    with pytest.raises(DissonanceError, match="no pairs"):
        read_pairs(tmp_path)


def test_tuebingen_as_numpy_reads_it(data):
    pairs, notes = read_pairs(data / "tuebingen")
    assert len(pairs) == 102
    assert "pair0052" in notes[0]
    for pair in pairs:
        expected = np.loadtxt(data / "tuebingen" / f"{pair.id}.txt", usecols=(0, 1))
        np.testing.assert_allclose(np.column_stack([pair.a, pair.b]), expected)
    always_forward = np.average([pair.label == 1 for pair in pairs], weights=[pair.weight for pair in pairs])
    assert always_forward == pytest.approx(0.695, abs=5e-4)


def test_the_chalearn_sample(data):
    pairs, _ = read_pairs(data / "chalearn-sample")
    assert [pair.label for pair in pairs] == [-1, -1, 0, -1, -1, 1, 0, 1, -1]
    assert [pair.id for pair in pairs if any(pair.categorical)] == ["train4", "train8"]


def test_mnist_in_each_form(tmp_path):
    images = np.pad(
        np.random.default_rng(0).integers(0, 256, (20, 20, 20), np.uint8), ((0, 0), (4, 4), (4, 4))
    )
    labels, flat = np.arange(20, dtype=np.uint8) % 10, images.reshape(20, -1)
    idx = tmp_path / "train-images-idx3-ubyte.gz"
    idx.write_bytes(gzip.compress(struct.pack(">4I", 2051, 20, 28, 28) + images.tobytes()))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">2I", 2049, 20) + labels.tobytes())
    )
    np.savetxt(tmp_path / "first.csv", np.c_[labels, flat], "%d", ",", header="label,pixel0", comments="")
    np.savetxt(tmp_path / "last.csv.gz", np.c_[flat / 255, labels], delimiter=",")
    rows = [",".join(map(str, row)) for row in [range(785), *np.c_[labels, flat]]]
    (tmp_path / "untidy.csv").write_text(",\n".join([*rows, ",,,", "  "]))
    unpacked = idx.with_suffix("")
    unpacked.write_bytes(gzip.decompress(idx.read_bytes()))
    for path in (tmp_path, idx, unpacked, *tmp_path.glob("*.csv*")):
        actual = read_mnist(path)
        np.testing.assert_array_equal(actual[0], images)
        np.testing.assert_array_equal(actual[1], labels)
    with pytest.raises(DissonanceError, match="labels beside it"):
        read_mnist(unpacked.rename(tmp_path / "digits.idx"))
    (tmp_path / "untidy.csv").write_text("\n".join([*rows, "#N/A" + rows[1][1:]]))
    with pytest.raises(DissonanceError, match="#N/A"):
        read_mnist(tmp_path / "untidy.csv")
    idx.write_bytes(idx.read_bytes()[:200])
    with pytest.raises(DissonanceError, match="damaged"):
        read_mnist(idx)
    (tmp_path / "first.csv").write_text("1,2,3\n")
    with pytest.raises(DissonanceError, match="784 pixels"):
        read_mnist(tmp_path / "first.csv")


def test_the_bundled_digits_are_framed_like_mnist(data):
    bundled_images, labels = load_bundled_digits()
    mnist_images, truths = read_mnist(data / "mnist_5k.csv.gz")
    assert (bundled_images.shape, bundled_images.dtype) == ((1797, 28, 28), np.uint8)
    neighbours = KNeighborsClassifier(metric="cosine").fit(
        bundled_images.reshape(len(bundled_images), -1), labels
    )
    assert neighbours.score(mnist_images[::10].reshape(500, -1), truths[::10]) > 0.3  # Chance is 0.1.


def test_stored_numbers_and_dataframe_headers_are_unambiguous(tmp_path):
    seconds = [1.234, 2.345, 1.567, 30.0]
    frame = pd.DataFrame({"2019": seconds, "2020": [0, 1, 0, 1]})
    frame.set_axis(["x", "y"], axis=1).to_excel(tmp_path / "t.xlsx", index=False)
    for source in (frame, tmp_path / "t.xlsx"):
        assert read_pairs(source)[0][0].a.tolist() == seconds


def test_decimal_commas_beside_a_category_between_spaces(tmp_path):
    (pair,) = read_text_pairs(tmp_path, "dose effect\n" + "low 1,5\nhigh 2,25\n" * 3)
    assert (pair.a.tolist(), pair.b.tolist()) == ([1, 0] * 3, [1.5, 2.25] * 3)


def test_a_file_of_another_type_among_the_pairs_is_named(tmp_path):
    for name in ("one.csv", "two.dat"):
        (tmp_path / name).write_text(ROWS)
    pairs, notes = read_pairs(tmp_path)
    assert [pair.id for pair in pairs] == ["one"] and "two.dat" in notes[0]
