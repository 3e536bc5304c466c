"""The cache of models' results: one file for each model, image and fill, keyed by a digest of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from pydantic import TypeAdapter, ValidationError

from dissonance.errors import DissonanceError
from dissonance.io.cache import Cache
from dissonance.io.explanations import ExplainedModel, StoredExplanation
from dissonance.io.files import compute_digest, make_slug
from dissonance.study.directory import Study
from dissonance.study.settings import GREY, StudyFill

if TYPE_CHECKING:
    import numpy as np

    Values = dict[str, dict[str, np.ndarray]]


ANSWERS = "answers"
"""The subdirectory for results that explain a model's wrong answer instead of the label."""

_RUN_FILE = "model.json"


class StudyModels(NamedTuple):
    """All the models of a study."""

    values: Values
    """By model and image: Shapley values, or an imported map's mass in each segment."""
    runs: dict[str, ExplainedModel]
    results: dict[str, dict[str, StoredExplanation]]
    """Only for models explained here, as `runs` is."""

    @property
    def pixel_maps(self) -> set[str]:
        """The models that were imported as maps. Their values grow with a segment's area."""
        return self.values.keys() - self.results.keys()


def save_run(study: Study, run: ExplainedModel) -> None:
    open_model_cache(study, run.model).write(_RUN_FILE, run.model_dump_json(indent=1))


def save_result(
    study: Study, run: ExplainedModel, image: str, result: StoredExplanation, kind: str = ""
) -> None:
    open_model_cache(study, run.model, kind).write(
        build_result_name(study, run, image), result.model_dump_json()
    )


def read_runs(study: Study) -> dict[str, ExplainedModel]:
    runs = (
        Cache(directory).read(_RUN_FILE, ExplainedModel.model_validate_json)
        for directory in study.path.glob("results/*")
    )
    return {run.model: run for run in sorted(filter(None, runs), key=lambda run: run.model)}


def read_results(study: Study, run: ExplainedModel, kind: str = "") -> dict[str, StoredExplanation]:
    """The results, by image, that this run has so far under the study's current settings."""
    cache = open_model_cache(study, run.model, kind)
    results = {
        image: cache.read(build_result_name(study, run, image), StoredExplanation.model_validate_json)
        for image in study.items
    }
    return {image: result for image, result in results.items() if result}


def read_models(study: Study) -> StudyModels:
    """Every model's values, and the runs and results of those explained here.

    Each file is read once, so that the three agree even while `explain` is adding to them.
    """
    import numpy as np  # `status` reads runs, and must start quickly.

    runs = read_runs(study)
    results = {name: run_results for name, run in runs.items() if (run_results := read_results(study, run))}
    values = {
        name: {image: np.array(result.values) for image, result in by_image.items()}
        for name, by_image in results.items()
    }
    values |= read_imported_models(study)
    return StudyModels(dict(sorted(values.items())), runs, results)


def read_model_values(study: Study) -> Values:
    """Each model's segment values by image, whether explained here or imported as maps."""
    return read_models(study).values


def read_imported_models(study: Study) -> Values:
    """The models that were imported as maps: by name and image, the mass in each segment."""
    from dissonance.study.imported import read_maps  # `status` reads runs, and must start quickly.

    maps = read_maps(study)
    by_name = maps[maps["kind"] == "model"].groupby("source")
    return {str(name): dict(zip(rows["image"], rows["mass"], strict=True)) for name, rows in by_name}


def open_model_cache(study: Study, model: str, kind: str = "") -> Cache:
    """Return a model's directory of results, or its subdirectory `kind`."""
    return Cache(study.path / "results" / f"{make_slug(model)}-{compute_digest(model)[:6]}" / kind)


def build_result_name(study: Study, run: ExplainedModel, image: str) -> str:
    stimulus = study.stimuli[image]
    estimator = (
        run.fingerprint,
        run.classes,
        run.method,
        run.half_precision,
        run.seed,
        run.budget or (run.tolerance, run.max_passes),
    )
    game = (stimulus.digest, study.labels[stimulus.label], study.settings.fill, run.value)
    # `correct` depends on every label's group of classes.
    parts = (estimator, game, run.groups) if run.groups else (estimator, game)
    return f"{compute_digest(*parts)}.json"


_FILL: TypeAdapter[StudyFill] = TypeAdapter(StudyFill)
_NAMED_FILLS: tuple[StudyFill, ...] = (GREY, "white", "black", "mean", "blur")


def parse_fill(value: object) -> StudyFill:
    """Parse a name, three levels, or text such as "255,0,0". "grey" is the default fill."""
    if value in ("grey", "gray"):
        return GREY
    try:
        return _FILL.validate_python(value.split(",") if isinstance(value, str) and "," in value else value)
    except ValidationError:
        raise DissonanceError(
            f"{value!r:.60} is not a fill. Use grey, white, black, mean, blur, or R,G,B from 0 to 255."
        ) from None


def format_fill(fill: StudyFill) -> str:
    """Format `fill` as `parse_fill` parses it."""
    return "grey" if fill == GREY else fill if isinstance(fill, str) else ",".join(map(str, fill))


def with_fill(study: Study, fill: StudyFill) -> Study:
    return replace(study, settings=study.settings.model_copy(update={"fill": fill}))


def record_fill(study: Study, model: str) -> None:
    """Record a custom colour, which the digests that name its results cannot be inverted to find."""
    if (fill := study.settings.fill) not in _NAMED_FILLS:
        open_model_cache(study, model, "fills").write(f"{compute_digest(fill)}.json", _FILL.dump_json(fill))


def list_other_fills(study: Study) -> list[StudyFill]:
    """The fills, besides the study's own, under which some model has been explained on every image."""
    runs = read_runs(study).values()
    caches = [open_model_cache(study, run.model, "fills") for run in runs]
    recorded = {
        cache.read(path.name, _FILL.validate_json)
        for cache in caches
        for path in cache.directory.glob("*.json")
    }
    return [
        fill
        for fill in (*_NAMED_FILLS, *sorted(filter(None, recorded)))
        if fill != study.settings.fill
        and any(len(read_results(with_fill(study, fill), run)) == len(study.items) for run in runs)
    ]


Counts = dict[str, int | None]
"""The segments that a model needed in reveal, by `hash_order`. None if it was never right."""

_COUNTS = TypeAdapter(Counts)


def hash_order(order: Sequence[int]) -> str:
    return compute_digest(bytes(order))


def read_counts(study: Study, run: ExplainedModel, image: str) -> Counts:
    cache = open_model_cache(study, run.model, "reveal")
    return cache.read(build_result_name(study, run, image), _COUNTS.validate_json) or {}


def add_counts(study: Study, run: ExplainedModel, image: str, counts: Counts) -> None:
    content = _COUNTS.dump_json(read_counts(study, run, image) | counts)
    open_model_cache(study, run.model, "reveal").write(build_result_name(study, run, image), content)
