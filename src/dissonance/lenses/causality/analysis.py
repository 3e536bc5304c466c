"""Train, store and score the experiment's networks, and assign pairs to the study's roles."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import compute_digest, write_atomically
from dissonance.io.text import StrictModel, validate
from dissonance.lenses.causality.cnn import SmallCnn, TrainingOptions, train_cnn
from dissonance.lenses.causality.measures import (
    LABEL_NAMES,
    LABELS,
    SIDE,
    Pair,
    canonicalize_rasters,
    rasterize_pair,
)
from dissonance.lenses.causality.measures.synthetic_pairs import generate_pairs
from dissonance.lenses.grid.analysis import EXAMPLE, ITEM, KNOWN
from dissonance.stats.accuracy import compute_wilson_interval
from dissonance.stats.inference import create_rng

NETWORK_FILE = "network.safetensors"
DEFAULT_GENERATED = 200_000
MAX_GENERATED = 2_000_000
PAPER_EPOCHS = 359
PROBABILITIES = ["p_forward", "p_backward", "p_neither"]

_SWAP = np.array([1, 0, 2])
"""The permutation of the outputs that swaps A and B."""
SET_COUNT, SET_SIZE, EXAMPLES_PER_CLASS = 5, 12, 3
N_PAIRS = 4050
"""The pair count of the paper's data set, used for generated ones too."""

_PER_SET = SET_SIZE // len(LABELS)
_ITEMS_PER_CLASS = SET_COUNT * _PER_SET


class TrainingRecord(StrictModel):
    """A network's training parameters."""

    format: int = 1
    real_pairs: int
    generated_pairs: int
    epochs: int
    paper: bool
    seed: int
    seen: tuple[str, ...]
    """The fingerprints of the real training pairs, which scoring excludes."""


@dataclass(frozen=True, eq=False)
class Network:
    cnn: SmallCnn
    recipe: TrainingRecord

    def save(self, directory: Path) -> None:
        weights = {name: value.cpu().contiguous() for name, value in self.cnn.state_dict().items()}
        write_atomically(
            directory / NETWORK_FILE,
            safetensors.torch.save(weights, {"recipe": self.recipe.model_dump_json()}),
        )

    def predict(self, pairs: Sequence[Pair]) -> pd.DataFrame:
        """Predict a row for each pair. One with a defect gets label 0, uniform probabilities and a note."""
        notes = [pair.find_defect() for pair in pairs]
        is_valid = np.array([not note for note in notes])
        probabilities = np.full((len(pairs), 3), 1 / 3)
        if is_valid.any():
            probabilities[is_valid] = self._compute_probabilities(
                rasterize_pairs(p for p, is_usable in zip(pairs, is_valid, strict=True) if is_usable)
            )
        forward, backward, neither = probabilities.T
        direction = np.sign(forward - backward).astype(int)
        label = np.where(np.maximum(forward, backward) > neither, direction, 0)
        for row in np.flatnonzero(is_valid & (direction == 0) & (forward > neither)):
            notes[row] = "both directions are equally likely"
        columns = {"id": [pair.id for pair in pairs], "label": label}
        columns |= dict(zip(PROBABILITIES, probabilities.T, strict=True))
        return pd.DataFrame(columns | {"direction": direction, "note": notes})

    def _compute_probabilities(self, images: np.ndarray) -> np.ndarray:
        """Average over all eight reflections. A raster and its transpose share one forward pass."""
        images, signs = canonicalize_rasters(images)
        images, index = np.unique(images, axis=0, return_inverse=True)
        mean = np.zeros((len(images), 3))
        for view in (images, images[:, ::-1], images[:, :, ::-1], images[:, ::-1, ::-1]):
            mean += (
                self.cnn.compute_probabilities(view)
                + self.cnn.compute_probabilities(view.transpose(0, 2, 1))[:, _SWAP]
            ) / 8
        mean = (mean / mean.sum(axis=1, keepdims=True))[index]
        weight = (1 + signs[:, None]) / 2
        return weight * mean + (1 - weight) * mean[:, _SWAP]


