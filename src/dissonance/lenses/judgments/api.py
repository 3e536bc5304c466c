"""The judgments lens: its result, models as observers, and scoring of their answers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from dissonance import inference
from dissonance.errors import DissonanceError
from dissonance.inference import Executor, LazyImage
from dissonance.io.class_groups import ClassMapping, LabelGroups, get_member_names, resolve_class_groups
from dissonance.io.files import PathLike
from dissonance.lenses.judgments.analysis import JudgmentTables, compute_tables
from dissonance.lenses.judgments.analysis.experiment import infer_task_classes
from dissonance.lenses.judgments.analysis.ordering import Order
from dissonance.lenses.judgments.analysis.trials import (
    Images,
    join_model,
    reject_disjoint_models,
    reject_other_answers,
)
from dissonance.lenses.judgments.read import STIMULUS
from dissonance.lenses.judgments.read.cleaning import Notify
from dissonance.lenses.judgments.read.images import StimulusKey
from dissonance.progress import Progress
from dissonance.report.results import Reportable

if TYPE_CHECKING:
    from dissonance.models.model import Model
    from dissonance.report.document import Report


@dataclass(frozen=True)
class JudgmentSettings:
    """The options of the analysis, as summary.json records them."""

    seed: int
    resamples: int
    excluded_conditions: list[str]
    excluded_observers: list[str]
    columns: dict[str, str]
    where: dict[str, list[str]]
    models_run: list[str]
    allow_other_answers: bool
    order: Order = ()
    experts: bool = False


@dataclass(frozen=True, repr=False, eq=False)
class Judgments(JudgmentTables, Reportable):
    """The result of `judgments`. It draws itself in a notebook, and `save` writes its report.

    Each table but `overall` starts with the column `experiment`, and is empty where it does not apply.
    Columns that end in `low` and `high` are 95% intervals. A verdict is "higher", "lower" or "undecided".

    Attributes
    ----------
    people : pandas.DataFrame
        People's accuracy, and their error consistency with each other: the noise ceiling.
    models : pandas.DataFrame
        Each model's accuracy, its error consistency with people, and its gap to the noise ceiling.
    comparisons : pandas.DataFrame
        Whether two models differ, in consistency with people and in accuracy.
    conditions : pandas.DataFrame
        Accuracy and error consistency in each condition.
    groups, group_comparisons, group_consistency : pandas.DataFrame
        With a column `group`: each group's scores, the tests between groups, and each model's error
        consistency with each group of people.
    overall : pandas.DataFrame
        Error consistency with people, averaged over experiments. The first row is people's own.
    shape_bias, shape_bias_by_class : pandas.DataFrame
        For cue-conflict trials, the share of answers that follow the shape and not the texture.
    accuracy, similarity : pandas.DataFrame
        The accuracy of experts, non-experts and models, and their correlations: Tables 2 and 3 of Kazama
        et al.
    leanings : pandas.DataFrame
        Whether a model errs more like the experts or the non-experts.
    disagreements : pandas.DataFrame
        For each model, the items on which it and most people disagree.
    items, observers, pairs, experiments : pandas.DataFrame
        A row for each item, observer, pair of observers and experiment.
    trials : pandas.DataFrame
        The analysed trials, in the tidy layout.
    model_trials : pandas.DataFrame
        The answers of the models that were run, now or for an earlier report.
    added : list of str
        The models that the report is about: those that were run, or given as predictions.
    label_groups : dict
        For each model that was run or mapped, and each of the task's classes, the model's classes by index.
    notices : list of str
        The exclusions and assumptions made in reading the trials and running the models.

    Examples
    --------
    >>> result = dn.judgments("raw-data/edge")
    >>> result.models[["model", "kappa", "kappa_low", "kappa_high", "gap_verdict"]]
    """

    trials: pd.DataFrame
    added: list[str]
    model_trials: pd.DataFrame
    images: Images
    label_groups: dict[str, LabelGroups]
    notices: list[str]
    settings: JudgmentSettings

    def __repr__(self) -> str:
        return f"<Judgments of {len(self.trials):,} trials: human-human kappa {self.human_human_kappa:.3f}>"

    @property
    def human_human_kappa(self) -> float:
        """People's error consistency with each other: the mean over pairs, conditions, then experiments.

        Pairs are pooled where people saw different items.
        """
        return float(self.overall["kappa"].iloc[0])

    def _build_report(self) -> "Report":
        from dissonance.lenses.judgments.report import build_report
        from dissonance.report.label_groups import build_label_groups_report

        report = build_report(
            self, self.trials, self.added, self.model_trials, self.images, self.notices, asdict(self.settings)
        )
        report.extend(build_label_groups_report(self.label_groups))
        return report


@dataclass(frozen=True)
class RunOptions:
    """The options that `run_model` applies to every model."""

    examples: PathLike | None
    question: str | None
    seed: int
    half_precision: bool
    executor: Executor
    notify: Notify
    progress: Progress


def run_model(
    model: "Model", trials: pd.DataFrame, images: Images, mapping: ClassMapping, options: RunOptions
) -> tuple[dict[StimulusKey, str], LabelGroups]:
    """Predict a class of the task for each of `images`. Also returns the resolved `mapping`."""
    if not images:
        raise DissonanceError(
            "`models` needs `stimuli` (--stimuli), the directory of images that people saw."
        )
    tasks = {
        experiment: _prepare_task(model, trials[trials["experiment"] == experiment], mapping, options)
        for experiment in sorted({key[0] for key in images})
    }
    for notice in dict.fromkeys(notice for task_model, _ in tasks.values() for notice in task_model.notices):
        options.notify(notice)
    for experiment, (task_model, _) in tasks.items():
        task_model.refuse_examples(image.read() for key, image in images.items() if key[0] == experiment)
    answers: dict[StimulusKey, str] = {}
    label_groups: LabelGroups = {}
    for experiment, (task_model, groups) in tasks.items():
        keys = sorted(key for key in images if key[0] == experiment)
        predictions = inference.predict_classes(
            task_model,
            [images[key] for key in keys],
            groups.values(),
            half_precision=options.half_precision,
            seed=options.seed,
            executor=options.executor,
            progress=lambda done, _: options.progress(model.name, len(answers) + done, len(images)),
        )
        for notice in predictions.notices:
            options.notify(notice)
        classes = dict(enumerate(groups))
        answers.update(zip(keys, (classes.get(choice, "") for choice in predictions.choices), strict=True))
        label_groups |= get_member_names(groups, task_model.classes)
    options.progress(model.name, len(images), len(images))
    return answers, label_groups


def _prepare_task(
    model: "Model", trials: pd.DataFrame, mapping: ClassMapping, options: RunOptions
) -> tuple["Model", dict[str, list[int]]]:
    """Adapt `model` to the classes of one experiment, and find its output indices for each class."""
    classes = infer_task_classes(trials)
    task_model = model.for_task(classes, options.examples, options.question)
    optional = {*classes} - {*trials["truth"].unique()}
    mapping = mapping if task_model is model else {}  # `mapping` refers to a model's original classes.
    try:
        return task_model, resolve_class_groups(classes, task_model.classes, mapping, optional)
    except DissonanceError as error:
        if task_model is not model and task_model.examples:
            raise task_model.examples.create_missing_classes_error(classes) from None
        raise DissonanceError(f"{model.name}: {error}") from None


def score_answers(
    trials: pd.DataFrame,
    answers: Mapping[str, Mapping[str, str]],
    images: Mapping[StimulusKey, Path],
    *,
    allow_other_answers: bool = False,
    resamples: int = 1000,
) -> Judgments:
    """Score each model's `answers` (a class by item) against `trials`. `images` are for the report."""
    keys = list(trials[STIMULUS].drop_duplicates().itertuples(index=False, name=None))
    observers = set(trials["observer"])
    for name, by_item in answers.items():
        trials = join_model(trials, name, {key: by_item[key[2]] for key in keys if key[2] in by_item})
    if not allow_other_answers:
        reject_other_answers(trials)
    reject_disjoint_models(trials)
    added = [name for name in trials["observer"].unique() if name not in observers]
    return Judgments(
        **vars(compute_tables(trials, resamples, 0)),
        trials=trials,
        added=added,
        model_trials=trials.iloc[:0],
        images={key: LazyImage.from_file(path) for key, path in images.items()},
        label_groups={name: {} for name in added},
        notices=[],
        settings=JudgmentSettings(0, resamples, [], [], {}, {}, [], allow_other_answers),
    )
