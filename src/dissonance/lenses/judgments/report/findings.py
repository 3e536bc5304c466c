"""The report's text. `report.findings` writes the shared sentences, and this module the lens's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from dissonance.errors import format_list
from dissonance.lenses.judgments.analysis.verdicts import Row
from dissonance.lenses.judgments.measures.answers import MIN_SHARED
from dissonance.lenses.judgments.report.groups import describe_groups, summarize_groups
from dissonance.lenses.judgments.report.view import ExperimentView
from dissonance.report.findings import (
    MAX_NAMED,
    finish_sentence,
    write_findings,
    write_methods,
    write_opening,
)
from dissonance.report.power import describe_power, join_sentences
from dissonance.report.references import format_citation, format_inline_citation
from dissonance.report.wording import (
    format_count,
    format_estimate,
    format_interval,
    format_number,
    format_p_value,
    join_names,
)
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Records, Reference

_MIN_UNBIASED_SHARED = 20
_MAX_UNANSWERED_FRACTION = 1 / 20
_UNDECIDED = "There are too few data to tell whether"
_KAPPA_UNDEFINED = f"Error consistency needs two observers who share {MIN_SHARED} items and make some errors."


def write_question(views: Sequence[ExperimentView]) -> str:
    people = views[0].people_name
    models = list(dict.fromkeys(row["model"] for view in views for row in view.models))
    if not any(view.people for view in views):
        return "How accurate are the models?"
    if not models:
        return f"Do {people} make the same mistakes as each other?"
    subjects = views[0].featured or models
    opening = f"Does {subjects[0]}" if len(subjects) == 1 else "Do the models"
    return f"{opening} make the same mistakes as {people}?"


def write_answer(views: Sequence[ExperimentView]) -> list[str]:
    """Answer the question in at most three sentences."""
    view, records = views[0], views[0].all_records.select(measure="kappa")
    sentences = write_opening(records, view.wordings["kappa"])
    if sentences:
        sentences[0] = join_sentences(_summarize_verdicts(records, view.featured), sentences[0])
    if len(views) > 1:
        return [*sentences, *_describe_overall_ceiling(view)][:3] or [_KAPPA_UNDEFINED]
    sentences = sentences or [_describe_ceiling(view)]
    if view.scored and pd.isna(view.people["kappa"]):
        sentences[-1] = f"{sentences[-1][:-1]}; the agreement among {view.people_name} is unknown."
    if groups := list(summarize_groups(view)):
        sentences = [sentences[0], *sentences[1:][-1:], *groups]
    return [*sentences, *_describe_shape_bias(view), *_describe_accuracy(view)][:3]


def _summarize_verdicts(records: Records, featured: list[str]) -> str:
    """Return "Yes." or "No." if all tests of the `featured` (or else all) models support it."""
    chance, people = (
        {test.verdict for test in records.list_contrasts(kind) if not featured or test.subject in featured}
        for kind in (Reference.CHANCE, Reference.PEOPLE)
    )
    if chance == people == {Verdict.HIGHER}:
        return "Yes."
    return "No." if people == {Verdict.LOWER} and Verdict.HIGHER not in chance else ""


def list_findings(views: Sequence[ExperimentView], *, experts: bool) -> list[str]:
    """List all findings of one experiment; of several, the means and one summary for each."""
    if len(views) > 1:
        return [
            *_describe_overall_ceiling(views[0]),
            *_describe_overall_models(views),
            *(_summarize(view, experts) for view in views),
        ]
    (view,) = views
    kappa_findings = write_findings(view.records, view.wordings["kappa"]) or [_describe_ceiling(view)]
    sections = (
        _describe_ranks,
        _describe_identical_models,
        _describe_shape_bias,
        _describe_accuracy,
        _describe_wrong_answers,
        describe_groups,
        *([describe_experts, describe_leanings] if experts else []),
    )
    return [*kappa_findings, *(sentence for describe in sections for sentence in describe(view))]


def _summarize(view: ExperimentView, experts: bool) -> str:
    tests = (
        test for kind in (Reference.CHANCE, Reference.PEOPLE) for test in view.records.list_contrasts(kind)
    )
    records = replace(view.records, contrasts=tuple(tests))
    sentences = write_findings(records, view.wordings["kappa"]) or [_describe_ceiling(view)]
    sentences += [*_describe_ranks(view), *_describe_shape_bias(view), *summarize_groups(view)]
    sentences += [*describe_experts(view), *describe_leanings(view)] if experts else []
    return join_sentences(f"{view.label}:", *sentences)


def _describe_ceiling(view: ExperimentView) -> str:
    """Describe an experiment in which no model has a κ with people."""
    if not view.people:
        return "There are no people's trials, so the models are compared only with each other."
    if pd.isna(view.people["kappa"]):
        return _KAPPA_UNDEFINED
    return (
        f"The error consistency of {view.people_name} with each other is "
        f"{format_estimate(view.people, 'kappa')}, where 0 is chance and 1 is identical mistakes."
    )


def _describe_overall_ceiling(view: ExperimentView) -> Iterator[str]:
    people = view.result.overall.to_dict("records")[0]
    if people["experiments"]:
        yield (
            f"Over {format_count(people['experiments'], 'experiment')}, the error consistency of "
            f"{view.people_name} with each other is {format_estimate(people, 'kappa')}, where chance is 0."
        )


def _describe_overall_models(views: Sequence[ExperimentView]) -> Iterator[str]:
    """The mean κ over experiments of each featured model, or else of the best one with the most items."""
    models = views[0].result.overall.to_dict("records")[1:]
    item_counts: dict[str, dict[str, int]] = {}
    for view in views:
        for row in view.scored:
            item_counts.setdefault(row["model"], {})[view.label] = row["shared_items"]
    ranked = sorted((row for row in models if row["experiments"] > 1), key=lambda row: -row["kappa"])
    featured = [row for row in ranked if row["observer"] in views[0].featured]
    for row in featured or sorted(ranked, key=lambda row: -sum(item_counts[row["observer"]].values()))[:1]:
        names = item_counts[row["observer"]]
        scope = join_names(names) if len(names) <= 3 else f"{len(names)} experiments"
        rank = f", and is {_format_rank(row, len(models))}" if row["ranked"] > 1 else ""
        ceiling = f"Their own is {format_number(row['people_kappa'])} there."
        yield join_sentences(
            f"Over {scope}, {row['observer']} has an error consistency of {format_estimate(row, 'kappa')} "
            f"with {views[0].people_name}{rank}.",
            ceiling if pd.notna(row["people_kappa"]) else "",
        )


def _format_rank(row: Row, model_count: int) -> str:
    joint = "joint " if row["tied"] else ""
    position = f"the {joint}highest estimate" if row["rank"] == 1 else f"in {joint}place {row['rank']}"
    scope = " that saw just the same items" if row["ranked"] < model_count else ""
    return f"{position} of {row['ranked']} models{scope}"


def _describe_ranks(view: ExperimentView) -> Iterator[str]:
    rows = [row for row in view.scored if row["model"] in view.featured or row is view.best_model]
    clauses = [
        f"{row['model']} {'has' if row['rank'] == 1 else 'is'} {_format_rank(row, len(view.scored))}"
        + f" ({format_number(row['kappa'])})"
        for row in rows
        if row["ranked"] > 1
    ]
    if clauses:
        yield f"In error consistency, {join_names(clauses)}."


def _describe_identical_models(view: ExperimentView) -> Iterator[str]:
    """The first pair with identical correctness that includes a featured model or the leading one."""
    subjects = {*(view.featured or view.select_models(1))}
    for row in view.list_rows("comparisons"):
        if not row["differing_items"] and subjects & {row["model_a"], row["model_b"]}:
            pair = f"{row['model_a']} and {row['model_b']}"
            yield f"{pair} are right on just the same items, of the {row['items']:,} that both saw."
            return


def _describe_scores(view: ExperimentView, measure: str) -> list[str]:
    """The models' scores on `measure` without their tests, which the tables have."""
    return write_findings(Records(view.records.scores), view.wordings[measure])


