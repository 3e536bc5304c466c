"""The public function `scorecard` and its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
from pydantic import Field

from dissonance import inference
from dissonance.arguments import validate_arguments
from dissonance.errors import DissonanceError, format_list
from dissonance.io.class_groups import read_mapping
from dissonance.io.files import PathLike, is_output, merge_records, recover_outputs
from dissonance.io.text import as_path
from dissonance.progress import Progress, ignore_progress
from dissonance.report.results import Reportable
from dissonance.scorecards.outputs import OUTPUTS_FILE, Outputs, read_outputs
from dissonance.scorecards.protocol import RunOptions
from dissonance.scorecards.ranking import Rankings, Subjects, add_unpaired_models
from dissonance.scorecards.reference import TOLERANCE, read_rankings, read_reference_scores
from dissonance.scorecards.registry import DATASETS, select_datasets
from dissonance.scorecards.scoring import ScoringRun, score_models
from dissonance.scorecards.subjects import list_sources, load_subjects
from dissonance.scorecards.tables import parse_scores, tabulate_changes, tabulate_ranks, tabulate_scores
from dissonance.stats.inference import Verdict
from dissonance.stats.ranks import Ranking
from dissonance.stats.records import Records

if TYPE_CHECKING:
    from dissonance.models.loading import ModelSource
    from dissonance.models.model import Model
    from dissonance.report.document import Report


@dataclass(frozen=True, repr=False, eq=False)
class Scorecard(Reportable):
    """The result of `scorecard`. It draws itself in a notebook, and `save` writes its page.

    Attributes
    ----------
    scores : pandas.DataFrame
        A row for each `model`, `dataset` and `measure`, with `value`, `low`, `high`, `baseline` and `people`.
        It is also ``tables["scorecard"]``.
    ranks : pandas.DataFrame
        The leaderboard: the same rows for your models and the known ones, with `family`, `protocol`, `rank`,
        its 95% range from `rank_low` to `rank_high`, and the number of models `ranked`.
    changes : pandas.DataFrame
        The paired differences from an earlier scorecard, with their verdicts. Empty if there was none.
    falls : pandas.DataFrame
        The rows of `changes` whose score fell significantly.
    results : dict
        Each data set's full analysis, by name.

    Examples
    --------
    >>> "ResNet-50" in dn.scorecard().scores["model"].tolist()
    True
    """

    scores: pd.DataFrame
    results: Mapping[str, Reportable] = field(default_factory=dict)
    run: ScoringRun | None = None
    """None if no model was run."""

    def __repr__(self) -> str:
        return f"<Scorecard of {format_list(self.scores['model'].unique())}>"

    @property
    def records(self) -> Records:
        return self.run.records if self.run else parse_scores(self.scores)

    @property
    def ranks(self) -> pd.DataFrame:
        return tabulate_ranks(self.scores, self._rankings, self._subjects)

    @property
    def _subjects(self) -> Subjects:
        return self.run.subjects if self.run else Subjects()

    @cached_property
    def _rankings(self) -> Rankings:
        if self.run:
            rankings = self.run.rankings
        else:
            shipped, keys = read_rankings(), zip(self.scores["dataset"], self.scores["measure"], strict=True)
            rankings = {key: shipped.get(key, Ranking()) for key in keys}
        return add_unpaired_models(rankings, self._subjects.join_known(self.scores))

    @property
    def outputs(self) -> Outputs | None:
        return self.run.outputs if self.run else None

    @property
    def notices(self) -> Sequence[str]:
        return self.run.notices if self.run else ()

    @property
    def changes(self) -> pd.DataFrame:
        return tabulate_changes(self.run.changes if self.run else ())

    @property
    def falls(self) -> pd.DataFrame:
        return self.changes[self.changes["verdict"] == Verdict.LOWER]

    def save(self, folder: PathLike) -> Path:
        """Write the scorecard into a directory, with each data set's report below it. Returns its page."""
        directory = as_path(folder)
        recover_outputs(directory)
        has_outputs = (directory / OUTPUTS_FILE).exists()
        if self.outputs is None and has_outputs:
            raise DissonanceError(
                f"{directory} holds a model's scorecard, which the known models' would replace. Choose "
                "another directory (--out)."
            )
        if is_output(directory / OUTPUTS_FILE, "scorecard"):  # The stored format with a record per report.
            datasets = read_outputs(directory).datasets if has_outputs else []
            merge_records(directory, "report", "scorecard", DATASETS.keys() & datasets)
        return super().save(directory)

    def _render_files(self) -> Iterator[tuple[str, str | bytes]]:
        from dissonance.report.document import Link, render_files

        if self.outputs:
            yield OUTPUTS_FILE, self.outputs.model_dump_json()
        for dataset, result in self.results.items():
            parent = Link(self.report.title, "../index.html")
            report = replace(result.report, title=f"Scorecard: {dataset}", parent=parent)
            yield from ((f"{dataset}/{name}", content) for name, content in render_files(report))
        yield from super()._render_files()

    def _build_report(self) -> "Report":
        from dissonance.scorecards.report import build_report

        return build_report(self.scores, self.records, self.ranks, self._rankings, self.run)


