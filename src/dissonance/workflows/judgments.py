"""`dn.judgments`: read trials from files or a study, add models, and pass them to the judgments lens."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from dissonance.arguments import validate_arguments
from dissonance.errors import DissonanceError, format_list, warn
from dissonance.inference import Executor, LazyImage
from dissonance.io.class_groups import (
    IMAGENET_GROUPS,
    ClassMapping,
    LabelGroups,
    read_mapping,
)
from dissonance.io.files import PathLike
from dissonance.io.text import validate
from dissonance.lenses.causality.measures import LABEL_NAMES
from dissonance.lenses.judgments.analysis import compute_tables
from dissonance.lenses.judgments.analysis.experiment import infer_task_classes
from dissonance.lenses.judgments.analysis.ordering import validate_order
from dissonance.lenses.judgments.analysis.trials import (
    Images,
    UnscorableTrialsError,
    exclude_trials,
    join_model,
    map_predictions,
    reject_disjoint_models,
    reject_other_answers,
    select_trials_with_images,
)
from dissonance.lenses.judgments.api import Judgments, JudgmentSettings, RunOptions, run_model
from dissonance.lenses.judgments.read import (
    STIMULUS,
    Source,
    Truth,
    find_images,
    read_model_answers,
    read_trial_files,
)
from dissonance.lenses.judgments.read.cleaning import Notify
from dissonance.lenses.judgments.read.images import StimulusKey, match_names
from dissonance.progress import Progress, ignore_progress
from dissonance.study.directory import Study, open_study
from dissonance.study.label_classes import find_class_index
from dissonance.study.settings import Settings

if TYPE_CHECKING:
    from dissonance.models.loading import ModelSource
    from dissonance.models.model import Model


Exclusions: TypeAlias = str | Iterable[str] | Mapping[str, str | Iterable[str]]
"""Names, each for every experiment or written `experiment:name`; or a dict of names by experiment."""

_MODEL_TRIALS = "judgment_model_trials.csv"


@validate_arguments
def judgments(
    sources: "Source | Study | Iterable[Source | Study]",
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
    truth: Truth | None = None,
    machines: "str | Iterable[str]" = (),
    exclude_conditions: "Exclusions" = (),
    exclude_observers: "Exclusions" = (),
    order: Sequence[Any] = (),
    experts: bool = False,
    models: "ModelSource | Sequence[ModelSource]" = (),
    predictions: "Source | Iterable[Source]" = (),
    stimuli: PathLike | None = None,
    mapping: Source | Mapping | None = None,
    examples: PathLike | None = None,
    allow_other_answers: bool = False,
    resamples: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    half_precision: bool = True,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Judgments:
    """Compare what models and people get right and wrong on a classification task.

    Parameters
    ----------
    sources : path, pandas.DataFrame or Study, or a list of them
        Trials, as tidy (`observer`, `item`, `response`, `truth`), crowd-kit or model-vs-human tables, or
        directories of them.
    columns : dict, optional
        What the tables call the tidy columns, as in `{"observer": "subject"}`. With
        `{"group": "age"}`, groups of observers are scored and compared.
    where : dict, optional
        Which rows are trials: a value, or a list of values, by header, as in `{"practice": "no"}`.
    truth : path, pandas.DataFrame, pandas.Series or dict, optional
        The right answer by task, for trials that lack it.
    machines : str or list of str, optional
        Observers in the trials who are models.
    exclude_conditions, exclude_observers : str, list of str or dict, optional
        What to leave out: in every experiment, or in one if written `experiment:name` or given in a dict
        by experiment.
    order : list, or list of lists, optional
        Conditions or groups in ascending order, with a list for each manipulation. By default, numbers
        and words such as "low" and "high" in the names give the order.
    experts : bool, optional
        List the analysis of experts and non-experts among the findings, as for a causality study.
    models : model, or list of them, optional
        Anything that `load_model` takes. Each is run on the stimuli, as one more observer. A zero-shot or
        vision-language model chooses among the task's classes.
    predictions : path or pandas.DataFrame, or a list of them, optional
        Tables of `image` and `prediction`, from models that were run elsewhere.
    stimuli : path, optional
        The directory of images that people saw. If a model is run and some are missing, everyone is compared
        on the rest.
    mapping : path, pandas.DataFrame or dict, optional
        Which of a model's classes stand for each of the task's, where their names differ.
    examples : path, optional
        For models that are backbones: a directory of other images, with a directory for each of the task's
        classes, to fit a head to.
    allow_other_answers : bool, optional
        Score people, or a model, whose answers are mostly not classes of the task. Those count as wrong.
    resamples : int, optional
        For the bootstrap. By default 1,000, or the study's.
    seed : int, optional
        For every random choice. By default 0, or the study's.
    device : str, optional
        Where the models run, such as "cpu" or "cuda". By default, the fastest available.
    half_precision : bool, optional
        Allow bfloat16 where it is quicker and passes a check.
    scheduler : str, optional
        The address of a Dask cluster to run the models on.
    progress : callable, optional
        Called with a stage's name, the work done and the total.

    Returns
    -------
    Judgments
        The tables, findings and figures.

    References
    ----------
    Kazama, Suhara, Bogomolov and Pentland (2019). Understanding human judgments of causality.
    arXiv:1912.08998.

    Geirhos, Meding and Wichmann (2020). Beyond accuracy: quantifying trial-by-trial behaviour of CNNs and
    humans by measuring error consistency. NeurIPS.

    Geirhos et al. (2019). ImageNet-trained CNNs are biased towards texture. ICLR.

    Examples
    --------
    Two simulated people:

    >>> import pandas as pd
    >>> answers = {"p1": ["cat", "cat", "cat", "cat"], "p2": ["cat", "cat", "cat", "dog"]}
    >>> trials = pd.DataFrame({"item": list("abcd"), "truth": ["cat", "cat", "dog", "dog"], **answers})
    >>> trials = trials.melt(["item", "truth"], var_name="observer", value_name="response")
    >>> dn.judgments(trials).human_human_kappa
    0.5
    """
    trial_sources, study = _split_study(_to_list(sources))
    model_sources: list[Any] = (
        list(models) if isinstance(models, list | tuple) else [] if models is None else [models]
    )
    tables = _to_list(predictions)
    if model_sources and stimuli is None and not study:
        raise DissonanceError(
            "`models` needs `stimuli` (--stimuli), the directory of images that people saw."
        )
    if mapping is not None and not model_sources and not tables:
        raise DissonanceError("`mapping` needs `models` or `predictions` (--model or --predictions).")
    if examples is not None and not model_sources:
        raise DissonanceError("`examples` needs `models` (--model): a backbone to fit a head to.")
    for name, value in {"device": device, "scheduler": scheduler}.items():
        if value is not None and not model_sources:
            raise DissonanceError(f"{name}={value!r} needs `models` (--model).")
    resamples, seed = _resolve_resamples_and_seed(study, resamples, seed)
    conditions, observers = _flatten_exclusions(exclude_conditions), _flatten_exclusions(exclude_observers)
    rows = {header: _to_strings(values) for header, values in (where or {}).items()}

    notices: list[str] = []
    notify = notices.append
    trials = read_trial_files(
        trial_sources, truth=truth, machines=_to_strings(machines), columns=columns, where=rows, notify=notify
    )
    trials = exclude_trials(trials, conditions, observers, notify)
    levels = _list_series(order)
    validate_order(levels, sorted({*trials.filter(["condition", "group"]).drop_duplicates().stack()} - {""}))
    experts = experts or {*trials["truth"].unique()} <= {*LABEL_NAMES.values()}
    images = _locate_images(trials, study, stimuli, notify)
    groups = _read_task_mapping(mapping, trials, notify)
    original_observers = set(trials["observer"].unique())
    label_groups: dict[str, LabelGroups] = {}

    def validate_answers(trials: pd.DataFrame) -> pd.DataFrame:
        if not allow_other_answers:
            reject_other_answers(trials)
        return trials

    def add_model(name: str, answers: dict[StimulusKey, str], resolved: LabelGroups) -> pd.DataFrame:
        joined = join_model(trials, name, answers)
        label_groups[joined["observer"].iloc[-1]] = resolved
        return validate_answers(joined)

    reject_disjoint_models(validate_answers(trials))
    for table in tables:
        for name, answers in read_model_answers(table, trials).items():
            trials = add_model(name, *map_predictions(answers, infer_task_classes(trials), groups))
    input_observers = set(trials["observer"].unique())
    question = study.settings.classify.question if study else None
    options = RunOptions(
        examples, question, seed, half_precision, Executor(scheduler, device), notify, progress
    )
    input_trials = trials
    for source in model_sources:
        from dissonance.models.loading import load_model

        model = load_model(source, device=device)
        model_mapping = _add_study_labels(study, model, groups)
        trials = add_model(model.name, *run_model(model, input_trials, images, model_mapping, options))
    reject_disjoint_models(trials)
    compared = select_trials_with_images(trials, images, notify) if model_sources else trials

    run = trials[~trials["observer"].isin(input_observers)].drop(columns="group", errors="ignore")
    previous = [s for s in trial_sources if not isinstance(s, pd.DataFrame) and Path(s).name == _MODEL_TRIALS]
    model_trials = pd.concat([read_trial_files(previous), run], ignore_index=True) if previous else run
    original_observers -= set(model_trials["observer"])
    names_run = list(run["observer"].unique())
    settings = JudgmentSettings(
        seed,
        resamples,
        conditions,
        observers,
        dict(columns or {}),
        rows,
        names_run,
        allow_other_answers,
        levels,
        experts,
    )
    return Judgments(
        **vars(
            compute_tables(compared, resamples, seed, progress, trials if model_sources else None, levels)
        ),
        trials=compared,
        added=[name for name in trials["observer"].unique() if name not in original_observers],
        model_trials=model_trials,
        images=images,
        label_groups=label_groups,
        notices=notices,
        settings=settings,
    )


def analyse_study_trials(study: Study, progress: Progress = ignore_progress) -> Judgments | None:
    """Run `judgments` on `study`. Returns None if it has no trials that can be scored."""
    try:
        return None if _read_study_trials(study).empty else judgments(study, progress=progress)
    except UnscorableTrialsError as error:  # The study's other results are still valid.
        warn(f"The trials are left out of the report. Run `dissonance judgments` on the study: {error}")
        return None


def _to_list(value: Any) -> list[Any]:
    """Wrap a scalar `value` in a list, or convert an iterable."""
    is_scalar = isinstance(value, str | bytes | pd.DataFrame | Mapping) or not isinstance(value, Iterable)
    return [] if value is None else [value] if is_scalar else list(value)


def _to_strings(value: Any) -> list[str]:
    return [str(element) for element in _to_list(value)]


def _list_series(order: Sequence[Any]) -> list[list[str]]:
    """Convert `order`, which is one list of names or several, to a list of lists."""
    is_flat = all(_to_list(level) == [level] for level in order)
    return [_to_strings(series) for series in ([order] if order and is_flat else order)]


def _flatten_exclusions(names: Exclusions) -> list[str]:
    if isinstance(names, Mapping):
        return [f"{experiment}:{name}" for experiment, values in names.items() for name in _to_list(values)]
    return _to_strings(names)


def _split_study(sources: list[Any]) -> tuple[list[Source], Study | None]:
    """Replace a study in `sources` with its trials. Also returns the study."""
    opened = [
        open_study(s) if isinstance(s, str | os.PathLike) and Path(s, "study.toml").is_file() else s
        for s in sources
    ]
    studies = [s for s in opened if isinstance(s, Study)]
    if len(studies) > 1:
        raise DissonanceError(f"`sources` contains {len(studies)} studies; expected at most 1.")
    return [_read_study_trials(s) if isinstance(s, Study) else s for s in opened], next(iter(studies), None)


def _read_study_trials(study: Study) -> pd.DataFrame:
    from dissonance.collect.responses import read_trials

    return read_trials(study)


def _resolve_resamples_and_seed(
    study: Study | None, resamples: int | None, seed: int | None
) -> tuple[int, int]:
    defaults = study.settings if study else Settings()
    values = {
        "seed": defaults.seed if seed is None else seed,
        "analysis": {"resamples": defaults.analysis.resamples if resamples is None else resamples},
    }
    checked = validate(Settings, values, "judgments")
    return checked.analysis.resamples, checked.seed


def _locate_images(
    trials: pd.DataFrame, study: Study | None, stimuli: PathLike | None, notify: Notify
) -> Images:
    if stimuli is not None:
        files = find_images(Path(stimuli), trials, notify)
        return {key: LazyImage.from_file(file) for key, file in files.items()}
    if not study:
        return {}
    is_known = trials["item"].isin(study.stimuli)
    ids = {key: key[2] for key in trials.loc[is_known, STIMULUS].drop_duplicates().itertuples(False, None)}
    by_source = {stimulus.source or stimulus.id: stimulus.id for stimulus in study.stimuli.values()}
    with suppress(DissonanceError):  # A study's report needs no images. `stimuli` names an ambiguity.
        matches = match_names(by_source, trials[~is_known].drop_duplicates(STIMULUS), (), "the study")
        ids |= {key: by_source[source] for key, source in matches.items()}
    return {
        key: LazyImage(partial(study.image, image_id), study.stimuli[image_id].digest or None)
        for key, image_id in ids.items()
    }


def _read_task_mapping(source: Source | Mapping | None, trials: pd.DataFrame, notify: Notify) -> ClassMapping:
    groups = {} if source is None else read_mapping(source)
    classes = {text.casefold() for column in ("truth", "response") for text in trials[column].unique()}
    if unused := [repr(name) for name in groups if name.casefold() not in classes]:
        notify(f"These classes of the mapping are not the task's, and are not used: {format_list(unused)}.")
    return groups


def _add_study_labels(study: Study | None, model: "Model", groups: ClassMapping) -> ClassMapping:
    """Extend `groups` with the model's class for each label of `study` that has a WordNet id."""
    mapped = {*IMAGENET_GROUPS, *map(str.casefold, groups)}
    for label in study.labels.values() if study and model.has_classes else ():
        if label.wnid and label.name.casefold() not in mapped:
            with suppress(DissonanceError):  # `run_model` names the classes that nothing matches.
                groups = {label.name: [find_class_index(label, model.classes, model.name)], **groups}
    return groups