def rasterize_pairs(pairs: Iterable[Pair]) -> np.ndarray:
    return np.fromiter(map(rasterize_pair, pairs), np.dtype((np.uint8, (SIDE, SIDE))))


def compute_fingerprint(pair: Pair) -> str:
    """Hash the raster, invariantly to swapping A and B and to negating either."""
    image = rasterize_pair(pair)
    views = (np.rot90(side, turns).tobytes() for side in (image, image.T) for turns in range(4))
    return compute_digest(min(views))[:16]


def choose_epochs(image_count: int, budget: int, paper: bool) -> int:
    """Choose 1 to 30 epochs that total about `budget` images, or `PAPER_EPOCHS` if `paper`."""
    return PAPER_EPOCHS if paper else min(max(round(budget / image_count), 1), 30)


def train_network(pairs: Sequence[Pair], generated: int, options: TrainingOptions) -> Network:
    """Train on the valid, labelled `pairs` and on `generated` synthetic ones."""
    images = np.empty((len(pairs) + generated, SIDE, SIDE), np.uint8)
    images[: len(pairs)] = rasterize_pairs(pairs)
    labels, seed, paper = [pair.label for pair in pairs], options.seed, options.paper
    for done, pair in enumerate(generate_pairs(generated, create_rng(seed, "training pairs")), 1):
        images[len(labels)] = rasterize_pair(pair)
        labels.append(pair.label)
        if done % 500 == 0 or done == generated:
            options.progress("Generating pairs", done, generated)
    epochs = options.epochs or choose_epochs(len(images), 3 * DEFAULT_GENERATED, paper)
    classes, rng = np.array([LABELS.index(label) for label in labels]), create_rng(seed, "training")
    cnn = train_cnn(images, classes, len(LABELS), epochs, options, rng, "Training on pairs", reflect_batch)
    seen = tuple(map(compute_fingerprint, pairs))
    recipe = TrainingRecord(
        real_pairs=len(pairs), generated_pairs=generated, epochs=epochs, paper=paper, seed=seed, seen=seen
    )
    return Network(cnn, recipe)


def train_digits(images: np.ndarray, digits: np.ndarray, options: TrainingOptions) -> SmallCnn:
    epochs = options.epochs or choose_epochs(len(images), 30_000, options.paper)
    return train_cnn(
        images, digits, 10, epochs, options, create_rng(options.seed, "digits"), "Training on digits"
    )


