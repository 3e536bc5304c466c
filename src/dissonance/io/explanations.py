"""The schemas of stored explanations, which a study writes and the segments lens reports."""

from pydantic import BaseModel

from dissonance.errors import format_list
from dissonance.io.files import compute_digest

HUMAN, RANDOM = "human", "random"
"""The names of the reveal orderings that are not a model's."""


class ExplainedModel(BaseModel):
    """The model stored under a name, and the settings of its last explanation."""

    model: str
    fingerprint: str
    classes: str
    """A hash of their names, in order."""
    accuracy: float | None
    method: int
    value: str
    seed: int
    budget: int | None
    tolerance: float
    max_passes: int
    half_precision: bool
    input_size: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    assumed: tuple[str, ...] = ()
    """The `ModelSpec` fields that were omitted and given a default."""
    doubts: tuple[str, ...] = ()
    """The warnings from loading the model."""
    origin: str = ""
    """The prompts or examples that gave it its classes, if it has none of its own."""
    labels: dict[str, str] = {}
    """The study's label for each of the model's answers that has one."""
    groups: dict[str, dict[int, str]] = {}
    """Each label's classes, by index and name, if any label is mapped or is a group."""
    choices: int = 0
    """The number of classes or groups that it predicts."""

    @property
    def weights(self) -> str:
        """Differs between any two models that could give different values under the same settings."""
        return compute_digest(self.fingerprint, self.classes)

    def describe_assumptions(self) -> str:
        """Format the report's notice of the `assumed` values."""
        if self.doubts:
            return " ".join(self.doubts)
        assumed_values = (
            f"{key} = {list(getattr(self, key))}" if key != "classes" else key for key in self.assumed
        )
        return (
            f"For {self.model}, the usual values were assumed: {format_list(assumed_values)}. "
            "If it was trained otherwise, set them in its TOML file and explain it again."
        )


class StoredExplanation(BaseModel):
    values: list[float]
    errors: list[float]
    relative_error: float
    evaluations: int
    capped: bool
    prediction: str
    correct: bool
