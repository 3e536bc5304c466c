"""Match image files and rows of predictions to the stimuli of the trials."""

from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path, PurePosixPath

import pandas as pd

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.photos import ImageNames, find_photos
from dissonance.io.tables import Column, read_table, reject_invalid_rows
from dissonance.io.text import normalize_name
from dissonance.lenses.judgments.read.cleaning import (
    STIMULUS,
    Notify,
    Source,
    canonicalize_value,
    describe_stimulus,
)
from dissonance.lenses.judgments.read.formats import strip_prefix

StimulusKey = tuple[str, str, str]
"""Experiment, condition and item."""

_PUBLISHED = (
    ("edge", "edge-experiment", "texture-shape_edges"),
    ("silhouette", "filled-silhouettes", "silhouette-filled-experiment", "texture-shape_silhouettes"),
    (
        "cue-conflict",
        "style-transfer-preprocessed-512",
        "style-transfer-512-nomask-experiment",
        "texture-shape_cue-conflict",
    ),
)
"""The names that Geirhos et al. give to one experiment's trials and to its directory of stimuli."""


def find_images(directory: Path, trials: pd.DataFrame, notify: Notify = warn) -> dict[StimulusKey, Path]:
    """Return the image file in `directory` of each stimulus that has one."""
    paths = {photo.source: photo.path for photo in find_photos(directory)}
    stimuli = trials.drop_duplicates(STIMULUS)
    matches = match_names(paths, stimuli, directory.resolve().parts, str(directory))
    if not matches:
        experiment, item = stimuli.iloc[0][["experiment", "item"]]
        others = f", outside the directories of other experiments than {experiment}" if experiment else ""
        raise DissonanceError(f"No image in {directory} is named after an item, such as {item!r}{others}.")
    # Experiments often reuse file names, so another one's directory would match just as well.
    for experiment, file in {key[0]: paths[name].resolve() for key, name in matches.items()}.items():
        if not any(name in normalize_name(str(file)) for name in _get_synonyms(experiment)):
            notify(f"The images of {experiment} are taken from {directory.resolve().name!r}.")
    return {key: paths[name] for key, name in matches.items()}


def match_names(
    names: Iterable[str], stimuli: pd.DataFrame, parent_directories: Iterable[str], source_name: str
) -> dict[StimulusKey, str]:
    """Match each of `stimuli` to at most one of `names`, which are paths under `parent_directories`.

    Paths with one file name are told apart by the experiment, condition or class in them.
    """
    paths = {f"/{name}": PurePosixPath(name.replace("\\", "/")) for name in names}
    original_names = {path: key[1:] for key, path in paths.items()}
    finders = [
        ImageNames({key: str(path) for key, path in paths.items()}),
        ImageNames({key: str(path.parent / strip_prefix(path.name)) for key, path in paths.items()}),
    ]

    def find_files(name: str) -> list[PurePosixPath]:
        return sorted({paths[key] for finder in finders for key in finder.find(name)})

    experiments = {_normalize_singular(name) for name in stimuli["experiment"].unique()}
    outer = [*map(_normalize_singular, parent_directories)]
    image_directories = {
        _normalize_singular(part) for path in original_names for part in path.parent.parts
    } | {*outer[-1:]}
    matches: dict[StimulusKey, str] = {}
    experiment_by_file: dict[PurePosixPath, str] = {}
    for name, rows in stimuli.groupby("experiment"):
        experiment, conditions = str(name), set(rows["condition"])
        synonyms = _get_synonyms(experiment) - (experiments - {_normalize_singular(experiment)})
        competing = {synonym for other in experiments for synonym in _get_synonyms(other)}
        if len(synonyms) > 1:
            competing |= {_normalize_singular(synonym) for names in _PUBLISHED for synonym in names}
        nearest = {*[directory for directory in outer if directory in competing][-1:]}
        item_directories = {part for item in rows["item"].unique() for part in _split_directories(item)}
        classes = {*map(_normalize_singular, rows["truth"].unique())}
        first_items: dict[PurePosixPath, str] = {}
        for condition, item, truth in zip(rows["condition"], rows["item"], rows["truth"], strict=True):
            directories = _split_directories(item)
            files = find_files(item)
            # A directory of another item or class shows that a file is not this item's.
            if directories and (not files or directories[-1] not in image_directories):
                excluded = (item_directories | classes) - {*directories, _normalize_singular(truth)}
                is_other_root = not (item_directories - {*directories}).isdisjoint(outer[-1:])
                files = [
                    file
                    for file in files or find_files(_remove_unknown_directories(item, image_directories))
                    if not is_other_root and excluded.isdisjoint(_split_directories(str(file)))
                ]
            file_directories = {file: {*map(_normalize_singular, file.parent.parts)} for file in files}
            file_experiments = {file: file_directories[file] & competing or nearest for file in files}
            files = _filter_paths(file_experiments, synonyms, competing)
            files = _filter_paths(
                {file: _get_condition_fields(file, item) for file in files}, {condition}, conditions
            )
            files = _filter_paths(
                {file: file_directories[file] for file in files}, {_normalize_singular(truth)}, ()
            )
            if len(files) > 1:
                raise DissonanceError(
                    f"The item {item!r} could be any of {format_list(files, 4)} in {source_name}."
                )
            for file in files:
                if experiment_by_file.setdefault(file, experiment) != experiment:
                    raise DissonanceError(
                        f"{file} in {source_name} could belong to {experiment_by_file[file]!r} or to "
                        f"{experiment!r}. Its path needs a directory named after its experiment."
                    )
                other = first_items.setdefault(file, item)
                if any(
                    a != b for a, b in zip(directories[::-1], _split_directories(other)[::-1], strict=False)
                ):
                    raise DissonanceError(
                        f"{file} in {source_name} could be the item {other!r} or {item!r}. "
                        "Its path needs the item's directory."
                    )
                matches[experiment, condition, item] = original_names[file]
    return matches


