"""On a CUDA device: `dn.explain` against shap at equal error, and `Model.logits` against an eager loop.

The error to reach is that of shap's KernelExplainer with 1,000 samples, which gets the same GPU at its best
batch size. Budgets grow by a quarter until `dn.explain` has it. The photos are scikit-image's.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from explain import run_kernel_shap
from measurement import measure_call
from shapley_cases import FILL, Case, fit_least_squares
from skimage import data

import dissonance as dn
from dissonance.io.images import make_fill_image, resize_image

MODELS = ["resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"]
PHOTOS = {"chelsea": data.chelsea, "coffee": data.coffee, "astronaut": data.astronaut}
SEEDS = range(3)


def create_eager_game(model, image, segments, label):
    visible, hidden = (
        torch.tensor(model.prepare(pixels), device="cuda") for pixels in (image, make_fill_image(image, FILL))
    )
    segments = torch.tensor(segments, device="cuda").long()

    @torch.inference_mode()
    def game(coalitions, batch_size=256):
        batches = torch.tensor(coalitions, device="cuda").bool().split(batch_size)
        logits = torch.cat(
            [model.module(torch.where(b[:, segments][:, None], visible, hidden)) for b in batches]
        )
        return (logits[:, label] - logits.mean(dim=1)).cpu().numpy()

    return game


def compare_with_shap(model, photo):
    image = resize_image(PHOTOS[photo](), model.input_size)
    segments, label = dn.segment(image), int(model.logits([image]).argmax())
    game = create_eager_game(model, image, segments, label)
    case = Case(photo, model, image, segments, label, *fit_least_squares(game, 50, pairs=16384))
    best = min((64, 128, 256, 512), key=lambda size: measure_call(lambda: game(np.ones((1024, 50)), size))[0])

    def measure(explainer):
        explainer(len(SEEDS))  # To warm up.
        runs = [measure_call(lambda seed=seed: explainer(seed)) for seed in SEEDS]
        return np.median([seconds for seconds, _ in runs]), np.mean(
            [case.compute_squared_error(v) for _, v in runs]
        )

    shap_seconds, target = measure(lambda seed: run_kernel_shap(lambda rows: game(rows, best), 50, seed))
    budget, error = 52, np.inf
    while error > target:
        budget = round(budget * 1.25)
        seconds, error = measure(
            lambda seed, budget=budget: (
                dn.explain(model, image, segments, label, budget=budget, seed=seed).values
            )
        )
    return {"photo": photo, "passes": budget, "seconds": seconds, "shap_seconds": shap_seconds}


def compare_with_loop(model):
    images = [np.roll(data.astronaut(), shift, axis=1) for shift in range(1024)]

    @torch.inference_mode()
    def run_eager_loop(batch_size):
        starts = range(0, len(images), batch_size)
        batches = (np.stack([*map(model.prepare, images[start : start + batch_size])]) for start in starts)
        return [model.module(torch.tensor(batch, device="cuda")).cpu() for batch in batches]

    model.logits(images)
    eager = min(measure_call(lambda size=size: run_eager_loop(size))[0] for size in (16, 64, 256))
    return eager / measure_call(lambda: model.logits(images))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for name in parser.parse_args().models:
        model = dn.load_model(name, device="cuda")
        table = pd.DataFrame([compare_with_shap(model, photo) for photo in PHOTOS])
        print(name, table.assign(ratio=table["shap_seconds"] / table["seconds"]).round(3), sep="\n")
        print(f"Model.logits is {compare_with_loop(model):.1f} times as fast as an eager loop.", flush=True)


if __name__ == "__main__":
    main()
