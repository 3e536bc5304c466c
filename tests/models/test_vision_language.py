"""Local vision-language models, against whole passes of transformers' own."""

import numpy as np
import pytest
import torch
from builders import create_grid_study
from PIL import Image
from scipy.special import logsumexp
from tiny_transformers import CLASSES, SIDE, create_random_image, save_class_images

import dissonance as dn
from dissonance.errors import DissonanceWarning
from dissonance.inference import embed_images
from dissonance.models.vision_language import VisionLanguageNetwork
from dissonance.study.explanations import read_model_values

pytestmark = pytest.mark.filterwarnings("ignore:.* s a pass on")


def compute_log_probability(reference_model, processor, image, prompt, answer):
    """Of an answer and the end of its turn, from one pass over the whole conversation."""
    prompt_text = f"user: <image>{prompt}<end>\nassistant:"
    prompt_inputs, full_inputs = (
        processor(text=text, images=[Image.fromarray(image)], return_tensors="pt")
        for text in (prompt_text, f"{prompt_text} {answer}<end>")
    )
    token_log_probabilities = (
        reference_model(**full_inputs)
        .logits[0, :-1]
        .log_softmax(-1)
        .gather(1, full_inputs["input_ids"][0, 1:, None])
    )
    return token_log_probabilities[prompt_inputs["input_ids"].shape[1] - 1 :].sum().item()


@pytest.mark.parametrize("kind", ["smolvlm", "llava"])
def test_a_logit_is_the_log_probability_of_the_whole_answer(kind, tiny):
    directory, reference_model, processor = tiny(kind)
    model = dn.load_model(directory, classes=CLASSES, question="Which?")
    prompt = "Which? Answer with exactly one of these options: cat, dog, fire truck."
    assert prompt in model.notices[0]
    images = [create_random_image(0), create_random_image(1), np.zeros((SIDE, SIDE, 3), np.uint8)]
    forms = [[name, f"{name}.", name.capitalize(), f"{name.capitalize()}."] for name in CLASSES]
    expected = [
        [
            [
                compute_log_probability(reference_model, processor, image, prompt, form)
                for form in option_forms
            ]
            for option_forms in forms
        ]
        for image in images
    ]
    assert np.ptp(logsumexp(expected, axis=2), axis=0).min() > 0.01
    np.testing.assert_allclose(model.logits(images), logsumexp(expected, axis=2), atol=1e-4)


def test_judgments_states_the_time_shuffles_the_options_and_keeps_the_answers(tiny, tmp_path, monkeypatch):
    trials, orders, request_reply_original = (
        save_class_images(tmp_path, 0, per_class=4),
        [],
        VisionLanguageNetwork.request_reply,
    )

    def record_call(self, image, order, stopped):
        assert any("12 passes take about" in str(warning.message) for warning in warning_records)
        orders.append(tuple(order))
        return request_reply_original(self, image, order, stopped)

    def collect_answers():
        return dn.judgments(trials, models=tiny("smolvlm")[0], stimuli=tmp_path, resamples=50).model_trials

    monkeypatch.setattr(VisionLanguageNetwork, "request_reply", record_call)
    with pytest.warns(DissonanceWarning) as warning_records:
        first = collect_answers()
    assert len(set(orders)) > 2 and {*first["response"]} <= {*CLASSES}
    assert collect_answers().equals(first)
    assert len(orders) == 12


def test_explain_warns_of_the_duration(tiny, tmp_path):
    study = create_grid_study(tmp_path / "study", ["cat", "dog"], per_class=1, rows=1, columns=2)
    # Two images take 16 passes each, and one for each of their two segments in three orderings.
    with pytest.warns(DissonanceWarning, match="44 passes take about"):
        dn.explain_study(study, tiny("smolvlm")[0], budget=16)
    model, image = dn.load_model(tiny("smolvlm")[0], classes=["cat", "dog"]), study.image("dog-0")
    logits = model.logits([image, np.full_like(image, study.settings.fill)])
    unmasked, blank = logits[:, 1] - logits.mean(axis=1)
    assert sum(read_model_values(study)["smolvlm"]["dog-0"]) == pytest.approx(unmasked - blank, abs=1e-4)
    assert torch.is_grad_enabled()
    with pytest.raises(dn.DissonanceError, match="has no embedding"):
        embed_images(model, [image])
