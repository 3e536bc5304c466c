"""Models without classes of their own, in studies and in the lenses that need only an embedding."""

import numpy as np
import pandas as pd
import pytest
import torch
from synthetic_scenes import write_synthetic_dataset
from tiny_transformers import CLASSES, save_class_images

import dissonance as dn
from dissonance.study.explanations import read_model_values

pytestmark = [pytest.mark.filterwarnings("ignore:.* s a pass on"), pytest.mark.usefixtures("eager_engine")]


@pytest.mark.filterwarnings("ignore:Left out of the comparisons of where")
@pytest.mark.filterwarnings("ignore:.* has no classes of its own")
@pytest.mark.filterwarnings("ignore:.* chose among 3 classes")
def test_a_study_gives_its_labels_to_a_zero_shot_model_and_a_backbone(tiny, tmp_path, run):
    save_class_images(tmp_path / "photos", 0, per_class=1)
    save_class_images(tmp_path / "examples", 1, per_class=4)
    save_class_images(tmp_path / "few", 1)
    (tmp_path / "few/cat").rename(tmp_path / "few/cow")
    study = dn.init_study(tmp_path / "study", tmp_path / "photos", n_segments=4, classes="own").study
    (tmp_path / "mapping.csv").write_text("class,model_class\ncat,1\ndog,0\n")
    command_line = ["explain", study.path, "--budget", 16, "--mapping", tmp_path / "mapping.csv"]
    command_line += ["--model", tiny("clip")[0], "--model", tiny("dinov2")[0]]
    for options, message in [
        ([], "dinov2 has no classes.*give `examples`"),
        (["--examples", tmp_path / "photos"], "also among the images"),
        (["--examples", tmp_path / "few"], "need a directory for each.*but have cow"),
    ]:
        with pytest.raises(dn.DissonanceError, match=message):
            run(*command_line, *options)
        assert read_model_values(study) == {}
    command_line += ["--examples", tmp_path / "examples"]
    run(*command_line)
    assert run(*command_line).count("3 already done") == 2

    for kind, options in {
        "clip": {"classes": CLASSES},
        "dinov2": {"examples": tmp_path / "examples"},
    }.items():
        model = dn.load_model(tiny(kind)[0], **options)
        for image, item in study.items.items():
            direct = dn.explain(model, study.image(image), study.segments(image), item.label)
            np.testing.assert_allclose(read_model_values(study)[kind][image], direct.values, atol=1e-4)
    run("report", study.path)
    page = (study.path / "report/index.html").read_text(encoding="utf-8")
    assert "“a photo of a {}.”" in page
    assert "12 examples in 3 classes" in page


@pytest.mark.filterwarnings("ignore:Classes left out")
def test_init_keeps_the_photos_that_a_zero_shot_model_gets_right(tiny, tmp_path):
    save_class_images(tmp_path / "photos", 0, per_class=4)
    paths = sorted(tmp_path.glob("photos/*/*.png"))
    logits = dn.load_model(tiny("clip")[0], classes=CLASSES).logits(map(dn.read_image, paths))
    correct_ids = {
        p.stem for p, index in zip(paths, logits.argmax(1), strict=True) if CLASSES[index] == p.parent.name
    }
    result = dn.init_study(tmp_path / "study", tmp_path / "photos", correct_by=tiny("clip")[0], n_segments=4)
    assert 0 < len(correct_ids) < len(paths)
    assert set(result.study.items) == correct_ids


def test_the_grid_has_a_backbones_true_embedding(tiny, tmp_path):
    save_class_images(tmp_path, 0, per_class=10)
    directory, reference_model, processor = tiny("dinov2")

    class ClassToken(torch.nn.Module):
        def forward(self, batch):
            return reference_model(batch).last_hidden_state[:, 0]

    loaded_model = dn.load_model(directory)
    reference_wrapper = dn.load_model(
        ClassToken(), name="dinov2", input_size=32, mean=processor.image_mean, std=processor.image_std
    )
    result, expected = (
        dn.knowledge_grid(tmp_path, model).neighbours for model in (loaded_model, reference_wrapper)
    )
    pd.testing.assert_frame_equal(result, expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["dinov2", "siglip"])
def test_concepts_are_found_in_a_backbones_tokens(kind, tiny, tmp_path):
    root = write_synthetic_dataset(tmp_path / "data", ["bar", "pier"], per_scene=3)
    result = dn.concepts(root, tiny(kind)[0], random_weights=True, cache=tmp_path / "cache")
    assert (result.settings.method, result.settings.layer_shape) == ("activation", (16, 4, 4))
    assert pd.notna(result.scores[["score", "random_score"]]).all(axis=None)
