"""Fixations, each person's maps and unranked selections. Photos are 32×24, in 12 squares of 8 pixels."""

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study, create_grid_study_from_photos
from networks import save_photos
from PIL import Image
from scipy.ndimage import gaussian_filter

import dissonance as dn
from dissonance.collect.api import backup_study, export_study, restore_study
from dissonance.collect.orderings import compute_preview_orders, open_reveal
from dissonance.collect.responses import read_selections
from dissonance.study import schema
from dissonance.study.database import open_transaction, write_fact
from dissonance.study.imported import read_evidence, read_maps
from dissonance.study.trial_queries import list_unselected_images

CELLS = np.eye(12).reshape(12, 3, 4)


@pytest.fixture
def study(tmp_path):
    return create_grid_study(tmp_path / "study")


def make_table(**columns):
    return pd.DataFrame({"participant": ["a", "b"], "image": "kite-0"} | columns)


def save_maps(directory, maps):
    for name, pixels in maps.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(directory / name, pixels)
    return directory


@pytest.mark.filterwarnings("ignore:Left out, marking all")
def test_each_person_s_map_weighs_the_same(study, tmp_path):
    ramp = np.arange(12.0).reshape(3, 4)
    maps = {"a/kite-0": ramp, "b/kite-0": 1000 * ramp, "b/kite-1": CELLS[2], "b/kite-2": 0 * ramp}
    imported = dn.import_data(study, save_maps(tmp_path / "maps", maps))
    assert set(imported.rows["kind"]) == {"maps"}
    expected = np.reshape([ramp / 5.5, ramp / 5.5, 12 * CELLS[2]], (3, 12))
    assert np.stack(read_evidence(study)["per_pixel"]) == pytest.approx(expected, abs=1e-6)
    assert imported.notes == ["Left out, marking all of the image alike: b on kite-2."]


def test_each_person_s_mask_is_a_share(study, tmp_path):
    half = np.zeros((24, 32))
    half[8:12, 16:24] = 255
    rows = dn.import_data(study, save_maps(tmp_path / "m", {"a/kite-0": half, "b/kite-0": CELLS[6]})).rows
    assert [(row.kind, row.per_pixel[6]) for row in rows.itertuples()] == [("masks", 0.5), ("masks", 1)]


def test_ambiguous_subdirectories_require_the_folders_option(study, tmp_path):
    directory = save_maps(tmp_path / "maps", {"a/kite-0": CELLS[0], "b/kite-1": CELLS[1]})
    with pytest.raises(dn.DissonanceError, match="--folders people"):
        dn.import_data(study, directory)
    assert dn.import_data(study, directory, folders="people").rows["participant"].tolist() == ["a", "b"]


def test_maps_with_another_aspect_ratio_require_fit(study, tmp_path):
    square = np.pad(np.ones((4, 3)), [(4, 4), (6, 3)])
    directory = save_maps(tmp_path / "maps", {"a/kite-0": square, "b/kite-0": square})
    with pytest.raises(dn.DissonanceError, match=r"it is 12×12, and its photo 32×24.*--fit stretch"):
        dn.import_data(study, directory)
    with pytest.raises(dn.DissonanceError, match="init --crop"):
        dn.import_data(study, directory, fit="crop")
    assert dn.import_data(study, directory, fit="stretch").rows["per_pixel"][0] == CELLS[6].ravel().tolist()
    for kind in ("human", "model", "mask"):
        with pytest.raises(dn.DissonanceError, match="--fit stretch"):
            dn.import_data(study, directory / "a", kind=kind)
    assert dn.import_data(study, directory / "b", kind="model", fit="stretch").notes == []


@pytest.mark.filterwarnings("ignore:Left out, with no fixation")
def test_a_cropped_study_takes_the_central_square(tmp_path):
    photos = save_photos(tmp_path / "in", ["kite/a.png"], (40, 120))
    study = dn.init_study(tmp_path / "s", photos, crop=True, n_segments=4).study
    first = study.segments("a") == 0
    rows = dn.import_data(study, save_maps(tmp_path / "maps", {"a": first}), kind="mask", fit="crop").rows
    assert rows["mass"][0] == [1, 0, 0, 0]
    imported = dn.import_data(study, make_table(image="a", x=[41, 5], y=2))
    assert [np.argmax(values) for values in imported.rows["per_pixel"]] == [study.segments("a")[2, 1]]
    assert imported.notes == ["Left out, with no fixation in the central square: b on a."]


@pytest.mark.parametrize(("weight", "ratio"), [("count", 2), ("duration", 0.5)])
def test_fixations_count_or_weigh(study, weight, ratio):
    rows = make_table(participant=["a"] * 3, x=[20, 20, 4], y=[12, 12, 20], duration=[100, 100, 400])
    (values,) = dn.import_data(study, rows, blur=0.5, weight=weight).rows["per_pixel"]
    assert (values[6] / values[8], values[6] + values[8]) == pytest.approx((ratio, 12))


