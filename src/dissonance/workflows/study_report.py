"""Analyse a study with every lens for which it has data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd

from dissonance.arguments import validate_arguments
from dissonance.errors import DissonanceError
from dissonance.io.files import PathLike
from dissonance.io.text import read_text
from dissonance.lenses.grid.api import KnowledgeGrid, load_grid
from dissonance.lenses.segments.analysis.lens import Further, Segments
from dissonance.lenses.segments.report.page import build_further_reports, build_report
from dissonance.progress import Progress, ignore_progress
from dissonance.report.document import Report, join_reports
from dissonance.report.results import Reportable
from dissonance.stats.inference import assign_verdicts
from dissonance.stats.records import Records
from dissonance.study.directory import Study, open_study
from dissonance.workflows.judgments import analyse_study_trials
from dissonance.workflows.study_segments import analyse_further, analyse_study_segments

if TYPE_CHECKING:
    from dissonance.models.loading import ModelSource

CREDITS_FILE = "credits.txt"


@dataclass(frozen=True, repr=False)
class StudyAnalysis(Reportable):
    """Everything that a study's data allows. It draws itself in a notebook, and `save` writes the report.

    Attributes
    ----------
    findings : list of str
        The conclusions, in sentences.
    tables : dict of str to pandas.DataFrame
        Every table, under the name of its CSV file.
    figures : dict of str to matplotlib.figure.Figure
        Every figure, under the name of its file.
    records : Records
        Every score and test, in the form that all lenses share.
    study : Study
        The study that was analysed.
    segments : Segments or None
        The segments lens's results. None for a classify study.
    others : list
        The results of the judgments lens and the knowledge grid, where the study has data for them.
    further : Further or None
        Where models look when right and wrong, their reveal task, their other fills, and faithfulness.

    Examples
    --------
    >>> analysis = dn.analyse_study("study")
    >>> analysis.findings[0]
    """

    study: Study
    segments: Segments | None
    others: list[Reportable]
    further: Further | None = None

    @property
    def records(self) -> Records:
        results = filter(None, (self.segments, self.further, *self.others))
        return sum((getattr(result, "records", Records()) for result in results), Records())

    def _build_report(self) -> Report:
        settings = self.study.settings
        parts = [build_report(self.study, self.segments)] if self.segments else []
        if self.segments and self.further:
            parts += build_further_reports(self.study, self.segments, self.further)
        parts += [other.report for other in self.others]
        if parts and not self.segments:
            task = f"Task: “{settings.classify.question}”"
            parts[0] = replace(parts[0], subtitle=f"{task} · {parts[0].subtitle}")
        report = join_reports(settings.title, parts)
        if not parts:
            report.findings = ["The study has no responses yet. Collect them with dissonance serve."]
        report.credit = " ".join(filter(None, [report.credit, read_credits(self.study)]))
        # The other settings contain passwords and completion codes.
        public_settings = settings.model_dump(include={"fill", "design", "explain", "analysis"})
        report.summary |= {"title": settings.title, "seed": settings.seed, "settings": public_settings}
        return report


def read_credits(study: Study) -> str:
    """Read the study's credits file, if it has one."""
    path = study.path / CREDITS_FILE
    return read_text(path).strip() if path.exists() else ""


def _apply_grid_tests(comparisons: pd.DataFrame, grid: KnowledgeGrid) -> pd.DataFrame:
    """Give each accuracy difference one test: the grid's, which also allows for the draw of examples."""
    if comparisons.empty:
        return comparisons
    comparisons = comparisons.copy()
    for contrast in grid.contrasts.to_dict("records"):
        is_same = comparisons[["model_a", "model_b"]].isin([contrast["machine_a"], contrast["machine_b"]])
        rows = is_same.all(axis=1) & (comparisons["items"] == grid.accuracy["items"].iloc[0])
        for column in ("p", "p_holm", "detectable", "items_needed"):
            comparisons.loc[rows, f"accuracy_{column}"] = contrast.get(column, float("nan"))
        differences = comparisons.loc[rows, "accuracy_difference"].to_numpy()
        comparisons.loc[rows, "accuracy_verdict"] = assign_verdicts(differences, contrast["p_holm"])
    return comparisons


@validate_arguments
def analyse_study(
    path: PathLike,
    *,
    model: "ModelSource | None" = None,
    mapping: "PathLike | pd.DataFrame | Mapping | None" = None,
    progress: Progress = ignore_progress,
) -> StudyAnalysis:
    """Analyse what a study holds so far, as `dissonance report` does.

    Parameters
    ----------
    path : path or Study
        The study's directory.
    model : model, optional
        The model that the imported maps explain, for each image's label. The result then includes their
        faithfulness to it, and that of the Shapley values that the study has under its name.
    mapping : path, pandas.DataFrame or dict, optional
        That model's classes for each label, as for `explain_study`.
    progress : callable, optional
        Called with the name of a stage, the work done and the total.

    Returns
    -------
    StudyAnalysis
        Its findings, tables and figures. `.save(folder)` writes the report.

    References
    ----------
    Zhang, Singh, Gadiraju and Anand (2019). Dissonance Between Human and Machine Understanding.

    Examples
    --------
    >>> analysis = dn.analyse_study("study")
    >>> analysis.tables["measures"]
    >>> analysis.save("study/report")
    """
    study = open_study(path)
    if model is not None:
        study.require_segments()
    elif mapping is not None:
        raise DissonanceError("`mapping` is set, but `model` is None. Pass the model whose classes it maps.")
    segments = analyse_study_segments(study, progress) if study.manifest.n_segments else None
    judgments, grid = analyse_study_trials(study, progress), load_grid(study.path, study.image)
    if judgments and grid:
        judgments = replace(judgments, comparisons=_apply_grid_tests(judgments.comparisons, grid))
    others: list[Reportable] = list(filter(None, (judgments, grid)))
    further = analyse_further(study, segments) if segments else None
    if segments and further and model is not None:
        from dissonance.workflows.study_faithfulness import analyse_faithfulness  # Imports PyTorch.

        further = replace(
            further, faithfulness=analyse_faithfulness(study, segments, model, mapping, progress)
        )
    return StudyAnalysis(study, segments, others, further)
