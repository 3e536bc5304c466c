"""transformers' classifiers, zero-shot models and backbones, against transformers' own outputs."""

import io
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from networks import IMAGENET_NORMALIZATION
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from tiny_transformers import CLASSES, SIDE, SQUARE, VISION, create_random_image, save_class_images

import dissonance as dn
from dissonance.inference import embed_images
from dissonance.io.classes import load_imagenet_classes
from dissonance.models.heads import fit_head, read_examples
from dissonance.models.layers import find_layer
from dissonance.models.loaders.transformers_models import TEMPLATES, Templates

IMAGES = [create_random_image(seed) for seed in range(3)]
QUARTERS = np.arange(4).reshape(2, 2).repeat(SIDE // 2, 0).repeat(SIDE // 2, 1)


def preprocess_images(processor, images=IMAGES):
    return processor(images=images, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("kind", ["vit", "resnet", "bgr"])
def test_a_classifier_gives_transformers_logits(kind, tiny):
    directory, reference_model, processor = tiny(kind)
    model = dn.load_model(directory)
    assert (model.name, model.classes.names, model.notices) == (kind, CLASSES, ())
    np.testing.assert_allclose(
        model.logits(IMAGES), reference_model(preprocess_images(processor)).logits, atol=1e-4
    )
    assert model.for_task(["oak", "ash"]) is model


@pytest.mark.parametrize("kind", ["clip", "siglip", "metaclip", "altclip", "chinese_clip"])
def test_a_zero_shot_model_gives_transformers_logits(kind, tiny):
    directory, reference_model, processor, tokenizer = tiny(kind)

    def compute_reference_outputs(template):
        padding = {"padding": "max_length", "max_length": 64} if kind == "siglip" else {"padding": True}
        text = tokenizer([template.format(name) for name in CLASSES], return_tensors="pt", **padding)
        return reference_model(pixel_values=preprocess_images(processor), **text)

    model = dn.load_model(directory, classes=["cat", "dog", "fire_truck"], prompts=["a {}"])
    np.testing.assert_allclose(
        model.logits(IMAGES), compute_reference_outputs("a {}").logits_per_image, atol=1e-4
    )
    assert "“a {}”" in model.notices[0]
    base_model, reference_outputs = (
        dn.load_model(directory),
        [compute_reference_outputs(template) for template in TEMPLATES],
    )
    mean = torch.nn.functional.normalize(sum(entry.text_embeds for entry in reference_outputs))
    expected = reference_outputs[0].image_embeds @ mean.T * reference_model.logit_scale.exp() + getattr(
        reference_model, "logit_bias", 0
    )
    np.testing.assert_allclose(base_model.for_task(CLASSES).logits(IMAGES), expected, atol=1e-4)
    for variant in (base_model, model):
        np.testing.assert_allclose(
            embed_images(variant, IMAGES), reference_outputs[0].image_embeds, atol=1e-5
        )


def test_prompts_are_embedded_once_and_are_part_of_the_fingerprint(tiny, tmp_path, monkeypatch):
    directory = tiny("clip")[0]
    model = dn.load_model(directory, classes=CLASSES)
    others = [
        dn.load_model(directory, classes=CLASSES[::-1]),
        dn.load_model(directory, classes=CLASSES, prompts=["{}"]),
    ]
    assert len({entry.fingerprint for entry in (model, *others)}) == 3
    monkeypatch.setattr(Templates, "_compute_head", None)
    moved = dn.load_model(shutil.copytree(directory, tmp_path / "elsewhere"), classes=CLASSES)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(moved)).logits(IMAGES), model.logits(IMAGES))
    assert moved.fingerprint == model.fingerprint


@pytest.mark.parametrize("kind", ["dinov2", "dino"])
def test_a_backbone_gives_its_class_token_and_never_a_random_pooler(kind, tiny):
    directory, reference_model, processor = tiny(kind)
    model = dn.load_model(directory)
    np.testing.assert_allclose(
        embed_images(model, IMAGES), reference_model(preprocess_images(processor))[0][:, 0], atol=1e-4
    )
    assert find_layer(model).shape == (16, 4, 4)


