"""`dn.explain` against shap at equal error where passes are cheap: 64-pixel inputs, 50 segments.

The simulated GPU replays recorded outputs at 15,000 passes a second for both, and sleeps meanwhile. It has no
latency for each call. These photos and ResNet-18 shaped no constant of the fit for cheap passes.
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from explain import compute_rms, interpolate_at_error, measure, run_kernel_shap, sweep_budgets
from measurement import get_data_directory, measure_call
from PIL import Image
from shapley_cases import FILL, Case, Remembered, fit_least_squares

import dissonance as dn
from dissonance import inference
from dissonance.inference import engines
from dissonance.inference.masking import MaskedImage
from dissonance.io.images import resize_image
from dissonance.models import devices, pytorch

MODELS = ["mobilenetv3_small_100.lamb_in1k", "resnet18.a1_in1k"]
PASSES_PER_SECOND = 15_000
SEED_COUNT, IMAGE_COUNT = 2, 300


class ReplayEngine(engines.Engine):
    """Records a call's outputs the first time, and replays them afterwards."""

    name = "simulated"

    def __init__(self, engine):
        self.engine, self.recordings, self.busy_seconds = engine, {}, 0

    def run(self, images, batch_size=None):
        return self.engine.run(images, batch_size)

    def run_masked(self, masking, coalitions):
        start, seconds = time.perf_counter(), len(coalitions) / PASSES_PER_SECOND
        if (key := (masking.visible.tobytes(), coalitions.tobytes())) not in self.recordings:
            self.recordings[key] = self.engine.run_masked(masking, coalitions)
        self.busy_seconds += seconds
        time.sleep(max(start + seconds - time.perf_counter(), 0))
        return self.recordings[key]


@contextmanager
def simulate_gpu(case):
    """Make Dissonance choose as it does on a CUDA device, and yield the engine that stands for that."""
    with (
        mock.patch.dict(pytorch.MAX_CHEAP_SIZES, cpu=pytorch.MAX_CHEAP_SIZES["cuda"]),
        mock.patch.object(devices, "is_gpu", lambda device: True),
    ):
        selected = MaskedImage(case.model, case.image, case.segments, FILL)._engines
        with (
            mock.patch.object(selected, "exact", ReplayEngine(selected.exact)),
            mock.patch.object(selected, "get_half", lambda half_precision: None),
        ):
            yield selected.exact


def measure_replay(call):
    call()
    return measure_call(call)


def create_case(model, path):
    image = resize_image(dn.read_image(path), model.input_size)
    case = Case(path.stem, model, image, dn.segment(image), int(model.logits([image]).argmax()), None, 0)
    case.exact, case.variance = fit_least_squares(Remembered(case), case.segments.max() + 1, pairs=2048)
    return case


def compare_on_simulated_gpu(case):
    n, exact_game = len(case.exact), Remembered(case)
    target = compute_rms(case, [run_kernel_shap(exact_game, n, seed) for seed in range(SEED_COUNT)])
    explain = partial(dn.explain, case.model, case.image, case.segments, case.label)
    with simulate_gpu(case) as engine:
        masking = MaskedImage(case.model, case.image, case.segments, FILL)._masking

        def evaluate_game(coalitions):
            logits = engine.run_masked(masking, coalitions.astype(bool))[0]
            return logits[:, case.label] - logits.mean(axis=1)

        def run_dissonance(budget, seed):
            return measure_replay(lambda: explain(budget=budget, seed=seed).values)

        shap_seconds = measure_replay(lambda: run_kernel_shap(evaluate_game, n, 0))[0]
        passes, seconds = interpolate_at_error(
            sweep_budgets(case, run_dissonance, 192, target, SEED_COUNT, 1), target
        )
        default_seconds, result = measure_replay(explain)
    reach = 1.96 * np.sqrt(result.errors**2 + case.variance / n)
    return {
        "photo": case.photo,
        "passes": passes,
        "seconds": seconds,
        "shap": shap_seconds / seconds,
        "default_passes": result.evaluations,
        "default_seconds": default_seconds,
        "covered": np.mean(np.abs(result.values - case.exact) <= reach),
    }


def measure_busy_share(cases, directory):
    """Run the attribution stage of `explain` on `IMAGE_COUNT` files, which repeat the cases' photos."""
    jobs = {}
    for index in range(IMAGE_COUNT):
        case, path = cases[index % len(cases)], Path(directory, f"{index}.png")
        Image.fromarray(case.image).save(path)
        images = inference.LazyImage.from_file(path), inference.LazyImage.from_array(case.segments)
        jobs[index] = inference.AttributionJob(*images, [case.label])
    compute = partial(
        inference.compute_attributions, case.model, options=inference.AttributionOptions(), use_cache=False
    )
    with simulate_gpu(case) as engine:
        list(compute({index: jobs[index] for index in range(len(cases))}))
        engine.busy_seconds = 0
        seconds = measure_call(lambda: list(compute(jobs)))[0]
    return engine.busy_seconds / seconds, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--photos", type=int, default=3)
    options = parser.parse_args()
    paths = sorted((get_data_directory() / "outlines" / "org_img").iterdir())[::10][: options.photos]
    for name in options.models:
        model = dn.load_model(name, input_size=64, device="cpu")
        cases = [create_case(model, path) for path in paths]
        print(f"\n{name} on a simulated GPU. `shap` is how many times as long shap takes.")
        print(pd.DataFrame(map(compare_on_simulated_gpu, cases)).round(3).to_string(index=False), flush=True)
        if name == MODELS[0]:
            with tempfile.TemporaryDirectory() as directory:
                share, seconds = measure_busy_share(cases, directory)
            print(f"{IMAGE_COUNT} images take {seconds:.1f} s. The simulated GPU is {share:.0%} busy.")
            table = pd.DataFrame(measure(case, None, [], SEED_COUNT)[0] for case in cases)
            print("On the real CPU:", table.round(3).to_string(index=False), sep="\n", flush=True)


if __name__ == "__main__":
    main()
