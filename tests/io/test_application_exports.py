"""Tables as particular programs save them."""

import pytest
from networks import save_photos

import dissonance as dn
from dissonance import DissonanceError
from dissonance.io.classes import read_classes
from dissonance.io.photos import find_labelled_images
from dissonance.io.tables import Column, read_table
from dissonance.lenses.causality.read.pairs import read_pairs
from dissonance.lenses.judgments.read import read_trial_files

LAYOUT = (Column("who"), Column("n", "integer", blank=True), Column("right", "flag", required=False))


@pytest.fixture
def write_csv(tmp_path):
    def save(text):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return tmp_path / "t.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        'who,n,right\nWho?,How many?,Right?\n"{""ImportId"":""a""}",{},{}\n#1,3,yes\nb,4,no\n',
        '"who" "n" "right"\n"1" "#1" 3 TRUE\n"2" "b" 4 FALSE\n',
        "who;n;right\n#1;3;WAHR\nb;4;FALSCH\n",
        "|who|n|right|\n|:-:|:-:|:-:|\n|#1|3|y|\n|b|4|n|\n",
        "who,n,right\n#1,3,y,\nb,4,n\n",
    ],
    ids=["Qualtrics", "write.table", "German Excel", "centred Markdown", "a stray comma"],
)
def test_exported_table_is_read(write_csv, text):
    assert read_table(write_csv(text), LAYOUT).to_numpy().tolist() == [["#1", 3, True], ["b", 4, False]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        *(
            (f"{error};1;", "a spreadsheet's error")
            for error in ("#N/A", "#NV", "#BEZUG!", "#¡VALOR!", "#SPILL!")
        ),
        ("b;#N/A;", "not a number"),
        ("1,23457E+15;1;", "a long id"),
        ("b;1;1;", "more cells"),
    ],
)
def test_invalid_cell_is_rejected_with_its_row(write_csv, row, cause):
    with pytest.raises(DissonanceError, match=f"row 3: .*{cause}"):
        read_table(write_csv(f"who;n;right\na;1;\n{row}\n"), LAYOUT)


def test_thousands_separators_are_not_read_as_decimal_marks(write_csv):
    with pytest.raises(DissonanceError, match="thousands"):
        list(read_pairs(write_csv("a;b\n16;1,1\n1.200;1,7\n2.999;0,9\n")))
    trials = write_csv('observer,item,response,truth,rt\np,a,x,x,"1,037"\np,b,x,y,"1,111"\n')
    with pytest.raises(DissonanceError, match="thousands"):
        read_trial_files(trials, columns={"milliseconds": "rt"})


def test_a_labs_files_are_neither_split_nor_counted_twice(tmp_path):
    notices = []

    def read(**columns):
        return read_trial_files(tmp_path, columns={"observer": "@file", **columns}, notify=notices.append)

    for name, slash, time in (("a", "/", 500), ("b", "\\", 600)):
        rows = [f"img{slash}{i}.png,cat,{'cat' if i else 'dog'},{time + i}" for i in range(20)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["item,response,truth,rt", *rows]))
    assert read()["item"].nunique() == 20
    (copy := tmp_path / "b (1).csv").write_text((tmp_path / "b.csv").read_text("utf-8"))
    read()
    assert "Is it a copy?" in notices[0]
    with pytest.raises(DissonanceError, match="is a copy of"):
        read(milliseconds="rt")
    copy.write_text(copy.read_text("utf-8").replace(".png,cat", ".png,c").replace("c,dog", "d,dog"))
    with pytest.raises(DissonanceError, match=r"20 of the 20 answers of b \(1\) \('c', 'd'\)"):
        dn.judgments(read())


@pytest.mark.parametrize(
    "text", [",name\n1,ash\n0,oak\n", '"x"\n"oak"\n"ash"\n', "0\noak\nash\n", '["oak",\n"ash"]']
)
def test_classes_in_an_ambiguous_order_are_rejected(write_csv, text):
    with pytest.raises(DissonanceError, match=r"out of order|a header or a class|JSON"):
        read_classes(write_csv(text))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0 oak\n1 ash\n", ["oak", "ash"]),
        ("1 star\n2 stars\n", ["1 star", "2 stars"]),
        ("x\ny\n", ["x", "y"]),
    ],
)
def test_numbers_and_letters_in_a_list_of_classes(write_csv, text, names):
    assert read_classes(write_csv(text)).names == names


def test_a_study_inside_the_photo_directory_is_skipped(tmp_path):
    photos = save_photos(tmp_path, ["red/1.png", "blue/2.png"])
    dn.init_study(photos / "study", photos, classes="own", n_segments=4)
    assert [photo.id for photo in find_labelled_images(photos)] == ["2", "1"]


def test_an_unknown_text_placeholder_is_reported(tmp_path):
    photos = save_photos(tmp_path / "photos", ["red/1.png"])
    with pytest.raises(DissonanceError, match=r"text\.progress: .*{totl}"):
        dn.init_study(tmp_path / "study", photos, settings={"text": {"progress": "{n} of {totl}"}})


def test_an_exact_column_name_takes_precedence(write_csv):
    table = read_table(write_csv("trialType,trial_type\npractice,keyboard\n"), [Column("trial_type")])
    assert table["trial_type"].tolist() == ["keyboard"]
