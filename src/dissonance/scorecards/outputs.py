"""The format of `outputs.json`: the models' outputs, with which a later scorecard is paired."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from dissonance import __version__
from dissonance.errors import DissonanceError
from dissonance.io.files import recover_outputs
from dissonance.io.text import read_bytes
from dissonance.shapley.estimate import ShapleyEstimate

OUTPUTS_FILE = "outputs.json"

Answers = dict[str, str]
"""A class by item, or "" for a reply that names none."""


@dataclass(frozen=True)
class LabelledEstimate(ShapleyEstimate):
    """An estimate with the class that it explains."""

    label: str


class StoredAttribution(BaseModel):
    """One model's Shapley values on one photo."""

    label: str
    values: list[float]
    errors: list[float]
    passes: int

    @property
    def estimate(self) -> ShapleyEstimate:
        values, errors = np.array(self.values), np.array(self.errors)
        return LabelledEstimate(values, errors, self.passes, capped=False, label=self.label)


Explanations = dict[str, StoredAttribution]
"""By photo."""


class Outputs(BaseModel):
    """Each dict is keyed by data set."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1
    version: str = __version__
    models: list[str]
    tolerance: float
    answers: dict[str, dict[str, Answers]] = {}
    """By model."""
    explanations: dict[str, dict[str, Explanations]] = {}
    """By model."""
    embeddings: dict[str, dict[str, bytes]] = {}
    """By model, as NPY files."""
    fitted_heads: list[str] = []
    """The models whose head was fitted to the user's examples."""
    segments: dict[str, dict[str, bytes]] = {}
    """By photo, as PNG files. A later scorecard reuses them, since SLIC may differ on another machine."""

    @property
    def datasets(self) -> list[str]:
        return [*self.answers, *self.explanations, *self.embeddings]


def read_outputs(path: Path) -> Outputs:
    """`path` is a scorecard's directory, or any file in it."""
    directory = path.parent if path.is_file() else path
    recover_outputs(directory)
    file = directory / OUTPUTS_FILE
    if not file.is_file():
        raise DissonanceError(
            f"{directory} is not a model's scorecard: it has no {OUTPUTS_FILE}. Make one with "
            "`dissonance scorecard --model NAME --out DIR`."
        )
    try:
        return Outputs.model_validate_json(read_bytes(file))
    except ValidationError:
        raise DissonanceError(f"{file} is damaged, or is from a later version of Dissonance.") from None