@pytest.mark.filterwarnings("ignore:Left out, (off their photos|without a position)")
def test_lost_fixations_are_counted(study):
    rows = make_table(participant=["a"] * 8, x=[20] * 6 + [None, -5], y=12)
    assert dn.import_data(study, rows).notes == [
        "Left out, without a position: 1 of 8 fixations.",
        "Left out, off their photos: 1 of 8 fixations.",
    ]


def test_thousands_of_gaze_samples_are_all_counted(study):
    rows = make_table(participant=["a"] * 5000, x=[4] * 4000 + [20] * 1000, y=12)
    (values,) = dn.import_data(study, rows, blur=0.5).rows["per_pixel"]
    assert (values[4], values[6]) == pytest.approx((9.6, 2.4))


@pytest.mark.filterwarnings("ignore:Left out, named after no image")
def test_real_fixations_match_a_blurred_histogram_in_any_order(tmp_path, data):
    study = create_grid_study_from_photos(
        tmp_path / "study", sorted((data / "fixations/images").iterdir())[:2]
    )
    file = data / "fixations/fixations.csv"
    rows, fixations = dn.import_data(study, file).rows, pd.read_csv(file)
    assert len(rows) == 30
    for row in rows.iloc[::6].itertuples():
        participant_rows = fixations[
            (fixations["participant"] == row.participant) & (fixations["image"] == f"{row.image}.jpg")
        ]
        counts = np.histogram2d(
            participant_rows["y"], participant_rows["x"], (600, 800), [(0, 600), (0, 800)]
        )[0]
        blurred = Image.fromarray(gaussian_filter(counts, 24, mode="constant").astype(np.float32))
        expected = np.ravel(blurred.resize((4, 3), Image.Resampling.BOX))
        assert row.per_pixel == pytest.approx(expected / expected.mean(), abs=0.05)
    shuffled = dn.import_data(study, fixations.sample(frac=1, random_state=0)).rows
    pd.testing.assert_frame_equal(shuffled, rows, check_exact=True)


@pytest.mark.parametrize(
    ("scale", "offset"),
    [
        (1, (112, 84)),  # Centred on a 1024 × 768 screen.
        (1, (240, 212)),  # On 1280 × 1024.
        (1, (0, 84)),
        (1, (-112, -84)),
        (1.28, (0, 0)),  # Enlarged to fill 1024 × 768.
        (0.8, (0, 0)),
        ((1 / 8, 1 / 6), (0, 0)),  # Percentages.
    ],
)
def test_real_fixations_in_another_frame_are_refused(tmp_path, data, scale, offset):
    study = create_grid_study_from_photos(tmp_path / "study", sorted((data / "fixations/images").iterdir()))
    fixations = pd.read_csv(data / "fixations/fixations.csv")
    fixations[["x", "y"]] = fixations[["x", "y"]].to_numpy() * scale + offset
    with pytest.raises(dn.DissonanceError, match="not of the screen"):
        dn.import_data(study, fixations)
    assert read_evidence(study).empty


@pytest.mark.filterwarnings("ignore:Left out, off their photos")
def test_stray_fixations_are_accepted_and_one_sided_ones_need_confirmation(study):
    x, y = np.random.default_rng(0).normal((16, 12), (8, 6), (500, 2)).T
    rows = make_table(participant=["a"] * 500, x=x, y=y)
    assert "off their photos" in dn.import_data(study, rows).notes[0]
    shifted = rows.assign(x=x.clip(0, 32) + 4)
    with pytest.raises(dn.DissonanceError, match=r"right edge.*--photo-pixels"):
        dn.import_data(study, shifted, replace=True)
    assert len(dn.import_data(study, shifted, photo_pixels=True, replace=True).rows) == 1


def test_ids_may_start_afresh_on_each_image(study):
    rows = make_table(participant=["1", "1"], image=["kite-0", "kite-1"], x=9, y=9)
    imported = dn.import_data(study, rows, ids_by_image=True)
    assert imported.rows["participant"].tolist() == ["1 on kite-0", "1 on kite-1"]
    assert imported.summary.startswith("Imported fixations on 2 images, by 1 person an image")


