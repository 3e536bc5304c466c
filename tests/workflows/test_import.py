import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study, create_grid_study_from_photos
from networks import save_photos
from PIL import Image

import dissonance as dn
from dissonance.collect.orderings import compute_preview_orders, find_outdated_orderings, open_reveal
from dissonance.collect.responses import read_recognitions, read_selections
from dissonance.study import schema
from dissonance.study.database import open_transaction, write_fact
from dissonance.study.explanations import read_model_values
from dissonance.study.imported import read_maps

HEADER = "participant,image,rank,segment\n"


@pytest.fixture
def study(tmp_path):
    (tmp_path / "maps").mkdir()
    return create_grid_study(tmp_path / "study")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,kite-0,1,3\na,kite-9,1,3", "row 3: there is no image 'kite-9'"),
        (HEADER + "a,kite-0,1,12", "segment is 12, but segments are numbered 0 to 11"),
        (HEADER + "a,kite-0,0,1", "ranks start at 1"),
        (HEADER + "a,kite-0,1,3\na,KITE-0.png,2,3", "'a' has segment 3 twice"),
        (HEADER, "no rows"),
        ("participant,image,ordering,segments\na,kite-0,human,13", "segments is 13, but must be 1 to 12"),
    ],
)
def test_bad_table_imports_nothing(study, tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(dn.DissonanceError, match=message):
        dn.import_data(study, tmp_path / "s.csv")
    assert read_selections(study).empty


def test_importing_twice_neither_doubles_nor_overwrites(study, tmp_path, run):
    file = tmp_path / "s.csv"
    file.write_text(HEADER + "007,kite-0,1,3")
    run("import", study.path, file, "--simulated")
    run("import", study.path, file)
    file.write_text(HEADER + "007,kite-0,1,4")
    for options in ({}, {"name": "again"}):
        with pytest.raises(dn.DissonanceError, match="already"):
            dn.import_data(study, file, **options)
    assert read_selections(study)[["participant", "segment"]].to_numpy().tolist() == [["007", 3]]
    run("import", study.path, file, "--replace")
    assert read_selections(study)["segment"].tolist() == [4]


@pytest.mark.filterwarnings("ignore:Left out, (named after no image|blank)")
def test_maps_at_any_resolution_land_on_the_right_segment(study, tmp_path):
    spot = np.zeros((3, 4))
    spot[1, 2] = 1
    np.save(tmp_path / "maps/kite-0.npy", np.asfortranarray(spot.repeat(50, 0).repeat(50, 1), np.float16))
    Image.fromarray((spot * 60_000).astype(np.uint16)).save(tmp_path / "maps/KITE-1.PNG")
    np.save(tmp_path / "maps/kite-2.npy", 0 * spot)
    np.save(tmp_path / "maps/other.npy", spot)
    notes = dn.import_data(study, tmp_path / "maps").notes
    assert [np.flatnonzero(mass > 1e-6).tolist() for mass in read_maps(study)["mass"]] == [[6], [6]]
    assert [note.split(": ")[1] for note in notes] == ["other.npy.", "kite-2.npy."]


def test_maps_are_cropped_as_their_photos_were(tmp_path):
    study = dn.init_study(
        tmp_path / "s", save_photos(tmp_path / "in", ["teapot/a.png"], (40, 120)), crop=True, n_segments=4
    )
    (tmp_path / "maps").mkdir()
    np.save(tmp_path / "maps/a.npy", np.tile([5.0, 1, 7], (3, 1)).repeat(3, axis=1))
    assert sum(dn.import_data(study, tmp_path / "maps").rows["mass"][0]) == pytest.approx(9)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 4)), "All 1 maps .* are blank"),
        (np.full((3, 4), np.nan), "NaN"),
        (-np.eye(4), "--kind model"),
        (np.eye(4)[:, :3], "width and height transposed"),
        (np.arange(36, dtype=np.uint8).reshape(3, 3, 4), "in colour"),
        (np.array([{}]), "not a NumPy file of numbers"),
    ],
)
def test_bad_maps_are_refused(study, tmp_path, array, message):
    np.save(tmp_path / "maps/kite-0.npy", array)
    with pytest.raises(dn.DissonanceError, match=message):
        dn.import_data(study, tmp_path / "maps")


def test_one_file_of_published_trials_is_recognised(tmp_path, data):
    file = sorted((data / "trials/edge").glob("*subject-01*"))[0]
    imported = dn.import_data(create_grid_study(tmp_path / "s"), file)
    assert (imported.kind, len(imported.rows)) == ("trials", len(file.read_text("utf-8").splitlines()) - 1)