@validate_arguments
def scorecard(
    models: "ModelSource | Sequence[ModelSource]" = (),
    *,
    groups: Mapping[str, Any] | None = None,
    steps: Mapping[int, Any] | None = None,
    only: str | Sequence[str] = (),
    data: PathLike | None = None,
    examples: PathLike | None = None,
    against: "PathLike | Scorecard | None" = None,
    mapping: "PathLike | pd.DataFrame | Mapping | None" = None,
    tolerance: Annotated[float, Field(gt=0, le=0.5)] = TOLERANCE,
    allow_other_answers: bool = False,
    half_precision: bool = True,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Scorecard:
    """Score models against real people on public data, and rank them among known models.

    The data, 420 MB in all, are downloaded once. Each model's outputs are cached.

    Parameters
    ----------
    models : model, or list of them, optional
        Anything that `load_model` takes, such as a name, a checkpoint's TOML file or a live module. With
        none, the result has the known models' scores and ranks, and nothing is downloaded.
    groups : dict, optional
        By a recipe's name, a list of two or more models, such as its seeds. A group is scored and ranked by
        their mean, and its intervals and tests allow for their spread.
    steps : dict, optional
        By training step, a model or a list of seeds. The scores are plotted over the steps, and the last
        step is ranked.
    only : str or list of str, optional
        Some of "cue-conflict", "edges", "silhouettes", "outlines", "attention", "objects", "materials" and
        "occlusion". By default, all that apply to each model: a backbone gets the last three.
    data : path, optional
        A copy of the published files, as ``data/<owner>/<repository>/<path>``. Nothing is then downloaded.
    examples : path, optional
        A directory with a subdirectory of images for each class. Each backbone gets a head that is fitted to
        them, and "(fitted head)" follows its name in the scores that depend on it.
    against : path or Scorecard, optional
        An earlier scorecard, or its directory, to take paired differences from.
    mapping : path, pandas.DataFrame or dict, optional
        Which of a model's classes stand for each of the data sets', if it does not have ImageNet's.
    tolerance : float
        The relative error of each photo's Shapley values, at most 0.5.
    allow_other_answers : bool
        Score a hosted model even if most of its replies name no class. They count as wrong.
    half_precision : bool
        Whether to allow bfloat16 where it is quicker and passes a check.
    device : str, optional
        Where the models run, such as "cpu" or "cuda". By default, the fastest available.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then run the models, each on its `device`.
    progress : callable, optional
        Called with a stage's name, the work done and the total.

    Returns
    -------
    Scorecard
        The scores, findings and figures.

    Examples
    --------
    >>> before = dn.scorecard("resnet18.a1_in1k", only="edges")
    >>> before.scores["measure"].tolist()
    ['accuracy', 'kappa']
    >>> dn.scorecard("resnet18.a1_in1k", only="edges", against=before).falls.empty
    True
    """
    datasets = select_datasets([only] if isinstance(only, str) else only)
    sources = list_sources(models)
    if not (sources or groups or steps):
        if any(option is not None for option in (examples, against, mapping, device, scheduler)):
            raise DissonanceError("Name a model to score (--model).")
        scores, names = read_reference_scores(), [dataset.name for dataset in datasets]
        return Scorecard(scores[scores["dataset"].isin(names)].reset_index(drop=True))

    previous, class_mapping = (
        _read_previous_outputs(against),
        {} if mapping is None else read_mapping(mapping),
    )
    directory = None if data is None else as_path(data)
    loaded, subjects = load_subjects(sources, groups or {}, steps or {}, "cpu" if scheduler else device)
    if examples is not None:
        loaded = _fit_heads(loaded, examples)
    options = RunOptions(
        tolerance, allow_other_answers, half_precision, inference.Executor(scheduler, device)
    )
    run = score_models(
        loaded,
        subjects,
        datasets,
        directory,
        class_mapping,
        previous,
        options,
        progress,
        require_all=bool(only),
    )
    outlines = {name: analysis.object_outline for name, analysis in run.analyses.items()}
    results = {name: analysis.result for name, analysis in run.analyses.items()}
    return Scorecard(tabulate_scores(run.records, outlines), results, run)


def _read_previous_outputs(against: PathLike | Scorecard | None) -> Outputs | None:
    if not isinstance(against, Scorecard):
        return None if against is None else read_outputs(as_path(against))
    if against.outputs is None:
        raise DissonanceError(
            "The scorecard in `against` has only the reference scores. Score a model in it."
        )
    return against.outputs


def _fit_heads(models: Sequence["Model"], examples: PathLike) -> list["Model"]:
    backbones = [model for model in models if not model.has_classes and not model.takes_classes]
    if not backbones:
        names = format_list(model.name for model in models)
        raise DissonanceError(
            f"`examples` are for fitting a head to a backbone, and there is none in {names}."
        )
    return [model.with_examples(examples) if model in backbones else model for model in models]