def reflect_batch(
    images: np.ndarray, classes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Negate A, negate B and swap them, each at random. Only the swap changes the class."""
    negate_a, negate_b, swap = rng.random((3, len(images), 1, 1)) < 0.5
    images = np.where(negate_a, images[:, :, ::-1], images)
    images = np.where(negate_b, images[:, ::-1], images)
    return np.where(swap, images.transpose(0, 2, 1), images), np.where(swap.ravel(), _SWAP[classes], classes)


def load_network(directory: Path, device: torch.device) -> Network:
    """Load a network from the directory that `Network.save` wrote, or from its file."""
    path = directory if directory.is_file() else directory / NETWORK_FILE
    if not path.is_file():
        raise DissonanceError(
            f"{directory} contains no {NETWORK_FILE}. Create one with `dissonance causality train`."
        )
    with torch.random.fork_rng([]):  # Weight initialisation would advance the global random state.
        cnn = SmallCnn(len(LABELS))
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["recipe"])
        if stored["format"] > 1:
            raise DissonanceError(f"{path} was made by a newer Dissonance. Upgrade to use it.")
        cnn.load_state_dict(safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError):
        raise DissonanceError(f"{path} is damaged, or is not from `dissonance causality train`.") from None
    return Network(cnn.move_to(device).eval().requires_grad_(False), validate(TrainingRecord, stored, path))


def score_predictions(predictions: pd.DataFrame) -> pd.DataFrame:
    """Compute weighted scores, intervals and chance from the columns label, direction, truth and weight.

    Direction is scored on the pairs that have one, and no answer counts as half. Predictions are
    equivariant, so that is also the score with every pair taken in both orientations. The three-class
    scores need all three classes.
    """
    rows = predictions[predictions["truth"].notna() & (predictions["weight"] > 0)].astype({"truth": int})
    scores = []
    if len(causal := rows[rows["truth"] != 0]):
        pair_scores = (1 + causal["direction"] * causal["truth"]) / 2
        scores.append(_estimate_score("direction", pair_scores, causal["weight"], 0.5))
    totals = rows.groupby("truth")["weight"].sum()
    if len(totals) == 3:
        is_correct = rows["label"] == rows["truth"]
        scores.append(_estimate_score("accuracy", is_correct, rows["weight"], totals.max() / totals.sum()))
        scores.append(
            _estimate_score(
                "balanced accuracy", is_correct, rows["weight"] / rows["truth"].map(totals), 1 / 3
            )
        )
    return pd.DataFrame(scores, columns=["measure", "value", "value_low", "value_high", "chance", "pairs"])


def _estimate_score(
    measure: str, pair_scores: pd.Series, weights: pd.Series, chance: float
) -> tuple[object, ...]:
    """Average `pair_scores`, with Wilson's interval at Kish's effective sample size."""
    value, effective_count = np.average(pair_scores, weights=weights), weights.sum() ** 2 / (weights**2).sum()
    low, high = compute_wilson_interval(np.array(value * effective_count), np.array(effective_count))
    return measure, value, float(low), float(high), chance, len(pair_scores)


def deduplicate_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """Keep the first pair of each fingerprint. Data sets often repeat a pair with A and B swapped."""
    first: dict[str, Pair] = {}
    for pair in pairs:
        first.setdefault(compute_fingerprint(pair), pair)
    return list(first.values())


def assign_roles(pairs: Sequence[Pair], seed: int, trained_on: Collection[str] = ()) -> pd.DataFrame:
    """Build a row for each pair, in order: id, label name, role, set and source (the pair's id).

    Items are drawn from pairs whose fingerprints are not in `trained_on`. Ids are drawn at random, since
    participants' browsers could see them.
    """
    rng, seen = create_rng(seed, "design"), set(trained_on)
    is_unseen = [not seen or compute_fingerprint(pair) not in seen for pair in pairs]
    _require_pair_counts(
        Counter(pair.label for pair, is_new in zip(pairs, is_unseen, strict=True) if is_new), all(is_unseen)
    )
    table = pd.DataFrame(
        {
            "id": [f"pair-{n:0{len(str(len(pairs)))}}" for n in rng.permutation(len(pairs)) + 1],
            "label": [LABEL_NAMES[pair.label or 0] for pair in pairs],
            "source": [pair.id for pair in pairs],
        }
    )
    rank = table[is_unseen].sample(frac=1, random_state=rng).groupby("label").cumcount().reindex(table.index)
    table["role"] = KNOWN
    table.loc[rank < _ITEMS_PER_CLASS + EXAMPLES_PER_CLASS, "role"] = EXAMPLE
    table.loc[rank < _ITEMS_PER_CLASS, "role"] = ITEM
    return table.assign(set=(rank // _PER_SET + 1).where(table["role"] == ITEM).astype("Int64"))


def _require_pair_counts(counts: Counter[int | None], all_unseen: bool) -> None:
    required_count = _ITEMS_PER_CLASS + EXAMPLES_PER_CLASS
    shortages = [f"{counts[n]} labelled {n} ({LABEL_NAMES[n]})" for n in LABELS if counts[n] < required_count]
    if shortages:
        raise DissonanceError(
            f"The study needs {required_count} different pairs of each class ({_ITEMS_PER_CLASS} items and "
            f"{EXAMPLES_PER_CLASS} examples){'' if all_unseen else ' that the network was not trained on'}, "
            f"but there are {format_list(shortages)}. Add more, or leave out PAIRS to use generated ones."
        )
