"""The chapter on the differences from an earlier scorecard."""

from collections.abc import Sequence

from dissonance.report.document import Report, Table
from dissonance.report.findings import (
    describe_contrast,
    finish_sentence,
)
from dissonance.report.references import format_inline_citation
from dissonance.report.scores import format_contrasts
from dissonance.report.wording import (
    format_count,
    join_names,
)
from dissonance.scorecards.protocol import FITTED_HEAD
from dissonance.scorecards.report.terms import WORDINGS, name_score
from dissonance.scorecards.tables import nest_rows, tabulate_changes
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Contrast

_CHANGE_VERBS = {Verdict.HIGHER: "rose", Verdict.LOWER: "fell", Verdict.UNDECIDED: "cannot tell"}


def build_change_report(changes: Sequence[Contrast]) -> Report:
    models, data = list(dict.fromkeys(change.subject for change in changes)), tabulate_changes(changes)
    rows = format_contrasts(changes, list(WORDINGS.values()))
    has_head = any(name.endswith(FITTED_HEAD) for name in (*models, *data["earlier_model"]))
    rows = rows.drop(columns=["model", "against"] if len(models) == 1 and not has_head else []).assign(
        verdict=[_CHANGE_VERBS[c.verdict] if c.difference.value else "the same score" for c in changes]
    )
    caption = "Each is the new score minus the earlier one, on the same images. Only p is corrected."
    table = Table("changes", "Changes", caption, data, rows)
    findings = [
        f"on {change.dataset}, "
        + describe_contrast(change, f"the earlier {change.reference}", WORDINGS[change.measure])
        for change in changes
        if change.verdict is not Verdict.UNDECIDED
    ] or ["no score is shown to have changed since the earlier scorecard"]
    citation = format_inline_citation("holm1979")
    return Report(
        "",
        question=f"What has changed since the scorecard of {join_names(data['earlier_model'].unique())}?",
        answer=_summarise_changes(changes, names_models=len(models) > 1),
        findings=[finish_sentence(finding) for finding in findings],
        lead=table,
        tables=[table],
        summary={"changes": nest_rows(data)},
        methods=[f"Differences from the earlier scorecard are paired, and corrected by {citation}."],
    )


def _summarise_changes(changes: Sequence[Contrast], *, names_models: bool) -> list[str]:
    sentences, total = [], format_count(len(changes), "score")
    for verdict in (Verdict.LOWER, Verdict.HIGHER):
        names = [
            name_score(change.measure, change.dataset) + (f" ({change.subject})" if names_models else "")
            for change in changes
            if change.verdict is verdict
        ]
        if names:
            detail = f": {join_names(names)}" if len(names) <= 4 else ""
            sentences.append(f"{len(names)} of {total} {_CHANGE_VERBS[verdict]}{detail}.")
        elif verdict is Verdict.LOWER:
            sentences.append("No score is shown to have fallen.")
    if any(c.verdict is Verdict.UNDECIDED for c in changes) and any(c.difference.value for c in changes):
        sentences.append("Changes as small as the intervals below could have gone unseen.")
    return sentences
