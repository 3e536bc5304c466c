"""The concepts report's opening, notices, findings and methods."""

from collections.abc import Iterator

import pandas as pd

from dissonance.errors import format_list
from dissonance.lenses.concepts.analysis import ConceptTables
from dissonance.lenses.concepts.analysis.held_out import FOLDS
from dissonance.lenses.concepts.analysis.plan import CHANCE_IMAGES
from dissonance.lenses.concepts.analysis.relations import (
    ACCURACY_WORDS,
    MIN_IMAGES,
    PERMUTATIONS,
    parse_verdict,
)
from dissonance.lenses.concepts.measures import MIN_SCENES, SMOOTHING
from dissonance.report.findings import (
    Wording,
    describe_contrast,
    finish_sentence,
    write_findings,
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
from dissonance.stats.inference import SIGNIFICANCE_LEVEL, Verdict
from dissonance.stats.records import Contrast, Records

MAX_NAMED = 8
"""The maximum number of concepts that one finding names."""
ACCURACY_SOURCES = {
    "predictions": "the predictions table",
    "model": "the model's own top class, since its classes name the scenes",
    "probe": "a cross-validated linear probe on the model's frozen features, since it has no classes that "
    "name the scenes",
}

XIE = format_inline_citation("xie2017")
_MAX_NAMED_IN_OPENING = 5
_PROJECTIONS = {
    "deconvolution": ("deconvolution", "zeiler2014"),
    "activation": ("upsampling its activation", "bau2017"),
}
_MEASURE_NAMES = {
    "overlap": "overlap score",
    "held_out_overlap": "held-out overlap score",
    "untrained_overlap": "overlap score with random weights",
    "excess": "excess over chance",
}
WORDINGS = {
    measure: Wording(measure=measure, name=name, digits=3, subject_noun="layer")
    for measure, name in _MEASURE_NAMES.items()
}
CONCEPT_MEASURES = {"concept_overlap": "excess over chance", "concept_held_out_overlap": "held-out excess"}
_CORRELATES = {
    "excess": "its concepts are covered further above chance",
    "excess_slope": "its frequent concepts stand out from its rare ones",
    "combined": "its own concepts are covered better than widespread ones",
}
_DATASET_REFERENCES = {"ADE20K": "zhou2017", "SceneParse150": "zhou2017", "COCO": "lin2014"}
"""The paper of a data set, by the first word of its layout's name."""


def write_answer(result: ConceptTables) -> list[str]:
    """Write a sentence each on the overlap score, on single concepts and on accuracy."""
    return [_summarize_overlap(result), _summarize_concepts(result.records), _summarize_accuracy(result)]


def _list_tests(records: Records, measure: str) -> list[Contrast]:
    return list(records.select(measure=measure).contrasts)


def _rank_above_chance(tests: list[Contrast]) -> list[Contrast]:
    return sorted(
        (test for test in tests if test.verdict is Verdict.HIGHER), key=lambda test: -test.difference.value
    )


def _format_names(names: list[str]) -> str:
    return (
        join_names(names)
        if len(names) <= _MAX_NAMED_IN_OPENING
        else format_list(names, _MAX_NAMED_IN_OPENING - 1)
    )


def _summarize_overlap(result: ConceptTables) -> str:
    layer = result.settings.layer
    if not _list_tests(result.records, "overlap"):
        return f"The data cannot tell what the maps of {layer} represent: that takes two images of a scene."
    claim = ("matches objects", "match objects")
    wording = Wording(measure="overlap", name="overlap score", claim=claim, digits=3)
    verdict, values = write_opening(result.records, wording)
    return f"{verdict[:-1]}: {values[0].lower()}{values[1:]}"


def _summarize_concepts(records: Records) -> str:
    in_search, held_out = (_list_tests(records, measure) for measure in CONCEPT_MEASURES)
    if not in_search:
        return f"No concept has the {MIN_IMAGES} images that it takes to judge it on its own."
    among = f"the {format_count(len(in_search), 'concept')} with enough images"
    names = [test.subject for test in _rank_above_chance(in_search)]
    held_out_only = [test.subject for test in _rank_above_chance(held_out) if test.subject not in names]
    if not names and not held_out_only:
        return f"Taken one at a time, none of {among} can be shown to beat chance."
    subset = f"{len(held_out_only):,} of them " if names else ""
    qualifier = f", {subset}only with maps chosen on other images" if held_out_only else ""
    names += held_out_only
    return f"Of {among}, {len(names):,} can be shown to beat chance{qualifier}: {_format_names(names)}."


def _summarize_accuracy(result: ConceptTables) -> str:
    tests, question = (
        _list_tests(result.records, "correlation"),
        "whether this helps the model to classify scenes",
    )
    if not tests:
        return f"It takes {MIN_SCENES} scenes that differ in accuracy to tell {question}."
    for test in tests:
        if test.verdict is not Verdict.UNDECIDED:
            return f"A scene is classified {ACCURACY_WORDS[test.verdict]} when {_CORRELATES[test.subject]}."
    return f"These {result.by_scene['accuracy'].count()} scenes cannot tell {question}."


def list_notices(result: ConceptTables) -> list[str]:
    scores, scenes, messages = result.scores, result.by_scene, list(result.input_notices)
    if result.unlabelled:
        messages.append(
            f"Left out, with no labelled object large enough to score: {format_list(result.unlabelled)}."
        )
    if result.too_small:
        objects = format_list((f"{concept} in {image}" for image, concept in result.too_small), 3)
        messages.append(f"Left out, as too small to keep a pixel at the model's input size: {objects}.")
    if len(scenes) and (sceneless := scores["image"][scores["scene"] == ""].unique().tolist()):
        messages.append(
            f"Scored, but left out of the analyses of scenes, having none: {format_list(sceneless)}."
        )
    if result.accuracy_source and (unknown := scenes["scene"][scenes["accuracy"].isna()].tolist()):
        messages.append(
            f"These scenes have no accuracy, and are left out of correlations: {format_list(unknown)}."
        )
    if incomplete := scenes["scene"][(scenes["tested"] < scenes["images"]).fillna(False)].tolist():
        messages.append(f"The predictions leave out some images of these scenes: {format_list(incomplete)}.")
    if len(scenes) > 1 and (singletons := scenes["scene"][scenes["images"] == 1].tolist()):
        messages.append(
            f"These scenes have only one image: {format_list(singletons)}. Chance is measured on a scene's "
            "other images, so such images stand in for one another. A single one has no chance score."
        )
    return messages


def list_findings(result: ConceptTables) -> list[str]:
    findings = [
        *_describe_controls(result),
        _describe_concepts(result.records, "overlap", "with maps chosen in each image"),
    ]
    if _list_tests(result.records, "concept_overlap"):
        findings.append(_describe_concepts(result.records, "held_out_overlap", "on held-out images"))
    return [*findings, *_describe_accuracy(result), _describe_method(result)]


def _describe_controls(result: ConceptTables) -> list[str]:
    records, search = result.records, result.controls.iloc[0]
    overlap, held_out, untrained, _ = (
        " ".join(write_findings(records, wording)) for wording in WORDINGS.values()
    )
    if pd.isna(search["chance"]):
        return [f"{overlap} Chance needs two images of a scene, so this cannot tell what the maps represent."]
    is_above_chance = parse_verdict(search["verdict"]) is Verdict.HIGHER
    share = (
        f"Chance accounts for {search['chance_share']:.0%} of the score: the same search gets that far with "
        "the maps of other images."
    )
    if result.controls["images"][1] < MIN_IMAGES:
        held_out = "Too few images share a concept to tell whether a concept's maps carry over to new images."
    findings = [overlap, *([share] if is_above_chance else []), held_out]
    if gains := _list_tests(records, "excess"):
        gain = describe_contrast(gains[0], gains[0].reference, WORDINGS["excess"])
        findings += [untrained, finish_sentence(gain)]
    elif is_above_chance:
        findings.append(
            "An untrained network can beat chance too, since colours and edges outline objects. "
            "Add --random-weights to see how much of the excess was learned."
        )
    return findings


def _describe_concepts(records: Records, measure: str, condition: str) -> str:
    """Name the concepts that beat chance; if there are none, state the most frequent concept's test."""
    if not (tests := _list_tests(records, f"concept_{measure}")):
        return f"No concept has the {MIN_IMAGES} images that it takes to judge it on its own, {condition}."
    among = f"the {format_count(len(tests), 'concept')} with at least {MIN_IMAGES} images"
    if not (above := _rank_above_chance(tests)):
        test = describe_contrast(tests[0], "chance", WORDINGS[measure])
        return f"None of {among} can be shown to beat chance {condition}. For the most frequent one, {test}."
    excesses = format_list(
        (f"{test.subject} by {format_interval(*test.difference, 3)}" for test in above), MAX_NAMED
    )
    undecided_count = sum(test.verdict is Verdict.UNDECIDED for test in tests)
    return join_sentences(
        f"Of {among}, {len(above):,} can be shown to beat chance {condition}: {excesses}.",
        f"For {format_count(undecided_count, 'other')} the data cannot tell." if undecided_count else "",
        "The verdicts are corrected for the number of concepts; the intervals are not.",
    )


def _describe_accuracy(result: ConceptTables) -> list[str]:
    scenes, question = result.by_scene, "whether recognising concepts helps the model's decisions"
    accuracy = scenes["accuracy"].dropna()
    if scenes.empty:
        return [
            f"The images have no scenes, so they cannot tell {question}. Give a table of scenes to find out."
        ]
    if len(accuracy) < MIN_SCENES:
        return [
            f"It takes the accuracy of {MIN_SCENES} scenes to tell {question}; these data give "
            f"{len(accuracy)}."
        ]
    source = ACCURACY_SOURCES[str(result.accuracy_source)]
    if accuracy.nunique() == 1:
        return [
            f"Every scene's accuracy is {accuracy.iloc[0]:.0%}, so the data cannot tell {question}. It comes "
            f"from {source}."
        ]
    correlations = result.correlations.set_index("measure")
    return [
        *_describe_roles(result),
        _describe_correlation(correlations, "", "scenes whose concepts are covered further above chance"),
        _describe_correlation(
            correlations, "_slope", "scenes whose frequent concepts stand out more from their rare ones"
        ),
        f"Accuracy runs from {accuracy.min():.0%} to {accuracy.max():.0%} over {len(accuracy)} scenes. It "
        f"comes from {source}. The tests against it are by permutation and corrected for their number; the "
        "intervals are not corrected. A correlation shows no cause.",
    ]


def _describe_correlation(correlations: pd.DataFrame, suffix: str, scenes: str) -> str:
    row, plain = correlations.loc[f"excess{suffix}"], correlations.loc[f"score{suffix}"]
    if pd.isna(row["r"]):
        return f"Too few scenes differ to tell whether {scenes} are classified better."
    if parse_verdict(row["verdict"]) is Verdict.UNDECIDED:
        claim = f"These {row['scenes']:,} scenes cannot tell whether {scenes} are classified better"
    else:
        claim = f"{scenes.capitalize()} are classified {row['verdict']}"
    return join_sentences(
        f"{claim}: r = {format_estimate(row, 'r')}, {format_p_value(row['corrected_p'])}.",
        describe_power(row, "scenes", effect="a correlation"),
        f"On the score of {XIE}, which ignores chance, r = {format_estimate(plain, 'r')}.",
    )


def _describe_roles(result: ConceptTables) -> list[str]:
    best = result.best_cells.set_index(["measure", "kind"]).loc["excess", "combined"]
    question = "whether concepts unique to a few scenes help, or widespread ones mislead"
    if pd.isna(best["r"]):
        return [
            f"There is too little data to tell {question}: no pair of thresholds leaves {MIN_SCENES} scenes "
            "with both kinds."
        ]
    cell = (
        f"the best thresholds, α = {best['alpha']:.2f} for uniqueness and β = {best['beta']:.2f} for "
        f"popularity, give r = {format_number(best['r'])} with accuracy over {best['scenes']:.0f} scenes; "
        f"allowing for the search, {format_p_value(best['corrected_p'])}"
    )
    if parse_verdict(best["verdict"]) is Verdict.UNDECIDED:
        return [f"The data cannot tell {question}: {cell}."]
    findings = [
        "Scenes are classified better where concepts unique to a few scenes are covered further above chance "
        f"than widespread ones: {cell}."
    ]
    for role, group, effect in (("unique", "unique", "help"), ("misleading", "widespread", "mislead")):
        members = result.by_concept["concept"][result.by_concept["role"] == role]
        if members.empty:
            findings.append(f"The data cannot tell whether the {group} concepts {effect} on their own.")
        else:
            findings.append(
                f"As a group, the {group} concepts seem to {effect}; this tests no single one of them. The "
                f"most frequent first, they are {format_list(members, MAX_NAMED)}."
            )
    return findings


def _describe_method(result: ConceptTables) -> str:
    settings = result.settings
    combination = f"The chosen maps' active pixels were joined; {XIE} sum the maps first."
    if settings.combine == "sum":
        combination = f"Active pixels were found in the sum of the chosen maps, as in {XIE}."
    return (
        f"Each map was taken to the pixels by {_PROJECTIONS[settings.method][0]}. For a mask, the search "
        f"chose {result.mean_maps:.1f} of the {settings.layer_shape[0]:,} maps on average. {combination}"
    )


def iter_methods(result: ConceptTables) -> Iterator[str]:
    settings, scores = result.settings, result.scores
    source = _DATASET_REFERENCES.get(settings.layout.split()[0])
    sample = f", at most {settings.per_scene} from each scene" if settings.per_scene else ""
    yield (
        f"Following {XIE}, we compared the {settings.layer_shape[0]:,} feature maps of {settings.model}'s "
        f"{settings.layer} with {format_count(len(scores), 'object mask')} in "
        f"{format_count(scores['image'].nunique(), 'image')} from {settings.dataset}{sample}, laid out as "
        f"{settings.layout}{f' ({format_citation(source)})' if source else ''}."
    )
    projection, reference = _PROJECTIONS[settings.method]
    yield (
        f"Each map was taken to the pixels by {projection} ({format_citation(reference)}); a pixel is active "
        f"if, averaged over {SMOOTHING} × {SMOOTHING} pixels, it is above {settings.threshold:g} of the peak."
    )
    combinations = {"union": "the union of their active pixels", "sum": "the active pixels of their sum"}
    yield (
        "For each mask, maps were added one at a time while the Jaccard index of the mask and "
        f"{combinations[settings.combine]} rose by more than {settings.delta:g}."
    )
    yield (
        f"Chance is the same search on the maps of up to {CHANCE_IMAGES} other images of the scene, and "
        f"held-out maps were chosen on other images of the concept, in {FOLDS} folds (seed {settings.seed})."
    )
    if settings.random_weights:
        yield "The search was repeated on the same architecture with random weights."
    yield (
        f"The 95% intervals use a jackknife over images. Concepts with at least {MIN_IMAGES} images were "
        f"tested at {SIGNIFICANCE_LEVEL}, corrected for their number ({format_citation('holm1979')})."
    )
    if result.accuracy_source and result.correlations["r"].notna().any():
        yield (
            f"Each scene's accuracy comes from {ACCURACY_SOURCES[result.accuracy_source]}; its correlations "
            f"with the excess were tested on {PERMUTATIONS:,} permutations, and corrected together."
        )
