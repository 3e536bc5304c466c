"""Explain every image of a study."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import pandas as pd
from pydantic import Field

from dissonance.arguments import validate_arguments
from dissonance.collect.orderings import get_current_orders
from dissonance.errors import DissonanceError, warn
from dissonance.inference import Executor, release_engines
from dissonance.io.class_groups import read_mapping
from dissonance.io.explanations import ExplainedModel
from dissonance.io.files import PathLike, compute_digest
from dissonance.io.images import Fill
from dissonance.io.text import validate
from dissonance.models.loading import ModelSource, load_models
from dissonance.models.model import Model
from dissonance.progress import Progress, ignore_progress
from dissonance.shapley.estimate import METHOD, MIN_PASSES
from dissonance.study.directory import Study, open_study
from dissonance.study.explanations import parse_fill, read_results, read_runs
from dissonance.study.label_classes import LabelClasses, prepare_for_labels, warn_of_unused
from dissonance.study.settings import ExplainSettings
from dissonance.workflows.explain_stages import ModelExplainer, assign_fingerprint
from dissonance.workflows.study_segments import check_predictions

MAX_BUDGET = 16_384


@validate_arguments
def explain_study(
    path: PathLike,
    models: "ModelSource | Sequence[ModelSource]",
    *,
    mapping: "PathLike | pd.DataFrame | Mapping | None" = None,
    examples: PathLike | None = None,
    fills: Sequence[Fill] = (),
    budget: Annotated[int, Field(ge=MIN_PASSES, le=MAX_BUDGET)] | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> pd.DataFrame:
    """Estimate and store each model's Shapley values for each image of a study.

    Where a model errs, its answer is explained too. Then each model takes the reveal task.
    Images that are already done are skipped, so an interrupted call can be repeated. Doubts about a model,
    such as classes that seem to be in the wrong order, are given as a `DissonanceWarning`.

    Parameters
    ----------
    path : path or Study
        The study.
    models : model or list of models
        Each is a `Model`, or anything that `load_model` takes. A zero-shot or vision-language model
        chooses among the study's labels.
    mapping : path, pandas.DataFrame or dict, optional
        The model's classes that a label stands for: a table of `class` and `model_class`, or a dict.
    examples : path, optional
        For models that are backbones: a directory of other images, with a directory for each label, to fit a
        head to.
    fills : list
        Fills to explain under as well as the study's: (R, G, B), "grey", "white", "black", "mean" or "blur".
    budget : int, optional
        Spend this many model passes on each image, from 16 to 16,384.
    tolerance : float, optional
        Or stop at this estimated relative error. By default, the study's setting.
    device : str, optional
        "cpu", "cuda", "cuda:1" or "mps". By default, the fastest here.
    scheduler : str, optional
        The address of a Dask cluster to run on.
    progress : callable, optional
        Called with a model's name, the images done and the total.

    Returns
    -------
    pandas.DataFrame
        A row for each `model` and `image`: its `relative_error`, `evaluations`, whether it was `capped` at
        `max_passes`, the `prediction`, whether that is `correct`, and whether it was already `cached`.

    Examples
    --------
    >>> rows = dn.explain_study("study", ["resnet18.a1_in1k"])
    >>> rows.groupby("model")["correct"].mean()
    """
    study = open_study(path)
    study.require_segments()
    if budget is not None and tolerance is not None:
        raise DissonanceError(
            f"budget={budget} and tolerance={tolerance} are both set. Pass a budget or a tolerance, not both."
        )
    overrides = {} if tolerance is None else {"tolerance": tolerance}
    settings = validate(ExplainSettings, study.settings.explain.model_dump() | overrides, "explain")
    executor = Executor(scheduler, device)
    other_fills = [parse_fill(fill) for fill in fills]
    labels = [study.labels[name] for name in sorted({stimulus.label for stimulus in study.items.values()})]
    groups = {} if mapping is None else read_mapping(mapping)
    warn_of_unused(groups, study.manifest.labels)
    # Load and validate every model before running any, so that errors are raised early.
    explainers = []
    for loaded in load_models(models, "cpu" if scheduler else device):
        model, classes = prepare_for_labels(labels, loaded, groups, examples)
        model.refuse_examples(map(study.image, study.items))
        run = _describe_run(study, model, classes, settings, budget)
        explainers.append(assign_fingerprint(ModelExplainer(study, run, model, classes, executor, progress)))
    if not explainers:
        raise DissonanceError("`models` is empty; expected at least one model.")
    for explainer in explainers:
        # The orderings are the models', people's and a random one.
        ordering_count = len({*read_runs(study), *(other.run.model for other in explainers)}) + 2
        explainer.model.announce(
            explainer.count_max_passes(other_fills, ordering_count if settings.reveal else 0)
        )
    rows = []
    for explainer in explainers:
        rows += _explain_labels(explainer)
        if settings.wrong_answers:
            explainer.explain_wrong_answers()
        for fill in other_fills:
            explainer.explain_with_fill(fill)
        if explainer is not explainers[-1]:  # One model's engines are in memory at a time.
            release_engines(explainer.model)
    if settings.reveal:
        orders = get_current_orders(study)
        for explainer in reversed(explainers):
            explainer.run_reveal_task(orders)
            if explainer is not explainers[0]:
                release_engines(explainer.model)
    return pd.DataFrame(rows)


def _explain_labels(explainer: ModelExplainer) -> list[dict[str, object]]:
    study, run = explainer.study, explainer.run
    previous = read_runs(study).get(run.model)
    rows = explainer.explain_labels()
    if previous and previous.fingerprint != run.fingerprint:
        warn(f"{run.model} had other weights, code or inputs before. The report will show these.")
    elif previous and previous.groups != run.groups:
        warn(f"{run.model} had other classes for the labels before (--mapping). The report will show these.")
    if message := check_predictions(study, run, read_results(study, run)):
        warn(message)
    return rows


def _describe_run(
    study: Study, model: Model, classes: LabelClasses, settings: ExplainSettings, budget: int | None
) -> ExplainedModel:
    groups = {
        label: {index: classes.names[index] for index in indices}
        for label, indices in classes.members.items()
    }
    return ExplainedModel(
        model=model.name,
        fingerprint="",  # Set by `assign_fingerprint`.
        classes=compute_digest(model.classes),
        accuracy=model.accuracy,
        method=METHOD,
        seed=study.settings.seed,
        budget=budget,
        input_size=model.input_size,
        mean=model.mean,
        std=model.std,
        assumed=model.assumed,
        doubts=model.doubts,
        origin=model.method or "",
        labels=classes.map_answers_to_labels(),
        groups=groups if classes.grouped else {},
        choices=len(classes.members if classes.among_labels else classes.names),
        **settings.model_dump(exclude={"wrong_answers", "reveal"}),
    )
