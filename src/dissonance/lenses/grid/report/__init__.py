"""Assemble the report on a representation × knowledge grid."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dissonance.lenses.grid.analysis import ITEM, Grid
from dissonance.lenses.grid.report.figures import (
    plot_accuracy,
    plot_inputs,
    plot_maps,
    render_explorer,
    render_inputs,
)
from dissonance.report.document import FigureSpec, Panel, Report, Table
from dissonance.report.findings import MAX_NAMED, Wording, describe_contrast, write_findings, write_opening
from dissonance.report.latex import ScoreTable
from dissonance.report.references import format_citation, format_inline_citation
from dissonance.report.wording import format_count, format_estimate, format_number, format_p_value, join_names
from dissonance.stats.inference import SIGNIFICANCE_LEVEL, Verdict
from dissonance.stats.records import Contrast, Records, Reference

_KAZAMA = format_inline_citation("kazama2019")
_MAP_CAPTION = (
    "t-SNE of each representation. Colours are true classes, and the ring is the item. Lines lead to its "
    "five nearest examples in the representation itself: distances on the map are only a guide."
)
_ACCURACY = Wording(
    measure="accuracy",
    name="accuracy",
    claim=("is right", "are right"),
    subject_noun="machine",
    item_noun="item",
)
_CLAIMS = {"representation": "the features matter", "knowledge": "the number of examples matters"}


def build_report(
    grid: Grid, notices: list[str], settings: dict[str, Any], stimulus: Callable[[str], np.ndarray] | None
) -> Report:
    """Build the report. `stimulus` returns the image that people see, if it differs from the machines'."""
    scores, roles = grid.accuracy, grid.images["role"]
    item_count = int((roles == ITEM).sum())
    items, classes = _rank_items(grid), format_count(grid.images["label"].nunique(), "class", "classes")
    examples = format_count(len(roles) - item_count, "example")
    accuracy = FigureSpec(
        "grid_accuracy",
        "Representation × knowledge",
        "Each dot is a machine, and its line a 95% interval. Grey bands hold 95% of the accuracies that "
        "other draws of the few examples give. Chance is the share of the commonest class.",
        partial(plot_accuracy, grid, _ACCURACY),
    )
    report = Report(
        title="Representation and knowledge",
        subtitle=f"{format_count(item_count, 'item')} · {classes} · {examples}",
        notices=list(notices),
        question="What makes a machine accurate: its network's features, or the examples that it knows?",
        answer=_write_answer(grid),
        lead=accuracy,
        topics=["grid", "causality"] if stimulus else ["grid"],
        methods=list(_iter_methods(grid, settings)),
        findings=_list_findings(grid),
        pictures=[
            accuracy,
            Panel(
                "grid_neighbours",
                "Each item and its neighbours",
                _MAP_CAPTION,
                partial(render_explorer, grid, items),
            ),
            FigureSpec(
                "grid_map",
                "Maps",
                _MAP_CAPTION,
                partial(plot_maps, grid, items[0]),
                raster=True,
                on_page=False,
            ),
        ],
        tables=[
            Table(
                "grid_accuracy",
                "Accuracy of the grid's machines",
                f"The machines of Table 1 of {_KAZAMA}, with 95% intervals.",
                scores,
                _format_scores(scores),
            ),
            Table(
                "grid_contrasts",
                "What knowledge and representation change",
                "The first machine's accuracy less the second's. The test is McNemar's, and the difference "
                "must also hold over other draws of the few examples. It has Holm's correction; the "
                "intervals have none.",
                grid.contrasts,
                _format_contrasts(grid.contrasts),
            ),
            Table("grid_trials", "", "each machine's answer to each item.", grid.trials, on_page=False),
            Table("grid_neighbours", "", "each item's nearest examples.", grid.neighbours, on_page=False),
            Table("grid_map", "", "the t-SNE coordinates.", grid.map, on_page=False),
            Table(
                "grid_split", "", "each image's role.", grid.images.drop(columns="thumbnail"), on_page=False
            ),
        ],
        score_tables=[
            ScoreTable("grid", "Accuracy by representation and knowledge", grid.records, [_ACCURACY])
        ],
        summary={"grid": settings | {"accuracy": scores.to_dict("records")}},
    )
    if stimulus:
        title = "What people and machines see"
        caption = (
            f"Two items, as in Figure 2 of {_KAZAMA}: people's scatter plot, and the machines' raster of it."
        )
        inputs = grid, items[:2], stimulus
        report.pictures[1:1] = [
            Panel("grid_inputs", title, caption, partial(render_inputs, *inputs)),
            FigureSpec(
                "grid_inputs", title, caption, partial(plot_inputs, *inputs), raster=True, on_page=False
            ),
        ]
    return report


