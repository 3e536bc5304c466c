"""The choice between models."""

import pandas as pd

from dissonance.lenses.segments.analysis.lens import ACCURACY, Choice, Segments
from dissonance.lenses.segments.analysis.verdicts import read_contrast
from dissonance.lenses.segments.report.naming import format_source
from dissonance.report.document import Report, Table
from dissonance.report.findings import Wording, describe_contrast, finish_sentence
from dissonance.report.latex import ScoreTable
from dissonance.report.scores import format_contrasts
from dissonance.report.wording import capitalize_first, format_count, format_estimates, join_names
from dissonance.stats.records import Reference

_WORDING = Wording(measure="accuracy", name="accuracy")


def build_choice_report(lens: Segments) -> Report:
    choice, runs = lens.choice, lens.models.runs.values()
    report = Report("", notices=list(lens.model_warnings.values()))
    report.notices += [run.describe_assumptions() for run in runs if run.assumed]
    report.notices += [f"{run.model} {run.origin}" for run in runs if run.origin]
    if lens.models.results:
        report.tables.append(_build_models_table(lens))
        report.score_tables.append(ScoreTable("accuracy", "Top-1 accuracy", lens.records, [_WORDING]))
    if len(pairs := choice.pairs):
        report.findings += [describe_choice(lens) + _describe_caveat(lens), _describe_accuracy(choice)]
        summary = {
            "best": choice.best,
            "in_doubt": list(lens.model_warnings),
            "accuracy": pairs.to_dict("records"),
        }
        report.summary["choice"] = summary
        display = format_contrasts(lens.records.list_contrasts(Reference.MODEL), [_WORDING])
        display.insert(2, "images", pairs["images"])
        caption = (
            "On the same labelled images, misclassified ones included, by McNemar's exact test. Holm's "
            "correction is over all grounds for the choice; the intervals are uncorrected."
        )
        report.tables.append(
            Table("accuracy_pairs", "Accuracy, model against model", caption, pairs, display)
        )
    return report


def is_choice_first(lens: Segments) -> bool:
    """In a study of people, the choice opens the report only if one model is the best."""
    has_people = bool(lens.implicit) and not lens.implicit[0].people.is_objects
    return len(lens.choice.pairs) > 0 and (bool(lens.choice.best) or not has_people)


def describe_choice(lens: Segments) -> str:
    choice, wins = lens.choice, []
    sources = {result.people.name: format_source(result.people) for result in lens.implicit}
    for (winner, loser), criteria in choice.wins.items():
        if choice.best in (None, winner):
            advantages = ["more accurate"] if ACCURACY in criteria else []
            if names := [sources[name] for name in criteria if name != ACCURACY]:
                advantages.append(f"closer to {join_names(names)}")
            wins.append(f"{winner} is {join_names(advantages)} than {loser}")
    reason = "; ".join(wins) if len(wins) <= 3 else "see the comparisons of each two"
    if choice.best:
        verdict = f"on these images, choose {choice.best}: {reason}."
    elif wins:
        verdict = f"no model is ahead of every other on all counts, as far as the data show: {reason}."
    else:
        verdict = "the data cannot tell which model to choose."
    if lens.model_warnings:
        return (
            f"First check the description of {join_names(lens.model_warnings)}. "
            f"If it is right, then {verdict}"
        )
    return capitalize_first(verdict)


def _describe_caveat(lens: Segments) -> str:
    if not (real := [result for result in lens.implicit if result.n_images and not result.people.simulated]):
        return " No masks or real people say yet whether a model looks at the right things."
    if noisy := sorted({model for result in real for model in result.noisy_models}):
        return f" The values of {join_names(noisy)} are too rough to count in this."
    return "" if lens.choice.wins else " That is too little data, and no sign that they are equal."


def _describe_accuracy(choice: Choice) -> str:
    """Describe the test between the two most accurate models."""
    pair = max(
        choice.pairs.to_dict("records"), key=lambda row: (row["a_right"] + row["b_right"]) / row["images"]
    )
    first, second = "ab" if pair["difference"] >= 0 else "ba"
    contrast = read_contrast(pair, "accuracy", ACCURACY).orient(pair[first])
    return (
        (f"{pair[first]} is the most accurate: " if choice.most_accurate == pair[first] else "")
        + f"{pair[first]} is right on {pair[f'{first}_right']:,} of {format_count(pair['images'], 'image')} "
        f"and {pair[second]} on {pair[f'{second}_right']:,}. "
        + finish_sentence(describe_contrast(contrast, pair[second], _WORDING), [pair[first]])
    )


def _build_models_table(lens: Segments) -> Table:
    columns = ["model", "input_size", "mean", "std"]
    table = pd.DataFrame(
        lens.models.runs[name].model_dump(include=set(columns)) for name in lens.models.results
    )
    table[columns[1:]] = table[columns[1:]].map(lambda values: ", ".join(f"{value:g}" for value in values))
    table = table.merge(lens.accuracy, how="left")
    display = table[columns].assign(
        accuracy=format_estimates(table, "top_1"), source=table["source"].fillna("–")
    )
    caption = "How each was given the images, and its top-1 accuracy."
    headers = {"mean": "pixel mean", "std": "pixel standard deviation", "source": "accuracy from"}
    return Table("model_inputs", "The models", caption, table, display, headers=headers)