def test_six_kinds_of_real_maps_are_imported_as_people(tmp_path, data):
    directories = [directory for directory in (data / "human-maps").iterdir() if directory.name != "images"]
    study = create_grid_study_from_photos(tmp_path / "s", sorted((data / "human-maps/images").iterdir()))
    for directory in directories:
        assert len(dn.import_data(study, directory).rows) == 25
    maps = read_maps(study)
    assert (maps["source"].nunique(), set(maps["kind"])) == (6, {"human"})
    assert np.min(maps["mass"].tolist()) >= 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,kite-0,human,,recognised", "row 2: outcome is 'recognised', but segments is empty"),
        ("a,kite-0,human,7,failed", "row 2: outcome is 'failed', but segments is 7"),
        ("a,kite-0,human,,abandon", "row 2: outcome is 'abandon', not one of"),
        ("a,kite-0,human,,4", "row 2: outcome is '4', not one of"),
        ("a,kite-0,human,3,\nb,kite-0,human,,", "row 3: segments and outcome are both empty"),
        ("a,kite-0,humans,3,", "does 'humans' mean 'human'"),
        ("a,kite-0,People,3,", "does 'People' mean 'human'"),
        ("a,kite-0,rand,3,", "does 'rand' mean 'random'"),
        ("a,kite-0,res{18},3,\nb,kite-0,Res-{18},3,", r"row 3: does 'Res-\{18\}' mean 'res\{18\}'"),
        ("anna,kite-0,human,3,\nAnna,kite-1,human,3,", "'anna' and 'Anna' differ only in case or spacing"),
    ],
)
def test_ambiguous_recognitions_are_rejected(study, tmp_path, rows, message):
    (tmp_path / "r.csv").write_text("participant,image,ordering,segments,outcome\n" + rows + "\n")
    with pytest.raises(dn.DissonanceError, match=message):
        dn.import_data(study, tmp_path / "r.csv")
    assert read_recognitions(study).empty


def make_recognitions(**columns):
    return pd.DataFrame(
        {"participant": ["p"], "image": "kite-0", "ordering": "human", "segments": 3} | columns
    )


def test_participant_spelling_must_match_previous_imports(study):
    dn.import_data(study, make_recognitions(participant=["anna"]))
    with pytest.raises(dn.DissonanceError, match="'anna' and 'ANNA' differ only in case or spacing"):
        dn.import_data(
            study, pd.DataFrame({"participant": ["ANNA"], "image": "kite-1", "rank": 1, "segment": 0})
        )


@pytest.mark.parametrize(
    ("columns", "note"),
    [({"segments": None}, r"count as never recognised \(2\)"), ({"ordering": "vgg"}, "New orderings.*'vgg'")],
)
def test_assumptions_about_recognitions_are_reported(study, columns, note):
    with pytest.warns(dn.DissonanceWarning, match=note):
        dn.import_data(study, make_recognitions(**columns))


def test_unambiguous_recognitions_raise_no_warning(study):
    outcomes = {"outcome": ["Recognized", "whole", "failed", "revoked"], "segments": [3, 12, None, None]}
    dn.import_data(study, make_recognitions(participant=list("abcd"), **outcomes))
    assert read_recognitions(study)["outcome"].tolist() == ["recognised", "whole", "failed", "revoked"]


SPOT = np.pad(np.full((8, 8), 255, np.uint8), [(8, 8), (16, 8)])
"""It covers segment 6."""


@pytest.mark.parametrize(
    "names",
    [["kite-0.jpg"], ["kite-0_fixMap.jpg", "kite-0_fixPts.jpg"], ["kite-0.tif"]],
    ids=["JPEG", "MIT1003", "TIFF"],
)
@pytest.mark.filterwarnings("ignore:Left out, named after no image")
def test_maps_as_gaze_data_sets_publish_them(study, tmp_path, names):
    for name, pixels in zip(names, [SPOT, SPOT[:, ::-1]], strict=False):
        Image.fromarray(pixels).save(tmp_path / "maps" / name)
    imported = dn.import_data(study, tmp_path / "maps")
    assert [np.argmax(mass) for mass in imported.rows["mass"]] == [6]
    assert [note.split(": ")[1] for note in imported.notes] == [f"{name}." for name in names[1:]]