@given(st.integers(2, 4), st.integers(0, 99))
def test_a_head_gives_scikit_learns_probabilities(n_classes, seed):
    points = np.random.default_rng(seed).normal(5, 30, (13, 6))
    labels, scaled = np.arange(13) % n_classes, (points - points.mean(0)) / points.var(0).mean() ** 0.5
    head, reference_regression = (
        fit_head(points, labels),
        LogisticRegression(class_weight="balanced").fit(scaled, labels),
    )
    result = torch.tensor(points @ head.weight.T + head.bias).softmax(1)
    np.testing.assert_allclose(result, reference_regression.predict_proba(scaled), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.* chose among 3 classes")
@pytest.mark.filterwarnings("ignore:.* has no classes of its own")
@pytest.mark.filterwarnings("ignore:Two people share about")
@pytest.mark.filterwarnings("ignore:Always right, or always wrong")
def test_judgments_reports_every_kind_of_model(tiny, tmp_path, run):
    save_class_images(tmp_path / "stimuli", 0).to_csv(tmp_path / "trials.csv", index=False)
    save_class_images(tmp_path / "examples", 1, per_class=6)
    (tmp_path / "mapping.csv").write_text("class,model_class\ncat,1\ndog,0\n")
    kinds = ["resnet", "siglip", "dinov2"]
    command_line = [
        "judgments",
        tmp_path / "trials.csv",
        "--stimuli",
        tmp_path / "stimuli",
        "--resamples",
        100,
    ]
    command_line += ["--out", tmp_path / "report", "--mapping", tmp_path / "mapping.csv"]
    command_line += [word for kind in kinds for word in ("--model", tiny(kind)[0])]
    with pytest.raises(dn.DissonanceError, match=r"dinov2 has no classes.*give `examples`"):
        run(*command_line)
    with pytest.raises(dn.DissonanceError, match=r"fitted to .*c0.png, which is also among the images"):
        run(*command_line, "--examples", tmp_path / "stimuli")
    run(*command_line, "--examples", tmp_path / "examples")
    page = (tmp_path / "report/index.html").read_text(encoding="utf-8")
    assert "“a photo of a {}.”" in page
    assert "18 examples in 3 classes" in page

    answers = pd.read_csv(tmp_path / "report/judgment_model_trials.csv").groupby("observer")
    fitted, zero_shot = answers.get_group("dinov2"), answers.get_group("siglip")
    assert list(fitted["response"]) == list(fitted["truth"])
    images = [dn.read_image(next(tmp_path.glob(f"stimuli/*/{item}"))) for item in zero_shot["item"]]
    logits = dn.load_model(tiny("siglip")[0], classes=CLASSES).logits(images)
    assert list(zero_shot["response"]) == [CLASSES[index] for index in logits.argmax(1)]


def test_an_example_is_recognised_when_resized_and_compressed(data):
    examples = read_examples(data / "stimuli/edge")
    for path in examples.paths[::16]:
        Image.fromarray(dn.read_image(path)).resize((150, 150)).save(file := io.BytesIO(), "JPEG", quality=85)
        assert examples.find_copy(np.array(Image.open(file))) == path
    assert not any(
        examples.find_copy(dn.read_image(path)) for path in data.glob("stimuli/silhouette/*/*1.png")
    )


def test_a_timm_backbone_takes_a_head_and_keeps_its_embedding(tmp_path):
    save_class_images(tmp_path, 1)
    base_model = dn.load_model(
        timm.create_model("test_resnet", num_classes=0), input_size=SIDE, **IMAGENET_NORMALIZATION
    )
    model, example = base_model.for_task(CLASSES, tmp_path), dn.read_image(tmp_path / "cat/c0.png")
    assert model.classes.names == CLASSES
    np.testing.assert_allclose(embed_images(model, [example]), embed_images(base_model, [example]), atol=1e-6)
    with pytest.raises(dn.DissonanceError, match="also among the images"):
        dn.explain(model, example, QUARTERS, "cat")


@pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")
def test_timms_clip_towers_have_no_classes():
    def load_tower(name, **options):
        network = timm.create_model(name, depth=1, embed_dim=24, img_size=32, **options)
        return dn.load_model(network, input_size=32, **IMAGENET_NORMALIZATION)

    assert repr(load_tower("vit_base_patch16_clip_224.openai")).count("embedding of 512") == 1
    assert load_tower("vit_base_patch16_clip_224.openai", num_classes=5).has_classes
    assert load_tower("vit_base_patch16_clip_224.openai_ft_in1k").classes == load_imagenet_classes()


@pytest.mark.parametrize("kind", ["resnet", "vit", "clip", "siglip"])
def test_openvino_gives_the_exact_shapley_values(kind, tiny):
    model = dn.load_model(tiny(kind)[0], device="cpu").for_task(CLASSES)
    result = dn.explain(model, IMAGES[0], QUARTERS, "dog", fill="black")
    assert result.engine == "OpenVINO"
    masks = [np.isin(QUARTERS, np.flatnonzero([n >> index & 1 for index in range(4)])) for n in range(16)]
    logits = model.logits(IMAGES[0] * mask[..., None] for mask in masks)
    value, weights = logits[:, 1] - logits.mean(axis=1), [1 / 4, 1 / 12, 1 / 12, 1 / 4]
    exact = [
        sum(
            weights[n.bit_count()] * (value[n | 1 << index] - value[n])
            for n in range(16)
            if not n >> index & 1
        )
        for index in range(4)
    ]
    np.testing.assert_allclose(result.values, exact, atol=1e-4)


def test_a_classifiers_config_is_read(tmp_path):
    def load(**config):
        tf.ViTForImageClassification(tf.ViTConfig(**VISION, **config)).save_pretrained(tmp_path)
        tf.ViTImageProcessor(size=SQUARE).save_pretrained(tmp_path)
        return dn.load_model(tmp_path)

    names = [", ".join(synonyms) for synonyms in load_imagenet_classes().synonyms]
    assert load(id2label=dict(enumerate(names))).classes == load_imagenet_classes()
    assert load(id2label=dict(enumerate(sorted(names)))).classes.wnids[0] is None
    unnamed = load(num_labels=3, problem_type="multi_label_classification")
    assert (unnamed.classes.names, unnamed.assumed, unnamed.multi_label) == (list("012"), ("classes",), True)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("clip", {}, "no classes of its own. Name them"),
        ("clip", {"classes": ["cat"]}, "two or more `classes`"),
        ("clip", {"classes": ["a_b", "a b", "c"]}, "different names, not 'a b', 'a b'"),
        ("clip", {"prompts": ["a photo"]}, "needs {} where the class goes"),
        ("vit", {"prompts": ["a {}"]}, "`prompts` does not apply"),
        ("vit", {"examples": "."}, "vit is none"),
        ("vit", {"input_size": 64}, "Check input_size"),
        ("dinov2", {"classes": CLASSES}, "give `examples` instead"),
    ],
)
def test_invalid_options_are_rejected(kind, options, message, tiny):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.load_model(tiny(kind)[0], **options).logits(IMAGES)