def _describe_shape_bias(view: ExperimentView) -> Iterator[str]:
    people = [
        f"Shape bias is {format_interval(row['shape_bias'], row['low'], row['high'])} for {view.people_name}."
        for row in view.shape_bias
        if row["kind"] == "human" and pd.notna(row["shape_bias"])
    ]
    for sentence in _describe_scores(view, "shape_bias") or people:
        yield (
            f"{sentence} Here 1 is always answering by the shape and 0 by the texture. Everywhere else, the "
            "shape counts as the right answer."
        )


def _describe_accuracy(view: ExperimentView) -> Iterator[str]:
    yield from _describe_scores(view, "accuracy") or [
        f"Accuracy is {format_estimate(view.people, 'accuracy')} for {view.people_name}; chance is "
        f"{format_number(view.sizes['chance_accuracy'])}."
    ]
    if view.has_model_only_items:
        names = view.select_models(MAX_NAMED)
        scores = join_names(
            f"{format_estimate(row, 'accuracy')} for {row['model']} on {format_count(row['items'], 'item')}"
            for row in view.models
            if row["model"] in names
        )
        yield f"With the items that {view.people_name} did not see, accuracy is {scores}."


def _describe_wrong_answers(view: ExperimentView) -> Iterator[str]:
    if view.sizes["classes"] < 3 or pd.isna(view.people.get("same_wrong")):
        return
    rows = [row for row in view.scored if pd.notna(row["same_wrong"])]
    rows = [row for row in rows if row["model"] in view.featured] or rows[:1]
    models = "".join(
        f"; for {row['model']} and one of them, {format_estimate(row, 'same_wrong')}" for row in rows
    )
    yield (
        f"When two {view.people_name} are both wrong, the share of identical answers is "
        f"{format_estimate(view.people, 'same_wrong')}{models}. "
        f"Guessing gives {format_number(view.sizes['chance_same_wrong'])}."
    )