def test_maps_in_directories_of_splits_as_salicon_has_them(tmp_path):
    photos = save_photos(tmp_path / "salicon", ["images/train/red1.jpg", "images/val/red2.jpg"], SPOT.shape)
    (tmp_path / "labels.csv").write_text("image,label\nred1,kite\nred2,kite\n")
    study = dn.init_study(tmp_path / "s", photos, labels=tmp_path / "labels.csv", n_segments=2)
    for name in ("train/red1.png", "val/red2.png"):
        (photos / "maps" / name).parent.mkdir(parents=True)
        Image.fromarray(SPOT).save(photos / "maps" / name)
    assert dn.import_data(study, photos / "maps").rows["image"].tolist() == ["red1", "red2"]


@pytest.mark.filterwarnings("ignore:Left out, (beside a lossless|being of a type)")
def test_other_files_among_maps_are_named(study, tmp_path):
    Image.fromarray(SPOT).save(tmp_path / "maps/kite-0.png")
    save_photos(tmp_path / "maps", ["kite-0.jpg"])
    (tmp_path / "maps/kite-1.mat").touch()
    notes = dn.import_data(study, tmp_path / "maps").notes
    assert [note.split(": ")[1] for note in notes] == ["kite-0.jpg.", "kite-1.mat."]


def test_jpeg_artifacts_are_not_part_of_a_mask(study, tmp_path):
    mask = np.roll(SPOT, (4, 4), (0, 1))
    Image.fromarray(mask).save(tmp_path / "maps/kite-0.jpg", quality=50)
    (shares,) = dn.import_data(study, tmp_path / "maps", kind="mask").rows["mass"]
    assert shares == (mask / 255).reshape(3, 8, 4, 8).mean(axis=(1, 3)).ravel().tolist()


@pytest.fixture
def uneven_study(tmp_path):
    """A study with a model's and people's map that are brightest on the smallest segment. Also its order."""
    study = dn.init_study(tmp_path / "s", save_photos(tmp_path / "in", ["kite/a.png"]), n_segments=12).study
    segments = study.segments("a")
    areas = np.bincount(segments.ravel()) + np.arange(12) / 100
    (tmp_path / "maps").mkdir()
    np.save(tmp_path / "maps/a.npy", areas[segments] ** -0.1)
    dn.import_data(study, tmp_path / "maps", kind="model", name="cam")
    dn.import_data(study, tmp_path / "maps", name="gaze")
    with open_transaction(study) as connection:
        write_fact(connection, "closed", ["select"])
    return study, np.argsort(areas).tolist()


def test_maps_are_revealed_by_their_mean_per_pixel(uneven_study):
    study, smallest_first = uneven_study
    assert compute_preview_orders(study, ["a"]) == {"a": ("human", smallest_first)}
    open_reveal(study, "real")
    with open_transaction(study, "read") as connection:
        frozen = {row.name: row.segments for row in connection.execute(schema.orderings.select())}
    assert frozen["cam"] == frozen["human"] == smallest_first
    assert find_outdated_orderings(study, read_model_values(study)) == []


def test_maps_that_were_frozen_by_their_sums_are_not_outdated(uneven_study):
    study, values = uneven_study[0], read_model_values(uneven_study[0])
    summed = np.argsort(-values["cam"]["a"]).tolist()
    assert summed != uneven_study[1]
    with open_transaction(study) as connection:
        connection.execute(
            schema.orderings.insert().values(mode="real", name="cam", image="a", segments=summed)
        )
    assert find_outdated_orderings(study, values) == []
    assert find_outdated_orderings(study, {"cam": {"a": np.roll(values["cam"]["a"], 1)}}) == ["cam"]


def test_maps_that_people_saw_may_be_added_to_but_not_changed(study, tmp_path):
    maps = tmp_path / "maps"
    np.save(maps / "kite-0.npy", SPOT)
    dn.import_data(study, maps, kind="model")
    dn.import_data(study, make_recognitions(ordering="maps"))
    np.save(maps / "kite-1.npy", SPOT)
    dn.import_data(study, maps, kind="model", replace=True)
    with pytest.raises(dn.DissonanceError, match="another --name"):
        dn.import_data(study, maps, kind="human", replace=True)
    np.save(maps / "kite-0.npy", SPOT[:, ::-1])
    with pytest.raises(dn.DissonanceError, match="another --name"):
        dn.import_data(study, maps, kind="model", replace=True)
    assert [mass.argmax() for mass in read_model_values(study)["maps"].values()] == [6, 6]
