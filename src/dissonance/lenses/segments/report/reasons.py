"""The chapter on where models look when they are right and when they are wrong."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pandas as pd
from markupsafe import Markup

from dissonance.lenses.segments.analysis.inputs import Images
from dissonance.lenses.segments.analysis.reasons import (
    ALL,
    DENSITY_RATIO,
    MIN_IMAGE_COUNT,
    RIGHT,
    RIGHT_BUT_ELSEWHERE,
    TAU_BY_OUTCOME,
    WRONG_ANSWER,
    WRONG_BUT_THERE,
    WRONG_LABEL,
    Reasons,
)
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL, read_contrast
from dissonance.lenses.segments.report.gallery import Photos, compute_excess, draw_heat_map, encode_thumbnail
from dissonance.lenses.segments.report.naming import format_people, format_source, format_target
from dissonance.report.document import Panel, Report, Table, build_file_table, render_template
from dissonance.report.findings import MAX_NAMED, POSITIONS, Wording, describe_contrast, finish_sentence
from dissonance.report.latex import ScoreTable
from dissonance.report.scores import build_score_figure
from dissonance.report.wording import (
    format_count,
    format_estimate,
    format_estimates,
    format_number,
    join_names,
)
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Records

_GROUPS = {RIGHT: "Right", WRONG_ANSWER: "Wrong: its answer", WRONG_LABEL: "Wrong: the true label"}
_CASES = {
    "wrong_looked_there": (
        WRONG_BUT_THERE,
        "Wrong, though it looked",
        "The model relied on the right part of the photo, and took it for something else.",
    ),
    "right_looked_elsewhere": (
        RIGHT_BUT_ELSEWHERE,
        "Right, though it did not look",
        "The model may rely on context or on a shortcut, such as a background or a watermark.",
    ),
}
"""By panel name: the case, its title and its meaning."""
_MAX_CARDS, _EXPANDED_MODEL_COUNT = 3, 2
_WORDING = Wording(measure=TAU_BY_OUTCOME, name="weighted τ", subject_noun="images")


def build_reasons_report(photos: Photos, images: Images, reasons: Reasons) -> Report:
    models, groups, target = (
        list(reasons.decisions),
        set(reasons.groups["group"]),
        format_target(reasons.people),
    )
    note = f"Agreement is with {format_source(reasons.people)}."
    if WRONG_ANSWER in groups:
        note += " Where a model is wrong, its answer and the true label have a row each."
    elif WRONG_LABEL in groups:
        note += " Where a model is wrong, the true label is scored."
    # The chart has a row for each group, and a panel for each model.
    records = Records.from_iterable(
        replace(record, subject=_GROUPS[record.dataset], dataset=record.subject)
        for record in reasons.records.scores + reasons.records.contrasts
        if record.dataset != ALL
    )
    lead = build_score_figure("reasons", "Agreement on right and wrong images", records, [_WORDING], note)
    subject = f"Is {models[0]}" if len(models) == 1 else "Are the models"
    report = Report(
        "",
        question=f"{subject} wrong for the right reasons?",
        answer=list(filter(None, _write_answer(reasons))),
        lead=lead,
        findings=[" ".join(_describe_model(reasons, model)) for model in models],
        pictures=[lead],
        score_tables=[ScoreTable("reasons", lead.title, records, [_WORDING], note)],
        tables=list(_build_tables(reasons)),
        topics=["segments"],
        methods=[
            "Agreement was also averaged over each model's right and wrong images apart.",
            f"A wrong answer counts as looking {target} if its positive values were at least "
            f"{DENSITY_RATIO} times as dense on people's set as off it, its τ exceeded that image's shuffled "
            "baseline, and the model was above chance. A right answer counts as looking elsewhere if they "
            f"lay mostly off the set, and were either {DENSITY_RATIO} times as dense there, or denser and "
            "with a negative τ.",
        ],
    )
    for name, (case, title, meaning) in _CASES.items():
        caption = (
            f"{meaning} The deeper the green, the more a segment counts. An image is here because of how "
            "much of the model's evidence lies on people's set, and is not tested by itself."
        )
        if (reasons.by_image["case"] == case).any():
            render = partial(_render_cases, photos, images, reasons, case)
            report.pictures.append(Panel(name, f"{title} {target}", caption, render))
    report.summary["reasons"] = {
        model: {
            name: reasons.select_cases(case, model)["image"].tolist() for name, (case, *_) in _CASES.items()
        }
        for model in models
    }
    return report


def _write_answer(reasons: Reasons) -> list[str]:
    rows, target, people = reasons.by_image, format_target(reasons.people), format_people(reasons.people)
    if not reasons.people_agree:
        return [f"The data cannot tell, because {people} are not shown to agree on where to look."]
    wrong, right, shortcuts = rows[~rows["correct"] & rows["tau_answer"].notna()], rows[rows["correct"]], ""
    if (right["case"] != "").any():
        shortcuts = f"{_count_cases(right, 'right', 'looked elsewhere')}, which can be a sign of a shortcut."
    if rows["correct"].all():
        first = f"There are no wrong answers on these {format_count(rows['image'].nunique(), 'image')}."
        return [first, shortcuts or "No right answer is shown to come from looking elsewhere."]
    if wrong.empty:
        first = (
            "Only the true labels have been explained, not the wrong answers. To add them, set wrong_answers "
            "= true under [explain] in study.toml, and repeat your dissonance explain command."
        )
    elif (wrong["case"] == "").all():
        first = f"No wrong answer, out of {len(wrong):,}, is shown to come from looking {target}."
    else:
        first = f"{_count_cases(wrong, 'wrong', f'looked {target}')}."
    # Each model's first test is of its answers, unless only the labels have been explained.
    tests = reasons.differences.drop_duplicates("model")
    differences = ", and ".join(
        f"{join_names(models)} {'agrees' if len(models) == 1 else 'agree'} with {people} "
        f"{relation} when wrong"
        for verdict, relation in ((Verdict.HIGHER, "less"), (Verdict.LOWER, "more"))
        if (models := tests.loc[tests["verdict"] == verdict, "model"].tolist())
    )
    return [first, shortcuts, differences and f"On average, {differences}."]


def _count_cases(rows: pd.DataFrame, outcome: str, predicate: str) -> str:
    """For example "a looked elsewhere for 2 of its 57 right answers, and b for 0 of 62"."""
    counts = (rows["case"] != "").groupby(rows["model"]).agg(["sum", "size"])
    if len(counts) >= MAX_NAMED:
        return f"The models {predicate} for {counts['sum'].sum():,} of their {len(rows):,} {outcome} answers"
    (model, count, total), *others = counts.sort_values("sum", ascending=False, kind="stable").itertuples()
    first = f"{model} {predicate} for {count:,} of its {format_count(total, f'{outcome} answer')}"
    return ", and ".join([first, *(f"{model} for {count:,} of {total:,}" for model, count, total in others)])


def _describe_model(reasons: Reasons, model: str) -> Iterator[str]:
    groups = reasons.groups[reasons.groups["model"] == model].set_index("group").to_dict("index")
    parts = [
        f"{format_estimate(groups[group], 'tau')}{scope} {format_count(groups[group]['images'], noun)}"
        for group, scope, noun in (
            (RIGHT, " on", "right image"),
            (WRONG_ANSWER, " for its answer on", "wrong image"),
            (WRONG_LABEL, " for the true label on", "wrong image"),
        )
        if group in groups
    ]
    yield f"For {model}, against {format_source(reasons.people)}, weighted τ is {join_names(parts)}."
    for test in reasons.differences[reasons.differences["model"] == model].head(1).to_dict("records"):
        if min(test["right"], test["wrong"]) < MIN_IMAGE_COUNT:
            yield f"It takes {MIN_IMAGE_COUNT} right and {MIN_IMAGE_COUNT} wrong images to compare the two."
        else:
            contrast = read_contrast(test | {"a": f"{model} when right", "b": "itself when wrong"}, "tau", "")
            wording = replace(
                _WORDING, item_noun="wrong image" if test["wrong"] <= test["right"] else "right image"
            )
            yield finish_sentence(describe_contrast(contrast, contrast.reference, wording), [model])
    wrong_count, right_count = (len(reasons.select_cases(case, model)) for case, *_ in _CASES.values())
    if wrong_count or right_count:
        yield (
            f"It is wrong though it looked {format_target(reasons.people)} on "
            f"{format_count(wrong_count, 'image')}, and right though it did not on {right_count:,}."
        )


def _build_tables(reasons: Reasons) -> Iterator[Table]:
    groups = reasons.groups[reasons.groups["group"] != ALL]
    columns = {
        "Model": groups["model"],
        "Explanations": groups["group"].map(_GROUPS),
        "Images": groups["images"],
        "Weighted τ": format_estimates(groups, "tau"),
        "Chance (shuffled)": groups["shuffled"],
        "Against chance": [POSITIONS.get(verdict, CANNOT_TELL) for verdict in groups["verdict"]],
    }
    caption = (
        "Each model is scored on all its own images, so these values can differ from the main comparison's. "
        "Verdicts have Holm's correction; intervals are uncorrected."
    )
    yield Table(
        "reasons", "Agreement on right and wrong images", caption, reasons.groups, pd.DataFrame(columns)
    )
    if len(reasons.differences):
        description = "agreement on right images minus that on wrong ones"
        yield build_file_table("reasons_differences", description, reasons.differences)
    description = "where each model looked on each image, right or wrong"
    yield build_file_table("reasons_by_image", description, reasons.by_image)
    if values := [
        (model, image, decision.prediction, segment, value, error)
        for model, by_image in reasons.decisions.items()
        for image, decision in by_image.items()
        if (answer := decision.wrong_answer) and answer.errors is not None
        for segment, (value, error) in enumerate(zip(answer.values, answer.errors, strict=True))
    ]:
        data = pd.DataFrame(values, columns=["model", "image", "prediction", "segment", "value", "error"])
        yield build_file_table("answer_values", "each segment's value for a model's wrong answer", data)


def _render_cases(photos: Photos, images: Images, reasons: Reasons, case: str) -> Markup:
    models = [
        {
            "name": model,
            "count": f"the {_MAX_CARDS} clearest of " * (len(rows) > _MAX_CARDS)
            + format_count(len(rows), "image"),
            "cards": [_build_card(photos, images, reasons, row) for row in rows[:_MAX_CARDS]],
        }
        for model in reasons.decisions
        if (rows := reasons.select_cases(case, model).to_dict("records"))
    ]
    return render_template(
        "lenses/segments/templates/cases.html", models=models, opened=_EXPANDED_MODEL_COUNT
    )


def _build_card(photos: Photos, images: Images, reasons: Reasons, row: dict) -> dict[str, object]:
    image = row["image"]
    pixels, segments, target = photos.image(image), photos.segments(image), reasons.people.targets[image]
    decision, maps = reasons.decisions[row["model"]][image], []
    for name, attribution, tau in (
        (decision.prediction, decision.wrong_answer, row["tau_answer"]),
        (row["label"], decision.label, row["tau_label"]),
    ):
        if attribution:
            values = attribution.get_ranked_values(images[image].geometry, target.per_pixel)
            maps.append((f"Model, for “{name}”: τ {format_number(tau)}", values))
    maps.insert(0, (format_people(reasons.people).capitalize(), compute_excess(target)))
    tiles = [("Photo", pixels), *((name, draw_heat_map(pixels, segments, values)) for name, values in maps)]
    return {
        "title": row["label"] if decision.correct else f"{row['label']}, taken for {decision.prediction}",
        "image": image,
        "note": f"{row['share']:.0%} of the evidence for its answer lies on people's set, which covers "
        f"{row['area']:.0%} of the photo.",
        "tiles": [{"name": name, "uri": encode_thumbnail(tile)} for name, tile in tiles],
    }