@pytest.mark.filterwarnings("ignore:The table has no column `rank`")
def test_selections_without_ranks_count_alike_until_ranks_replace_them(study):
    rows = make_table(participant=["a", "a"], segment=[7, 2])
    assert dn.import_data(study, rows).rows["per_pixel"][0] == (CELLS[2] + CELLS[7]).ravel().tolist()
    assert read_selections(study).empty
    dn.import_data(study, rows.assign(rank=[1, 2]), replace=True)
    assert (len(read_evidence(study)), len(read_selections(study))) == (0, 2)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": 0.5, "y": 0.25}, {}, "look like fractions"),
        ({"x": 960, "y": 540}, {}, "100% of the points .* are off their photos"),
        ({"x": None, "y": 9}, {}, "No fixation .* has both"),
        ({"x": "left", "y": 9}, {}, "x is 'left'"),
        ({"x": 9, "y": 9, "image": "other"}, {}, "No image .* is named after"),
        ({"x": 9, "y": 9, "w": 4, "h": 4}, {}, "If its rows are boxes"),
        ({"x": 9, "y": 9}, {"weight": "duration"}, "no column `duration`"),
        ({"x": 9, "y": 9, "duration": [1, None]}, {"weight": "duration"}, "duration is empty"),
        ({"x": 9, "y": 9}, {"blur": 0}, "blur"),
        ({"x": 9, "y": 9}, {"kind": "model"}, "Only maps"),
        ({"x": 9, "y": 9, "participant": ["a", "A"]}, {}, "one person"),
        ({"segment": 1}, {"blur": 2}, "only for a table of fixations"),
        ({"segment": 12}, {}, "numbered 0 to 11"),
        ({"segment": 1, "order": 1}, {}, "name it `rank`"),
        ({"segment": 1, "selected": [0, 1]}, {}, "give each segment a value"),
        ({"left": 9, "top": 9, "right": 4, "bottom": 12}, {}, "the box is -5 wide"),
        ({"left": 9, "top": 9, "right": 1e300, "bottom": 12}, {}, "too large"),
    ],
)
def test_bad_tables_import_nothing(study, columns, options, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.import_data(study, make_table(**columns), **options)
    assert read_evidence(study).empty


@pytest.mark.filterwarnings("ignore:The table has no column `rank`")
def test_real_people_replace_simulated_ones(study):
    dn.import_data(study, make_table(segment=1), name="dry run", simulated=True)
    dn.import_data(study, make_table(segment=2))
    assert read_evidence(study)[["source", "simulated"]].to_numpy().tolist() == [["table", False]] * 2


@pytest.mark.filterwarnings("ignore:The table has no column `rank`")
def test_one_import_is_removed_and_the_others_stay(study, tmp_path, run):
    maps = save_maps(tmp_path / "maps", {"kite-0": CELLS[0]})
    dn.import_data(study, maps)
    dn.import_data(study, make_table(segment=1), name="chosen")
    with pytest.raises(dn.DissonanceError, match="already has maps named 'maps'"):
        dn.import_data(study, make_table(segment=1), name="maps")
    with pytest.raises(dn.DissonanceError, match="It has: 'chosen', 'maps'"):
        dn.remove_import(study, "other")
    with pytest.raises(dn.DissonanceError, match="either"):
        run("import", study.path, maps, "--remove", "maps")
    assert "Removed 'chosen': 2 rows" in run("import", study.path, "--remove", "chosen")
    assert (len(read_evidence(study)), len(read_maps(study))) == (0, 1)


@pytest.mark.filterwarnings("ignore:The table has no column `rank`")
def test_people_s_mean_is_frozen_for_reveal_and_outlasts_its_import(tmp_path):
    study = create_grid_study(tmp_path / "study", images=["kite-0"])
    dn.import_data(study, save_maps(tmp_path / "cam", {"kite-0": CELLS[0]}), kind="model")
    dn.import_data(study, make_table(participant=list("aaabbc"), segment=[5, 9, 2, 9, 5, 9]))
    with open_transaction(study) as connection:
        write_fact(connection, "closed", ["select"])
        assert list_unselected_images(connection, study, "real") == set()
    name, order = compute_preview_orders(study, ["kite-0"])["kite-0"]
    assert (name, order[:3]) == ("human", [9, 5, 2])
    open_reveal(study, "real")
    with pytest.raises(dn.DissonanceError, match="cannot be removed"):
        dn.remove_import(study, "cam")
    assert dn.remove_import(study, "table") == {"evidence": 3}
    with open_transaction(study, "read") as connection:
        assert connection.execute(schema.orderings.select().filter_by(name="human")).one().segments == order


@pytest.mark.filterwarnings("ignore:The table has no column `rank`")
def test_evidence_is_backed_up_erased_and_exported(study, tmp_path, run):
    dn.import_data(study, make_table(segment=[1, 2]))
    backup_study(study, tmp_path / "backup.zip")
    restore_study(tmp_path / "backup.zip", tmp_path / "again")
    run("erase", tmp_path / "again", "a", "--yes")
    (file,) = export_study(tmp_path / "again")
    assert pd.read_csv(file).query("per_pixel > 0")[["participant", "segment"]].to_numpy().tolist() == [
        ["b", 2]
    ]