def _rank_items(grid: Grid) -> list[str]:
    """List the items with thumbnails, starting with those that only the best machine classifies correctly."""
    visible_items = grid.images.loc[(grid.images["role"] == ITEM) & (grid.images["thumbnail"] != ""), "id"]
    trials = grid.trials[grid.trials["item"].isin(visible_items)]
    best = grid.accuracy["machine"][grid.accuracy["accuracy"].idxmax()]
    weights = (trials["response"] == trials["truth"]) * np.where(trials["observer"] == best, 1000, -1)
    return weights.groupby(trials["item"]).sum().sort_values(ascending=False, kind="stable").index.tolist()


def _format_scores(scores: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Machine": scores["machine"],
        "Examples": scores["examples"].map("{:,}".format),
        "Neighbours that vote": scores["k"],
        "Accuracy": scores.apply(format_estimate, axis=1, name="accuracy"),
        "Balanced accuracy": scores["balanced_accuracy"],
        "With other draws of the examples": scores.apply(format_estimate, axis=1, name="redrawn"),
    }
    return pd.DataFrame(columns)


def _format_contrasts(contrasts: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "What differs": contrasts["varies"],
        "First machine": contrasts["machine_a"],
        "Second machine": contrasts["machine_b"],
        "Difference in accuracy": contrasts.apply(format_estimate, axis=1, name="difference"),
        "Test": contrasts["p_holm"].map(format_p_value),
        "Verdict": contrasts["verdict"].replace(Verdict.UNDECIDED.value, "cannot tell"),
    }
    return pd.DataFrame(columns)


def _group_contrasts(grid: Grid) -> dict[str, list[Contrast]]:
    """Group the tests between machines by the factor that varies: decided first, then by effect size."""
    groups: dict[str, list[Contrast]] = {}
    for factor, test in zip(
        grid.contrasts["varies"], grid.records.list_contrasts(Reference.MODEL), strict=True
    ):
        groups.setdefault(factor, []).append(
            test.orient(test.reference) if test.difference.value < 0 else test
        )
    for tests in groups.values():
        tests.sort(key=lambda test: (test.verdict is Verdict.UNDECIDED, -test.difference.value))
    return groups


def _select_chance_records(grid: Grid) -> Records:
    """Drop the tests between machines, which cover only rows and columns and so cannot name a leader."""
    return Records(grid.records.scores, tuple(grid.records.list_contrasts(Reference.CHANCE)))


def _write_answer(grid: Grid) -> list[str]:
    scores = grid.accuracy.set_index("machine")
    largest = {factor: tests[0] for factor, tests in _group_contrasts(grid).items()}
    undecided = [factor for factor, test in largest.items() if test.verdict is Verdict.UNDECIDED]
    sentences = [
        _describe_effect(factor, scores.loc[test.subject], scores.loc[test.reference])
        for factor, test in sorted(largest.items(), key=lambda item: -item[1].difference.value)
        if factor not in undecided
    ]
    if undecided:
        claim = "either matters" if len(undecided) > 1 else _CLAIMS[undecided[0]]
        sentences.append(
            f"These {format_count(scores['items'].iloc[0], 'item')} cannot tell whether {claim}."
        )
    if "representation" not in largest:
        sentences.append("Only one model was tested, so its features have none to be compared with.")
    verdict, values = write_opening(_select_chance_records(grid), _ACCURACY)
    return [*sentences, f"{verdict[:-1]}: {values[0].lower()}{values[1:]}"]