def describe_experts(view: ExperimentView) -> Iterator[str]:
    held_out, paper = (view.list_rows("accuracy", grouping=grouping) for grouping in ("held-out", "paper"))
    people = view.people
    if not held_out or pd.isna(people["skill_p"]):
        return
    accuracies = [row["accuracy"] for row in view.list_rows("observers", kind="human")]
    yield join_sentences(
        f"{'The' if people['skill_differs'] else f'{_UNDECIDED} the'} {view.people_name} differ in skill "
        f"({format_p_value(people['skill_p'])}).",
        f"Their accuracies run from {format_number(min(accuracies))} to {format_number(max(accuracies))}.",
        f"The test can use only the items that several of them saw: {people['skill_items']:,} of "
        f"{people['items']:,}."
        if people["skill_items"] < people["items"]
        else "",
        describe_power(people, "items", "skill_", effect="a standard deviation in accuracy"),
    )
    item_count, paper_count = (format_count(rows[0]["items"], "item") for rows in (held_out, paper))
    yield (
        f"With {view.people_name} ranked on their other items, the experts' vote has an accuracy of "
        f"{format_estimate(held_out[0], 'accuracy')} and the non-experts' "
        f"{format_estimate(held_out[1], 'accuracy')}, on {item_count}. The procedure of "
        f"{format_inline_citation('kazama2019')}, which picks experts on the items that it scores, gives "
        f"{join_names(format_number(row['accuracy']) for row in paper)}"
        f"{f' on {paper_count}' if paper_count != item_count else ''}."
    )


def describe_leanings(view: ExperimentView) -> Iterator[str]:
    tested = [row for row in view.list_rows("leanings") if pd.notna(row["difference"])]
    for verdict in Verdict:
        if not (rows := [row for row in tested if row["verdict"] == verdict]):
            continue
        featured = [row for row in rows if row["model"] in view.featured]
        row, subject = (featured or rows)[0], join_names(row["model"] for row in rows)
        if len(rows) == len(tested) > MAX_NAMED:
            subject = f"all {len(rows)} models"
        elif len(rows) > MAX_NAMED:
            subject = f"{len(rows)} of the {len(tested)} models"
            subject += f", including {join_names(row['model'] for row in featured)}," if featured else ""
        claim = f"{subject} {'errs' if len(rows) == 1 else 'err'} more like the"
        if verdict is Verdict.UNDECIDED:
            power = describe_power(row, "items", subject=row["model"] if len(rows) > 1 else "")
            yield join_sentences(f"{_UNDECIDED} {claim} experts or the non-experts.", power)
            continue
        claim += (
            " experts than the non-experts" if verdict is Verdict.HIGHER else " non-experts than the experts"
        )
        if len(rows) == 1:
            claim += (
                f": r is {format_number(row['r_experts'])} with experts and "
                f"{format_number(row['r_non_experts'])} with non-experts, a difference of "
                f"{format_estimate(row, 'difference')}, corrected {format_p_value(row['p_holm'])}"
            )
        yield finish_sentence(claim, [rows[0]["model"]])


