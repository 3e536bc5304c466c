"""The time of `dn.explain` for each kind of model, against the same passes in transformers itself.

The peer is transformers' own model in eager PyTorch, at its best batch size, without its text tower.
Models are warmed up first. The last column compares their probabilities for the unmasked image.
"""

import argparse

import numpy as np
import pandas as pd
import skimage.data
import torch
import transformers
from measurement import measure_call

import dissonance as dn
from dissonance.models.loaders.transformers_models import TEMPLATES

CLASSES = ["cat", "dog", "bird"]
CASES = {
    "classifier": ("microsoft/resnet-50", "tabby"),
    "group of classes": ("microsoft/resnet-50", "cat"),
    "transformer classifier": ("google/vit-base-patch16-224", "tabby"),
    "zero-shot": ("google/siglip-base-patch16-224", "cat"),
}
"""A model and a label for each."""


def load_eager_model(name, zero_shot):
    """A function from pixels to transformers' own logits."""
    if not zero_shot:
        classifier = transformers.AutoModelForImageClassification.from_pretrained(name)
        return lambda pixels: classifier(pixels).logits
    model, normalize = transformers.AutoModel.from_pretrained(name), torch.nn.functional.normalize
    prompts = [template.format(one) for one in CLASSES for template in TEMPLATES]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(prompts, padding="max_length", return_tensors="pt")
    texts = normalize(model.get_text_features(**tokens).pooler_output)
    head = normalize(texts.unflatten(0, (len(CLASSES), -1)).mean(1)).T * model.logit_scale.exp()
    return lambda pixels: normalize(model.get_image_features(pixels).pooler_output) @ head


def measure_model_kind(kind, passes, batch_sizes):
    name, label = CASES[kind]
    model, image = dn.load_model(name, device="cpu").for_task(CLASSES), skimage.data.cat()
    segments = dn.segment(image)
    dn.explain(model, image, segments, label, budget=min(passes, 64))
    seconds, result = measure_call(lambda: dn.explain(model, image, segments, label, budget=passes))
    with torch.inference_mode():
        eager_model, pixels = (
            load_eager_model(name, kind == "zero-shot"),
            torch.tensor(model.prepare(image)[None]),
        )
        expected = eager_model(pixels)[0].softmax(0).numpy()
        seconds_per_pass = min(
            measure_call(lambda n=n: eager_model(pixels.repeat(n, 1, 1, 1)))[0] / n for n in batch_sizes
        )
    return {
        "kind": kind,
        "model": name,
        "classes in the label": len(result.members),
        "engine": result.engine,
        "passes a second": round(result.evaluations / seconds, 1),
        "transformers": round(1 / seconds_per_pass, 1),
        "times as fast": round(seconds_per_pass * result.evaluations / seconds, 1),
        "largest difference": f"{np.abs(result.probabilities - expected).max():.0e}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="kinds whose name holds this")
    parser.add_argument("--passes", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16], help="for the peer")
    options = parser.parse_args()
    rows = [
        measure_model_kind(kind, options.passes, options.batch_sizes)
        for kind in CASES
        if options.only in kind
    ]
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
