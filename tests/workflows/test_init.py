import numpy as np
import pandas as pd
import pytest
from networks import IMAGENET_NORMALIZATION, ColourNetwork, create_convnet, save_photos

import dissonance as dn
from dissonance.study.label_classes import find_class_indices

COLOURS = dn.load_model(
    ColourNetwork(), name="colours", classes=["red", "green", "blue"], input_size=16, mean=0, std=1
)


def create_study(tmp_path, names, **options):
    return dn.init_study(
        tmp_path / "study", save_photos(tmp_path / "in", names), n_segments=6, **options
    ).study


def get_labels(study):
    return {image: item.label for image, item in study.items.items()}


def test_class_directories_by_name_synonym_id_and_index(tmp_path):
    (tmp_path / "in/__MACOSX").mkdir(parents=True)
    for stray in (".DS_Store", "notes.txt", "._a.jpg", "__MACOSX/b.jpg"):
        (tmp_path / "in" / stray).write_text("not a photo")
    study = create_study(tmp_path, ["Go_Kart/a.JPG", "Tinca tinca/a.png", "n04398044/c.webp", "471/d.jpeg"])
    assert get_labels(study) == {
        "Go_Kart-a": "go-kart",
        "Tinca tinca-a": "tench",
        "c": "teapot",
        "d": "cannon",
    }
    assert study.segments("c").shape == study.image("c").shape[:2] == (40, 56)


def test_file_names(tmp_path):
    study = create_study(tmp_path, ["n02012849_crane.JPEG", "n03126707_crane.JPEG"])
    assert sorted(study.labels) == ["crane (n02012849)", "crane (n03126707)"]


@pytest.mark.filterwarnings("ignore:Left out, with no label")
def test_labels_table(tmp_path):
    (tmp_path / "labels.csv").write_text("My photos\nFile;Class\nphotos\\007.PNG;NA\nb;na\n")
    study = create_study(tmp_path, ["007.png", "b.png", "c.png"], labels=tmp_path / "labels.csv")
    assert get_labels(study) == {"007": "NA", "b": "NA"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["crane/a.png", "teapot/b.png"], "'crane' is ambiguous.*n02012849.*n03126707"),
        (["gokrat/a.png", "teapot/b.png", "cannon/c.png"], "'gokrat' is not one of.*'go-kart'"),
        (["a.png"], "No label for a.png"),
    ],
)
def test_label_errors_leave_nothing(tmp_path, names, message):
    with pytest.raises(dn.DissonanceError, match=message):
        create_study(tmp_path, names)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_own_classes_and_numbers(tmp_path):
    assert sorted(create_study(tmp_path / "a", ["healthy/a.png", "leaf_rust/b.png"]).labels) == [
        "healthy",
        "leaf rust",
    ]
    assert sorted(create_study(tmp_path / "b", ["0/a.png", "1/b.png"]).labels) == ["0", "1"]


def test_damaged_photo_is_named_by_the_command(tmp_path, command):
    save_photos(tmp_path / "in", ["teapot/a.png", "teapot/b.png"])
    (tmp_path / "in/teapot/b.png").write_bytes((tmp_path / "in/teapot/b.png").read_bytes()[:200])
    result = command("init", tmp_path / "study", tmp_path / "in")
    assert result.returncode == 1
    assert "b.png" in result.stderr
    assert "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_existing_study_is_kept(tmp_path):
    secret = create_study(tmp_path, ["teapot/a.png"]).secret
    with pytest.raises(dn.DissonanceError, match="already exists"):
        create_study(tmp_path, ["teapot/a.png"])
    assert dn.open_study(tmp_path / "study").secret == secret


@pytest.mark.filterwarnings("ignore:.*model-labelled")
def test_model_labels_the_unlabelled_and_the_report_says_so(tmp_path):
    study = create_study(tmp_path, ["holiday/red.png", "holiday/blue.png"], label_with=COLOURS)
    assert get_labels(study) == {"red": "red", "blue": "blue"}
    assert "prediction of colours" in dn.analyse_study(study).report.notices[0]