def list_notices(view: ExperimentView) -> Iterator[str]:
    """Yield the properties of an experiment's trials that affect how its findings are read."""
    sizes, people = view.sizes, view.people
    if sizes["repeats"]:
        yield (
            f"{format_count(sizes['repeats'], 'trial')} showed an observer an item again. "
            "Such an item counts once, with the observer's answers to it weighing equally."
        )
    if sizes["other_answers"]:
        yield (
            f"Answers that are no item's truth count as wrong: there are {sizes['other_answers']:,} "
            f"({sizes['commonest_other_answers']}). If these are codes or typos, correct them."
        )
    if sizes["unanswered"] > _MAX_UNANSWERED_FRACTION * sizes["trials"]:
        yield f"Trials without an answer count as wrong: there are {sizes['unanswered']:,}."
    if incomplete := [row for row in view.models if row["shared_items"] < people.get("items", 0)]:
        counts = format_list(f"{row['model']} has {row['shared_items']:,}" for row in incomplete)
        yield (
            f"Of the {people['items']:,} items that {view.people_name} saw, {counts}. "
            "If there should be more, check the names of items and conditions."
        )
    observers = {view.people_name: people} | {row["model"]: row for row in view.models} if people else {}
    if constant := [name for name, row in observers.items() if row["accuracy"] in (0, 1)]:
        yield (
            f"Always right, or always wrong: {format_list(constant)}. Error consistency with such an "
            "observer is 0 or undefined whatever the other does, and says nothing about likeness."
        )
    if people and people["shared_items"] < _MIN_UNBIASED_SHARED and people["pooling_weight"] < 1:
        yield (
            f"Two {view.people_name} share about {people['shared_items']:.0f} items. With n items, κ is "
            "biased downwards by a factor of about 1 − 1/n, so do not compare it with a κ on many items."
        )
    if sizes["people_in_pairs"] < sizes["people"]:
        yield f"Only pairs.csv is cut, to a random {sizes['people_in_pairs']:,} of the {view.people_name}."


def list_methods(view: ExperimentView, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the methods of the whole result that `view` is a part of."""
    result, people, sizes = view.result, view.people_name, view.result.experiments
    trials, items = (format_count(sizes[f"{noun}s"].sum(), noun) for noun in ("trial", "item"))
    yield (
        f"We analysed {trials} on {items} in {format_count(len(sizes), 'experiment')}, and counted a missing "
        "answer as wrong."
    )
    for noun in ("conditions", "observers"):
        if excluded := settings[f"excluded_{noun}"]:
            yield f"We left out these {noun}: {join_names(excluded)}."
    if models := settings["models_run"]:
        yield (
            f"We ran {join_names(models)} on the same images. Where a classifier has finer classes than the "
            "task, each class of the task gets their mean probability, as in "
            f"{format_inline_citation('geirhos2021')}."
        )
    levels = ["pairs of observers", *(["conditions"] if sizes["conditions"].max() > 1 else [])]
    levels += ["experiments"] if len(sizes) > 1 else []
    yield (
        f"Error consistency ({format_citation('geirhos2020')}) is Cohen's κ between two observers' right and "
        f"wrong answers, averaged over {', then over '.join(levels)}."
    )
    if len(result.people):
        yield f"The noise ceiling is the κ of {people} with each other, on the items that the model saw."
    if any(score.baseline_name for score in result.records.select(measure="kappa").scores):
        yield "The baseline in the charts is the highest κ of a model that gives every item one answer."
    if len(result.people) and result.people["pooling_weight"].any():
        yield (
            f"Where {people} saw different items, we pooled observed and chance disagreements over trials "
            "before dividing, for the models and the ceiling alike, in place of averaging over pairs."
        )
    if len(result.shape_bias):
        yield (
            f"Shape bias ({format_citation('geirhos2019')}) uses the images whose shape and texture are of "
            "different classes. All intervals and tests on these images allow for shared shapes and "
            "textures, by a two-way cluster-robust variance."
        )
    if len(result.group_comparisons):
        yield (
            "Two groups are compared on the items that both saw, with members and items as samples, by "
            "Banerjee's form of the t-test for unequal variances."
        )
    if len(result.similarity):
        yield (
            f"Following {format_inline_citation('kazama2019')}, the most accurate third of the {people} vote "
            "as experts and the middle third as non-experts; unlike that paper, we rank them on items other "
            "than the one scored."
        )
    yield from write_methods(settings["resamples"], settings["seed"], "items and observers")
    yield "The interval of one observer's accuracy is Wilson's."
    if len(result.comparisons):
        yield f"Accuracies are compared by McNemar's exact test ({format_citation('mcnemar1947')})."