def _split_directories(path: str) -> list[str]:
    return [
        _normalize_singular(part) for part in path.replace("\\", "/").split("/")[:-1] if normalize_name(part)
    ]


def _remove_unknown_directories(item: str, image_directories: set[str]) -> str:
    """Strip the leading directories of `item` that are not in `image_directories`."""
    *directories, name = item.replace("\\", "/").split("/")
    return "/".join(
        [
            *reversed(
                [*takewhile(lambda part: _normalize_singular(part) in image_directories, directories[::-1])]
            ),
            name,
        ]
    )


def _normalize_singular(name: str) -> str:
    return normalize_name(name).removesuffix("s")


def _get_synonyms(experiment: str) -> set[str]:
    published = ({*map(_normalize_singular, names)} for names in _PUBLISHED)
    return next(
        (names for names in published if _normalize_singular(experiment) in names),
        {_normalize_singular(experiment)},
    )


def _get_condition_fields(file: PurePosixPath, item: str) -> set[str]:
    """Return the directories of `file`, and the condition field of its model-vs-human prefix."""
    prefixed = strip_prefix(file.name) != file.name != item
    return {*file.parent.parts, *(file.name.split("_")[3:4] if prefixed else ())}


def _filter_paths(
    tokens: dict[PurePosixPath, set[str]], expected: set[str], competing: Collection[str]
) -> list[PurePosixPath]:
    """Select the paths with a token in `expected`; if none, those with no token in `competing`."""
    return [file for file in tokens if expected & tokens[file]] or [
        f for f in tokens if tokens[f].isdisjoint(competing)
    ]


_PREDICTION_ALIASES = (
    *(f"{prefix} {noun}" for prefix in ("predicted", "pred") for noun in ("label", "class", "category")),
    "predicted",
    "pred",
    "response",  # Last, since beside any of the others it is a model's unparsed reply.
)
PREDICTIONS = (
    Column("image", aliases=("item", "file", "filename", "path", "image name", "image id", "stimulus")),
    Column("prediction", blank=True, aliases=_PREDICTION_ALIASES),
    Column("model", required=False, aliases=("observer",)),
    Column("experiment", required=False),
    Column("condition", required=False),
)


def read_model_answers(source: Source, trials: pd.DataFrame) -> dict[str, dict[StimulusKey, str]]:
    """Read each model's answers to the stimuli of `trials`. A blank `model` defaults to the file's name."""
    table = read_table(source, PREDICTIONS)
    source_name, path = table.source, Path("predictions" if isinstance(source, pd.DataFrame) else source)
    table = table.reindex(columns=[column.name for column in PREDICTIONS], fill_value="").drop_duplicates()
    if table.empty:
        raise DissonanceError(f"{source_name} has a header but no rows.")
    table["model"] = table["model"].replace("", Path(path.name.removesuffix(".gz")).stem)
    repeated = table.duplicated(["model", "experiment", "condition", "image"])
    reject_invalid_rows(
        table, repeated, "{image!r} already has another prediction. Add a column `experiment` or `model`."
    )
    parent_directories = () if isinstance(source, pd.DataFrame) else path.resolve().parent.parts
    stimuli = trials.drop_duplicates(STIMULUS)
    experiments, conditions = (
        stimuli["experiment"].map(normalize_name),
        stimuli["condition"].map(canonicalize_value),
    )
    answers: dict[str, dict[StimulusKey, str]] = {model: {} for model in table["model"].unique()}
    for _, rows in table.groupby(["model", "experiment", "condition"]):
        model, experiment, condition = rows.iloc[0][["model", "experiment", "condition"]]
        is_selected = (experiments.isin(["", normalize_name(experiment)]) | (not experiment)) & (
            conditions.isin(["", canonicalize_value(condition)]) | (not condition)
        )
        predictions = dict(zip(rows["image"], rows["prediction"], strict=True))
        for key, image in match_names(
            predictions, stimuli[is_selected], parent_directories, source_name
        ).items():
            if answers[model].setdefault(key, predictions[image]) != predictions[image]:
                raise DissonanceError(
                    f"{source_name} has two predictions of {model!r} for the item {key[2]!r}."
                )
    if unmatched := [model for model, model_answers in answers.items() if not model_answers]:
        row, stimulus = table[table["model"] == unmatched[0]].iloc[0], stimuli.iloc[0]
        raise DissonanceError(
            f"No image of {row['model']!r} in {source_name}, such as {describe_stimulus(row, 'image')}, "
            f"is an item of the trials, such as {describe_stimulus(stimulus)}."
        )
    return answers
