"""Implicit dissonance: models against each source, and the agreement among people, models and sources."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dissonance.io.files import make_slug
from dissonance.lenses.segments.analysis.agreement import PeopleAgreement
from dissonance.lenses.segments.analysis.implicit import ImplicitResult
from dissonance.lenses.segments.analysis.inputs import People
from dissonance.lenses.segments.analysis.lens import Segments
from dissonance.lenses.segments.analysis.paper_tables import ScoreTables
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL, MODELS, PERMUTED, SHUFFLED, is_a_closer
from dissonance.lenses.segments.report.naming import (
    MEASURE_NAMES,
    build_wording,
    describe_evidence,
    format_people,
    format_person,
    format_source,
)
from dissonance.report.charts import WIDTH, add_legend, assign_colours, use_chart_style
from dissonance.report.document import FigureSpec, Report, Table, build_file_table
from dissonance.report.findings import (
    MAX_NAMED,
    Wording,
    describe_leader,
    finish_sentence,
    write_findings,
    write_opening,
    write_summary,
)
from dissonance.report.latex import ScoreTable
from dissonance.report.power import describe_power, join_sentences
from dissonance.report.references import format_inline_citation
from dissonance.report.scores import build_score_figure, format_contrasts
from dissonance.report.wording import (
    capitalize_first,
    format_count,
    format_estimate,
    format_estimates,
    format_number,
    format_range,
    join_names,
)
from dissonance.stats.records import Interval, Records, Reference, Score

_MAX_EXPANDED_PAIRS = 15
_BASELINE_PHRASES = {
    "centre first": "simply looking at the centre",
    "largest first": "simply taking the largest segments",
    "shuffled": "a map of another photo",
}
_SUMMARY_HEADERS = {
    "score": "score",
    "shuffled": "chance (shuffled)",
    "centre": "centre first",
    "largest": "largest first",
    "against_others": "model against the others",
    "human": "noise ceiling",
}
_HEADERS = MEASURE_NAMES | {
    "top_1": "top-1 accuracy",
    "split": "difficulty",
    "F": "F statistic",
    "df_between": "degrees of freedom between",
    "df_within": "degrees of freedom within",
}


def select_taus(*results: ImplicitResult) -> Records:
    """Select the records of τ, highest first. The opening and the lead chart both read these."""
    records = sum((result.records.select(measure="tau") for result in results), Records())
    scores = sorted(records.scores, key=lambda s: (records.datasets.index(s.dataset), -s.estimate.value))
    return Records(tuple(scores), records.contrasts)


def write_implicit_opening(results: Sequence[ImplicitResult]) -> list[str]:
    records = select_taus(*results)
    scores = (
        replace(score, baseline_name=_BASELINE_PHRASES[score.baseline_name]) for score in records.scores
    )
    wording = build_wording(*(result.people for result in results))
    return write_opening(replace(records, scores=tuple(scores)), wording)


def build_agreement_figure(result: ImplicitResult, suffix: str = "") -> FigureSpec:
    best, note = result.taus.iloc[0], ""
    if pd.notna(best["human"]):
        note = (
            f"That noise ceiling is a {format_person(result.people)} against the others; against those same "
            f"others, {best['model']} scores {format_number(best['against_others'])}."
        )
    title, wordings = f"Agreement with {format_source(result.people)}", [build_wording(result.people)]
    figure = build_score_figure(f"agreement{suffix}", title, select_taus(result), wordings, note)
    return replace(figure, folded=bool(suffix))


def build_implicit_report(lens: Segments) -> Report:
    report, compared = Report(""), [result for result in lens.implicit if result.n_images]
    if len(real := [result for result in compared if not result.people.simulated]) > 1:
        records, wording = select_taus(*real), build_wording(*(result.people for result in real))
        report.findings += [write_summary(records.select(subject=name), wording) for name in records.subjects]
    for index in range(len(lens.implicit) if lens.models.attributions else 0):
        report.extend(_build_source_report(lens, index))
    if len(compared) > 1:
        summaries = {result.people.name: result.summary.assign(images=result.n_images) for result in compared}
        table = pd.concat(summaries, names=["source"]).reset_index("source").reset_index(drop=True)
        kinds = join_names(
            f"{result.people.name} ({describe_evidence(result.people)})" for result in compared
        )
        wordings, note = [build_wording(*(result.people for result in compared))], f"The sources are {kinds}."
        report.lead = build_score_figure(
            "sources", "Against each source", select_taus(*compared), wordings, note
        )
        report.pictures.append(report.lead)
        report.tables.append(build_file_table("sources", "the measures against every source", table))
    report.extend(build_pairs_report(lens.between_sources, "source"))
    return report


def _format_suffix(index: int, people: People) -> str:
    return f"_{index + 1}_{make_slug(people.name)}" if index else ""


def _build_source_report(lens: Segments, index: int) -> Report:
    """A source after the first has fewer findings and charts."""
    result = lens.implicit[index]
    people, suffix = result.people, _format_suffix(index, result.people)
    qualifier = f" ({people.name})" if len(lens.implicit) > 1 else ""
    scores = build_file_table(
        f"scores{suffix}", f"each measure for each image and model{qualifier}", result.scores
    )
    if not result.n_images:
        finding = (
            f"No image in {people.name} has a usable result from every model, so the models cannot be "
            f"compared with {format_people(people)}."
        )
        return Report("", findings=[finding], tables=[scores])
    lead, records = build_agreement_figure(result, suffix), select_taus(result) + result.records
    summary = {
        "source": people.name,
        "simulated": people.simulated,
        "images": result.n_images,
        "closest": result.highest_scorer,
        "closest_is_significant": result.closest is not None,
        "verdicts": result.serialize_verdicts(),
        "models": {
            model: rows.set_index("measure").drop(columns="model").to_dict("index")
            for model, rows in result.summary.groupby("model")
        },
    }
    return Report(
        "",
        findings=list(write_source_findings(result, all_measures=not index)),
        lead=lead,
        pictures=[lead, *([] if index else _build_secondary_figures(result, lens.accuracy, qualifier))],
        tables=[*_build_tables(result, lens.score_tables[index], lens.accuracy, suffix, qualifier), scores],
        summary={f"implicit{suffix}": summary},
        score_tables=[
            ScoreTable(
                f"agreement{suffix}", lead.title, records.rename(dataset=lambda _: ""), _list_wordings(result)
            )
        ],
    )


def write_source_findings(result: ImplicitResult, *, all_measures: bool) -> Iterator[str]:
    """Yield the findings against one source. Each names the source."""
    source, records, tests = format_source(result.people), select_taus(result), result.comparisons
    wording = replace(build_wording(result.people), superlative=f"is closest to {source}")
    if leader := describe_leader(records, wording):
        yield finish_sentence(leader, records.subjects)
    yield from write_findings(records.rename(dataset=lambda _: source), wording)
    if result.agreement:
        yield _describe_noise_ceiling(result)
    is_open = tests["needs_passes"] & tests["items_needed"].notna() & (tests["against"] != PERMUTED)
    if models := set(tests.loc[is_open & (tests["measure"] == "tau"), "a"]):
        yield (
            f"Against {source}, the error of the Shapley values could account for much of an undecided "
            f"difference of {join_names(sorted(models))}, so use more passes first."
        )
    shares = result.summary[result.summary["measure"] == "on_set"].sort_values("score", ascending=False)
    if result.people.is_objects and len(shares):
        parts = (_describe_with_chance(row, "score", row["model"]) for row in shares.to_dict("records"))
        yield (
            f"Of what counts towards the label, the share that lies on the object ({result.people.name}) is "
            f"{'; '.join(parts)}."
        )
    if all_measures and result.n_images > 1 and result.summary["measure"].nunique() > 1:
        yield f"On the other measures against {source}, {_describe_other_measures(tests)}."


def _describe_with_chance(row: dict, column: str, subject: str) -> str:
    chance = f", where chance is {format_number(row['shuffled'])}" if pd.notna(row["shuffled"]) else ""
    return f"{format_estimate(row, column)} for {subject}{chance}"


def _describe_noise_ceiling(result: ImplicitResult) -> str:
    best, source = result.taus.iloc[0], format_source(result.people)
    if pd.isna(best["human"]):
        return f"No image has two {source}, so how well they agree with each other is unknown."
    untested = " No model is measured by this, since they are not shown to agree above chance."
    return (
        f"One of the {source} agrees with the others at {format_estimate(best, 'human')}, and "
        f"{best['model']} with those same others at {format_estimate(best, 'against_others')}."
    ) + ("" if result.records.list_contrasts(Reference.PEOPLE) else untested)


def _describe_other_measures(tests: pd.DataFrame) -> str:
    tests = tests[tests["measure"] != "tau"]
    tests = tests.assign(title=tests["measure"].map(MEASURE_NAMES), is_a_closer=is_a_closer(tests))
    decided = tests[tests["closer"] != CANNOT_TELL]
    above, pairs = (
        decided[(decided["against"] == SHUFFLED) & decided["is_a_closer"]],
        decided[decided["against"] == MODELS],
    )
    parts = [
        f"{model} is above chance on {join_names(names)}" for model, names in above.groupby("a")["title"]
    ]
    wins = pairs["title"].groupby([pairs["closer"], pairs["b"].where(pairs["is_a_closer"], pairs["a"])])
    if wins.ngroups > MAX_NAMED:
        parts.append(f"{wins.ngroups} pairs of models differ (see the comparisons)")
    else:
        parts += [f"{a} is closer than {b} on {join_names(names)}" for (a, b), names in wins]
    parts = parts or ["there are too few data to show that any model is above chance"]
    if tests.loc[tests["against"] == MODELS, "too_rough"].any():
        parts.append("some models' values are too rough, or too unequally so, to compare them")
    return "; ".join(parts)


def _list_wordings(result: ImplicitResult) -> list[Wording]:
    return [build_wording(result.people, measure=name) for name in result.summary["measure"].unique()]


def _build_secondary_figures(
    result: ImplicitResult, accuracy: pd.DataFrame, qualifier: str
) -> Iterator[FigureSpec]:
    if wordings := [wording for wording in _list_wordings(result) if wording.measure != "tau"]:
        # Without contrasts, since a row's label has room for the verdict of one measure only.
        records, title = Records(result.records.scores), f"The other measures{qualifier}"
        yield replace(build_score_figure("other_measures", title, records, wordings), folded=True)
    if len(accuracy) > 1:
        caption = (
            f"Agreement is with {format_source(result.people)}, and accuracy comes from "
            f"{join_names(accuracy['source'].unique())}. It takes many models to show that they are linked."
        )
        draw = partial(_plot_accuracy, accuracy.merge(result.taus).sort_values("model"))
        yield FigureSpec("accuracy", "Agreement and accuracy", caption, draw, folded=len(accuracy) < 4)


@use_chart_style
def _plot_accuracy(rows: pd.DataFrame) -> Figure:
    figure, colours = Figure((WIDTH, 3.2)), assign_colours(rows["model"])
    axes = figure.subplots()
    for row in rows.itertuples():
        axes.hlines(row.top_1, row.score_low, row.score_high, colours[row.model], lw=1)
        axes.vlines(row.score, row.top_1_low, row.top_1_high, colours[row.model], lw=1)
        axes.scatter(row.score, row.top_1, 45, colours[row.model], label=row.model)
    axes.set(xlabel="Agreement (weighted τ)", ylabel="Top-1 accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure)
    return figure


def _build_tables(
    result: ImplicitResult, paper: ScoreTables, accuracy: pd.DataFrame, suffix: str, qualifier: str
) -> Iterator[Table]:
    means, summary = paper.means.merge(accuracy[["model", "top_1"]], how="left"), result.summary
    is_split = {"easy", "difficult"} <= set(means["split"])

    def format_splits(table: pd.DataFrame) -> pd.DataFrame:
        """Unless there are both easy and difficult images, each split only repeats "all"."""
        table = table if is_split else table[table["split"] == "all"].drop(columns="split")
        return table.dropna(axis=1, how="all").replace({"measure": MEASURE_NAMES}).rename(columns=_HEADERS)

    caption = f"Table 1 of {format_inline_citation('zhang2019')}: means over images."
    caption += " Difficulty comes from the reveal task's own counts, so the split is descriptive." * is_split
    yield Table(
        f"implicit{suffix}",
        f"Implicit dissonance{qualifier}",
        caption,
        means,
        format_splits(means),
        not suffix,
    )

    columns = {
        header: format_estimates(summary, name)
        for name, header in _SUMMARY_HEADERS.items()
        if summary[name].count()
    }
    display = pd.DataFrame(
        {"measure": summary["measure"].map(MEASURE_NAMES), "model": summary["model"], **columns}
    )
    caption = f"Intervals resample {'both images and people' if result.people.n_people else 'images'}."
    yield Table(
        f"measures{suffix}", f"Each measure beside its baselines{qualifier}", caption, summary, display
    )

    pairs = result.records.rename(dataset=lambda _: "").list_contrasts(Reference.MODEL)
    caption = (
        "Paired differences on the same images, with uncorrected intervals. The file also compares each "
        "model with its baselines and with a person."
    )
    display, title = format_contrasts(pairs, _list_wordings(result)), f"Model against model{qualifier}"
    yield Table(f"comparisons{suffix}", title, caption, result.comparisons, display, on_page=bool(pairs))

    if len(paper.anovas):
        caption = (
            f"The paper's test of whether the models differ{qualifier}. It is uncorrected, and treats them "
            "as independent though they saw the same images, so no finding rests on it."
        )
        display = format_splits(paper.anovas)
        yield Table(f"anova{suffix}", f"One-way ANOVA{qualifier}", caption, paper.anovas, display, not suffix)


def build_pairs_report(pairs: pd.DataFrame, noun: str) -> Report:
    """Report the agreement between each pair of sources or models, according to `noun`."""
    if pairs.empty:
        return Report("")
    name, title = f"between_{noun}s", f"The {noun}s with each other"
    rows = (
        pairs.assign(pair=pairs[f"{noun}_a"] + " and " + pairs[f"{noun}_b"])
        .sort_values("tau")
        .to_dict("records")
    )
    parts = [_describe_with_chance(row, "tau", row["pair"]) for row in rows]
    values = f"is {'; '.join(parts)}" if len(parts) <= MAX_NAMED else f"runs from {parts[0]}, to {parts[-1]}"
    caption = f"Chance is the weighted τ of each {noun} with the other's maps of other images."
    display = pairs[[f"{noun}_a", f"{noun}_b", "images"]].set_axis([noun, f"other {noun}", "images"], axis=1)
    display[MEASURE_NAMES["tau"]] = format_estimates(pairs, "tau")
    display["chance (shuffled)"] = format_estimates(pairs, "shuffled")
    report = Report("", findings=[f"Between the {noun}s, weighted τ {values}."])
    report.tables.append(Table(name, title, caption, pairs, display))
    if noun == "source":
        records = Records.from_iterable(
            Score(
                measure="tau",
                subject=row["pair"],
                estimate=Interval.from_row(row, "tau"),
                chance=row["shuffled"],
            )
            for row in reversed(rows)
        )
        figure = build_score_figure(
            name, title, records, [Wording(measure="tau", name="weighted τ")], caption
        )
        report.pictures.append(replace(figure, folded=len(pairs) > _MAX_EXPANDED_PAIRS))
    return report


def summarize_source_pairs(pairs: pd.DataFrame) -> str:
    return f"The data sets agree with one another at a weighted τ of {format_range(pairs['tau'])}."


def build_people_report(results: Sequence[ImplicitResult]) -> Report:
    report = Report("")
    for index, result in enumerate(results):
        if not (agreement := result.agreement):
            continue
        name = f"people_agreement{_format_suffix(index, result.people)}"
        description = f"people's agreement with each other, by image ({result.people.name})"
        report.tables.append(build_file_table(name, description, agreement.by_image))
        if agreement.score.n_items:
            report.findings.append(_describe_people_agreement(result.people, agreement))
            chance = {"chance": agreement.chance.value, "above_chance": agreement.above_chance}
            report.summary[name] = agreement.to_row() | chance
    return report


def summarize_people_agreement(result: ImplicitResult) -> str:
    if not (agreement := result.agreement) or not agreement.score.n_items:
        return ""
    claim = f"{format_source(result.people)} agree with one another more than by chance"
    if not agreement.above_chance:
        return f"There are too few data to tell whether {claim}."
    score, chance = format_number(agreement.score.value), format_number(agreement.chance.value)
    return f"{capitalize_first(claim)}: {score}, where chance is {chance}."


def _describe_people_agreement(people: People, agreement: PeopleAgreement) -> str:
    score = format_estimate(agreement.to_row(), agreement.measure)
    relation = "above" if agreement.above_chance else "with too few data to tell if that is above"
    chance = f", {relation} the {format_number(agreement.chance.value)} of"
    if people.kind == "clicks":
        finding = (
            f"clicked {format_number(agreement.by_image['clicks'].mean(), 1)} segments an image. Their "
            f"rank-biased overlap with each other is {score}{chance} clicks on random pixels."
        )
    else:
        comparison = f"{chance} {people.kind} on other images" if agreement.chance.n_items else ""
        finding = (
            f"agree with each other at a weighted τ of {score}, over their {people.kind} on "
            f"{format_count(agreement.score.n_items, 'image')}{comparison}."
        )
    power = "" if agreement.above_chance else describe_power(agreement.power._asdict())
    return join_sentences(capitalize_first(format_source(people)), finding, power)