def test_sampling_keeps_only_what_the_models_get_right(tmp_path):
    names = [f"{colour}/{i}.png" for colour in ("red", "green", "blue") for i in range(3)]
    photos = save_photos(tmp_path / "in", names)
    for i in range(2):
        (photos / f"blue/{i}.png").write_bytes((photos / "red/0.png").read_bytes())
    options = {"per_class": 2, "correct_by": [COLOURS], "n_segments": 4}
    study = dn.init_study(tmp_path / "a", photos, n_classes=2, **options).study
    assert sorted(get_labels(study).values()) == ["green", "green", "red", "red"]
    with pytest.raises(dn.DissonanceError, match="Only 2 classes"):
        dn.init_study(tmp_path / "b", photos, n_classes=3, **options)


def test_geometry(tmp_path):
    photos = save_photos(tmp_path / "in", ["teapot/a.png"], size=(300, 900))
    assert dn.init_study(tmp_path / "a", photos).study.image("a").shape == (149, 448, 3)
    cropped = dn.init_study(tmp_path / "b", photos, crop=True).study
    assert np.array_equal(cropped.image("a"), dn.read_image(photos / "teapot/a.png")[:, 300:600])


def test_modified_stimuli_and_unknown_settings_are_rejected(tmp_path):
    study = create_study(tmp_path, ["teapot/a.png", "teapot/b.png"])
    (study.path / "stimuli/a.png").write_bytes(study.files("b")[0])
    with pytest.raises(dn.DissonanceError, match="changed or removed after init"):
        study.image("a")
    settings = study.path / "study.toml"
    settings.write_text(settings.read_text("utf-8").replace("tolerance =", "tolerence ="), "utf-8")
    with pytest.raises(dn.DissonanceError, match=r"explain\.tolerence: Extra inputs"):
        dn.open_study(study)


@pytest.mark.parametrize("directories", [["A", "A+", "A-"], ["bò", "bơ"], ["-1", "1"], ["3", "8"]])
def test_own_classes_stay_apart(tmp_path, directories):
    study = create_study(
        tmp_path,
        [f"{name}/{i}.png" for i, name in enumerate(directories)],
        **{"classes": "own"} if "1" in directories else {},
    )
    assert sorted(study.labels) == directories
    model = dn.load_model(
        create_convnet(len(directories)), classes=directories, input_size=16, **IMAGENET_NORMALIZATION
    )
    assert list(find_class_indices(study.labels.values(), model).values()) == list(range(len(directories)))


@pytest.mark.filterwarnings("ignore:.*model-labelled")
def test_splits_and_numbered_albums_are_not_classes(tmp_path):
    assert get_labels(
        create_study(tmp_path / "a", ["train/red/a.png", "test/blue.png"], label_with=COLOURS)
    ) == {
        "a": "red",
        "blue": "blue",
    }
    assert get_labels(create_study(tmp_path / "b", ["01/red.png", "02/green.png"], label_with=COLOURS)) == {
        "red": "red",
        "green": "green",
    }


def test_an_ambiguous_index_base_is_rejected(tmp_path):
    with pytest.raises(dn.DissonanceError, match="numbers from 1"):
        dn.explain_study(create_study(tmp_path, ["1/a.png", "2/b.png"]), COLOURS)


@pytest.mark.parametrize("name", ["{other}/1.png", "1.png"])
def test_data_on_an_unsampled_photo_matches_no_other_photo(tmp_path, name):
    study = create_study(tmp_path, ["teapot/1.png", "cannon/1.png"], n_classes=1)
    (other,) = {"teapot", "cannon"} - set(study.labels)
    rows = pd.DataFrame({"participant": "p", "image": [name.format(other=other)], "rank": 1, "segment": 0})
    with pytest.raises(dn.DissonanceError, match="no image"):
        dn.import_data(study, rows)