def test_invalid_directories_are_rejected(tiny, tmp_path):
    directory = shutil.copytree(tiny("vit")[0], tmp_path / "model")
    weights, config = directory / "model.safetensors", json.loads((directory / "config.json").read_text())

    def assert_rejected(message):
        with pytest.raises(dn.DissonanceError, match=message):
            dn.load_model(directory)

    backbone_weights = {
        key: value.clone() for key, value in load_file(weights).items() if "classifier" not in key
    }
    save_file(backbone_weights, weights)
    assert_rejected("lacks weights that its network needs: classifier")
    weights.write_bytes(weights.read_bytes()[:100])
    assert_rejected("Cannot load.*damaged")
    (directory / "config.json").write_text(json.dumps(config | {"architectures": ["DetrForObjectDetection"]}))
    assert_rejected("is a DetrForObjectDetection")
    (directory / "preprocessor_config.json").unlink()
    assert_rejected("save its image processor")
    (directory / "config.json").write_text('{"architecture": "resnet18"}')
    assert_rejected("For one of timm's")


def test_numeric_classes_are_rejected_as_prompts(tiny):
    with pytest.raises(dn.DissonanceError, match="classes are numbers"):
        dn.load_model(tiny("clip")[0]).for_task(["1", "2"])


def test_remote_code_requires_trust_remote_code(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    directory, marker_path = shutil.copytree(tiny("vit")[0], tmp_path / "model"), tmp_path / "ran"
    (directory / "own.py").write_text(
        f"import transformers\nopen({str(marker_path)!r}, 'w').close()\n"
        "class Config(transformers.ViTConfig):\n    model_type = 'own'\n"
        "class Model(transformers.ViTForImageClassification):\n    config_class = Config\n"
    )
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (directory / "config.json").write_text(json.dumps(config))
    dn.load_model(directory)  # transformers has an architecture of this type itself.
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(dn.DissonanceError, match="trust_remote_code = true"):
        dn.load_model(directory)
    assert not marker_path.exists()
    assert dn.load_model(directory, trust_remote_code=True).classes.names == CLASSES
    assert marker_path.exists()
