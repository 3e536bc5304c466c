"""Photos and models with reference Shapley values, none of which was used to tune the estimator."""

import json
import shelve
import time
from dataclasses import dataclass
from functools import cache

import numpy as np
from measurement import get_data_directory
from PIL import Image

import dissonance as dn
from dissonance.inference.masking import MaskedGame
from dissonance.io.cache import open_user_cache

FILL = (124, 116, 104)
ADDITIONAL_CASES = [
    ("resnet34.a1_in1k", "go-kart"),
    ("efficientnet_b0.ra_in1k", "cannon"),
    ("deit_tiny_patch16_224.fb_in1k", "boathouse"),
    ("deit_tiny_patch16_224.fb_in1k", "strainer"),
]
"""Models and photos whose reference is made here. ResNet-34 and DeiT-Ti were not used for tuning."""

load_model = cache(lambda name: dn.load_model(name, device="cpu"))


class Remembered:
    """The exact game. Its values are kept on disk, so that only timings need the model run again."""

    def __init__(self, case):
        self.game = MaskedGame(case.model, case.image, case.segments, case.label, FILL, "logit")
        (directory := open_user_cache("benchmarks").directory).mkdir(parents=True, exist_ok=True)
        self.path = str(directory / f"{case.photo}-{case.model.fingerprint}")
        self.passes = self.seconds = 0

    def __call__(self, coalitions):
        start, coalitions = time.perf_counter(), np.asarray(coalitions, bool)
        keys = [np.packbits(row).tobytes().hex() for row in coalitions]
        with shelve.open(self.path) as shelf:
            stored = shelf.get("values", {})
            if new := [i for i, key in enumerate(keys) if key not in stored]:
                stored |= zip([keys[i] for i in new], self.game(coalitions[new])[:, 0].tolist(), strict=True)
                shelf["values"] = stored
        self.passes += len(keys)
        self.seconds += time.perf_counter() - start
        return np.array([stored[key] for key in keys])


@dataclass
class Case:
    photo: str
    model: object
    image: np.ndarray
    segments: np.ndarray
    label: int
    exact: np.ndarray
    variance: float
    """The reference's own squared error."""

    def compute_squared_error(self, values):
        return (((values - self.exact) ** 2).sum() - self.variance) / (
            self.exact @ self.exact - self.variance
        )


def load_cases(only=""):
    directory = get_data_directory() / "shapley"
    references = {file.stem: json.loads(file.read_text()) for file in sorted(directory.glob("*.json"))}
    for name, photo in [*sorted((r["model"], photo) for photo, r in references.items()), *ADDITIONAL_CASES]:
        if only in f"{name} {photo}":
            stored, segments = references[photo], np.array(Image.open(directory / f"{photo}.segments.png"))
            image, exact = dn.read_image(directory / f"{photo}.png"), np.array(stored["values"])
            case = Case(photo, load_model(name), image, segments, stored["label"], exact, stored["variance"])
            if name != stored["model"]:
                case.exact, case.variance = fit_least_squares(Remembered(case), len(exact))
            yield case


def fit_least_squares(game, n, pairs=4096):
    """Shapley values by paired, weighted least squares, and their squared error by jackknife."""
    rng = np.random.default_rng(12345)
    present = rng.random((pairs, n)).argsort(axis=1) < rng.integers(1, n, (pairs, 1))
    odd, sizes = (game(present) - game(~present)) / 2, present.sum(axis=1)
    total_value = np.subtract(*game(np.array([[True] * n, [False] * n])))

    def solve(rows):
        x = present[rows] - 0.5
        weighted = x.T / (sizes[rows] * (n - sizes[rows]))
        system = np.block([[weighted @ x, np.ones((n, 1))], [np.ones((1, n)), np.zeros((1, 1))]])
        return np.linalg.solve(system, np.append(weighted @ odd[rows], total_value))[:n]

    jackknife_estimates = [solve(np.arange(pairs) % 8 != part) for part in range(8)]
    return solve(slice(None)), 7 * np.var(jackknife_estimates, axis=0).sum()
