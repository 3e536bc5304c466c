"""The known models, and the results that `benchmarks/reference_scores.py` computes for the package."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dissonance.io.files import compute_digest
from dissonance.stats.ranks import Ranking

if TYPE_CHECKING:
    from dissonance.models.model import Model

SCORES_FILE = Path(__file__).with_name("reference.csv")
ARRAYS_FILE = Path(__file__).with_name("reference.npz")
"""`fingerprint/MODEL` and `items/DATASET/MODEL` for `KNOWN_MODELS`, and `ranking/DATASET/MEASURE/FIELD`."""
TOLERANCE = 0.4
"""The relative error of the reference models' Shapley values, and the default of `scorecard`."""


@dataclass(frozen=True)
class KnownModel:
    """A row of `known_models.csv`."""

    name: str
    family: str
    protocol: str
    """Classifier, zero-shot, prompted or backbone."""
    imagenet_accuracy: float
    """Published top-1, or NaN."""
    source: str
    """The argument of `load_model`, if any."""
    repository: str
    """The publisher of its answers, or "" if Dissonance ran it."""


def _read_models() -> dict[str, KnownModel]:
    with Path(__file__).with_name("known_models.csv").open(encoding="utf-8", newline="") as file:
        return {
            row["name"]: KnownModel(imagenet_accuracy=float(row.pop("imagenet_accuracy") or "nan"), **row)
            for row in csv.DictReader(file)
        }


MODELS = _read_models()
KNOWN_MODELS = tuple(model for model in MODELS.values() if not model.repository)
"""The models that Dissonance ran. The other `MODELS` are scored from their published answers."""


def read_reference_scores() -> pd.DataFrame:
    return pd.read_csv(SCORES_FILE)


def tabulate_models() -> pd.DataFrame:
    return pd.DataFrame(MODELS.values()).rename(columns={"name": "model"})


@cache
def read_arrays(prefix: str) -> dict[str, np.ndarray]:
    """Read the arrays of `ARRAYS_FILE` whose names start with `prefix`, by the rest of their names."""
    with np.load(ARRAYS_FILE) as arrays:
        return {name.removeprefix(prefix): arrays[name] for name in arrays.files if name.startswith(prefix)}


def read_rankings() -> dict[tuple[str, str], Ranking]:
    """Read the known models' rankings among themselves, by data set and measure."""
    fields: dict[tuple[str, str], dict[str, np.ndarray]] = {}
    for name, array in read_arrays("ranking/").items():
        dataset, measure, field = name.split("/")
        fields.setdefault((dataset, measure), {})[field] = array
    return {key: Ranking(f["names"].tolist(), f["values"], f["variances"]) for key, f in fields.items()}


def compute_fingerprint(model: "Model") -> str:
    """Unlike `Model.fingerprint`, this omits the probes' outputs, which depend on the machine."""
    identity = model.compute_identity()
    return compute_digest(identity.weights_hash, identity.definition_hash)


def find_known_model(model: "Model", source: object) -> str | None:
    """Name the known model that has the same `source` name, or the same weights, code and preprocessing."""
    by_source = {known.source: known.name for known in MODELS.values() if known.source}
    if isinstance(source, str) and source in by_source:
        return by_source[source]
    by_fingerprint = {value.item(): name for name, value in read_arrays("fingerprint/").items()}
    return by_fingerprint.get(compute_fingerprint(model))