def _describe_effect(factor: str, better: pd.Series, worse: pd.Series) -> str:
    high, low = format_number(better["accuracy"]), format_number(worse["accuracy"])
    if factor == "knowledge":
        return (
            f"The number of examples matters: the accuracy of {better['representation']} is {high} with "
            f"{better['examples']:,} of them and {low} with {worse['examples']:,}."
        )
    examples = (
        "all the examples" if better["knowledge"] == "all" else f"the same {better['examples']} examples"
    )
    return (
        f"The features matter: with {examples}, accuracy is {high} for {better['representation']} and {low} "
        f"for {worse['representation']}."
    )


def _list_findings(grid: Grid) -> list[str]:
    findings = write_findings(_select_chance_records(grid), _ACCURACY)
    for factor, tests in _group_contrasts(grid).items():
        decided = [test for test in tests if test.verdict is not Verdict.UNDECIDED]
        details = "; ".join(
            describe_contrast(test, test.reference, _ACCURACY) for test in decided[:MAX_NAMED] or tests[:1]
        )
        if decided:
            share = f"{len(decided)} of {format_count(len(tests), 'comparison')}"
            share += ", such as these" if len(decided) > MAX_NAMED else ""
            findings.append(f"{factor.capitalize()} matters in {share}: {details}.")
        else:
            findings.append(f"No comparison shows that {factor} matters. In the widest gap, {details}.")
    ranges = (
        f"{format_number(row.redrawn_low)} to {format_number(row.redrawn_high)} for {row.machine} "
        f"(here {format_number(row.accuracy)})"
        for row in grid.accuracy[grid.accuracy["knowledge"] != "all"].itertuples()
    )
    return [
        *findings,
        f"Other draws of the few examples give accuracies of {join_names(ranges)}.",
        "Each p is corrected for the number of comparisons; the intervals are not.",
    ]


def _iter_methods(grid: Grid, settings: Mapping[str, Any]) -> Iterator[str]:
    scores = grid.accuracy
    names = list(scores["representation"].unique())
    with_all, with_few = scores[scores["knowledge"] == "all"], scores[scores["knowledge"] != "all"]
    if "ce_network" in settings:
        digits = f"MNIST ({format_citation('lecun1998')})" if "MNIST" in names else "scikit-learn's set"
        yield (
            "CE is a small convolutional network trained on rasters of cause-effect pairs other than the "
            f"items, and {names[-1]} is the same network trained on handwritten digits from {digits}."
        )
    yield (
        f"Following {_KAZAMA}, the frozen features of {join_names(names)} classified "
        f"{format_count(scores['items'].iloc[0], 'item')} by their Euclidean nearest neighbours, once among "
        f"{format_count(with_all['examples'].iloc[0], 'example')} and once among "
        f"{with_few['examples'].iloc[0]:,} (seed {settings['seed']})."
    )
    yield (
        f"With all examples, leave-one-out cross-validation chose {join_names(with_all['k'])} as the "
        "number of neighbours; with the few, the nearest one decides."
    )
    yield (
        f"Accuracies have Wilson's 95% intervals. Two machines differ if both McNemar's exact test "
        f"({format_citation('mcnemar1947')}) and a paired t-test over other draws of the few examples "
        f"stay under {SIGNIFICANCE_LEVEL} after correction ({format_citation('holm1979')})."
    )
    yield f"The maps are made by t-SNE ({format_citation('maaten2008')})."
