"""The report's tables, in full for CSV and condensed for the page, and its lists of disagreements."""

import re
from functools import cache

import pandas as pd
from markupsafe import Markup

from dissonance.io.images import encode_image, limit_image_size
from dissonance.lenses.judgments.analysis import MODEL_RIGHT, MODEL_WRONG, TIE_SEPARATOR
from dissonance.lenses.judgments.analysis.trials import Images
from dissonance.lenses.judgments.analysis.verdicts import Row
from dissonance.lenses.judgments.measures import MEASURES
from dissonance.lenses.judgments.report import findings, groups
from dissonance.lenses.judgments.report.view import ExperimentView
from dissonance.report.document import MAX_ROWS_SHOWN, Table, encode_data_uri, render_template
from dissonance.report.references import format_inline_citation
from dissonance.report.wording import (
    capitalize_first,
    format_count,
    format_estimate,
    format_interval,
    format_number,
    format_p_value,
    join_names,
)
from dissonance.stats.inference import HIGHER, LOWER, SIGNIFICANCE_LEVEL, UNDECIDED
from dissonance.stats.records import Reference

MAX_ITEMS_SHOWN, MAX_CLASSES_NAMED, MAX_MODELS_SHOWN, MAX_MODELS_UNFOLDED = 6, 16, 30, 5
_THUMBNAIL_SIDE = 160
_MAX_PAIRS_SHOWN = 15
_LEANINGS = {HIGHER: "experts", LOWER: "non-experts", UNDECIDED: "cannot tell"}
_UNCORRECTED = "The tests have Holm's correction; the intervals have none."


def build_tables(views: list[ExperimentView], text: str) -> list[Table]:
    """Build every table. One that is truncated for the page keeps the models that `text` names.

    The findings on experts go in the captions unless `text` has them.
    """
    experts, leanings = (
        "".join(f"{sentence} " for sentence in describe(views[0]) if len(views) == 1 and sentence not in text)
        for describe in (findings.describe_experts, findings.describe_leanings)
    )
    text += f" {leanings}"
    result, people = views[0].result, views[0].people_name
    kazama = format_inline_citation("kazama2019")
    on_page = {
        "models": (
            f"Agreement with {people}",
            f"Each model's error consistency with {people}, and its gap to the noise ceiling on the same "
            f"items. The first row is for {people} with each other. {_UNCORRECTED} "
            + " ".join(f"{measure.heading.capitalize()}: {measure.definition}" for measure in MEASURES),
            _format_models,
        ),
        "comparisons": (
            "Do two models differ?",
            "The first model's value less the second's, on the items that both saw. Accuracies are compared "
            f"by McNemar's test. {_UNCORRECTED} Of many pairs, the page shows one model's.",
            _format_comparisons,
        ),
        "shape_bias": (
            "Shape bias",
            "On the images whose shape and texture are of different classes. No preference is 0.50.",
            _format_shape_bias,
        ),
        "groups": ("Scores by group", groups.define_group_kappa(views[0]), groups.format_groups),
        "group_comparisons": (
            "Do two groups differ?",
            "The first group's value less the second's, on the items that both saw. A test needs two members "
            f"in each group, or three people for error consistency. {_UNCORRECTED}",
            groups.format_group_comparisons,
        ),
        "accuracy": (
            "Accuracy of experts, non-experts and models",
            f"{experts}This is Table 2 of {kazama}. Each row is scored on its own items. That paper chooses "
            "its experts on the items that it then scores, which inflates their accuracy. Here they are "
            "chosen on the other items.",
            _format_accuracy,
        ),
        "similarity": (
            "Correlation with experts and non-experts",
            f"{leanings}This is Table 3 of {kazama}: Pearson's r between right and wrong answers, with * "
            f"where the uncorrected p is under {SIGNIFICANCE_LEVEL}. Chance is 0. The row of the "
            "non-experts has the two groups' r with each other. The verdict tests the difference between a "
            f"model's first two values. {_UNCORRECTED} A dash means that a group or model was always right, "
            "or always wrong.",
            _format_similarity,
        ),
    }
    file_only = {
        "people": f"the accuracy of {people}, and their agreement with each other.",
        "conditions": "accuracy and κ in each condition.",
        "group_consistency": f"each model's κ with each group of {people}.",
        "leanings": "each model's r with experts less its r with non-experts.",
        "observers": "each observer's accuracy, and each person's group by the paper's procedure.",
        "items": f"each item, with the accuracy and the commonest answer of {people} and of all models.",
        "disagreements": f"for each model, the items on which it and most {people} disagree.",
        "shape_bias_by_class": "shape bias, by the class of the shape.",
        "experiments": "sizes, and what guessing would score.",
        "overall": "κ averaged over experiments.",
    }
    tables = []
    for name, (title, caption, condense) in on_page.items():
        limit = max(MAX_ROWS_SHOWN // len(views), 6)
        rows, n_rows = [], 0
        for view in views:
            all_rows = condense(view)
            experiment = {"experiment": view.name} if len(views) > 1 else {}
            rows += [experiment | row for row in _truncate_rows(view, all_rows, limit, text)]
            n_rows += len(all_rows)
        note = " The file has the rows of more models." if len(rows) < n_rows else ""
        page = pd.DataFrame(rows).fillna("")
        headers = {column: capitalize_first(column) for column in page}
        tables.append(
            Table(
                _get_file_name(name),
                title,
                caption + note,
                getattr(result, name),
                page,
                bool(rows),
                headers=headers,
            )
        )
    tables += [
        Table(_get_file_name(name), name, caption, getattr(result, name), on_page=False)
        for name, caption in file_only.items()
    ]
    caption = "every pair of observers: κ, its interval and bounds, r, and agreement on wrong answers."
    return [
        *(table for table in tables if len(table.data)),
        Table("pairs", "Pairs", caption, result.pairs, on_page=False),
    ]


def build_people_table(view: ExperimentView) -> Table:
    """The lead of a report without models."""
    rows = [
        ("Error consistency with each other", format_estimate(view.people, "kappa"), format_number(0)),
        ("Accuracy", format_estimate(view.people, "accuracy"), format_number(view.sizes["chance_accuracy"])),
    ]
    table = pd.DataFrame(rows, columns=["Measure", view.people_name.capitalize(), "Chance"])
    return Table("judgment_lead", view.people_name.capitalize(), "With 95% intervals.", table)


def _get_file_name(table: str) -> str:
    return table if table.startswith("shape_bias") else f"judgment_{table}"


def _truncate_rows(view: ExperimentView, rows: list[dict], limit: int, text: str) -> list[dict]:
    """Keep the first `limit` rows. Of the rest, drop the models that are neither featured nor in `text`."""
    names = {row["model"] for row in view.models} - {*view.featured}
    omitted = {name for name in names if not re.search(rf"(?<![\w.-]){re.escape(name)}(?![.-]?\w)", text)}
    return rows[:limit] + [
        row for row in rows[limit:] if row.get("observer", row.get("second model")) not in omitted
    ]


def _format_accuracy(view: ExperimentView) -> list[dict]:
    def format_row(observer: str, row: Row) -> dict[str, str]:
        return {
            "observer": observer,
            "items": f"{row['items']:,}",
            "accuracy": format_estimate(row, "accuracy"),
        }

    paper_rows = {row["method"]: row for row in view.list_rows("accuracy", grouping="paper")}
    rows = [
        format_row(f"vote of the {row['method']}", row)
        | {"by the paper's method": format_number(paper_rows[row["method"]]["accuracy"])}
        for row in view.list_rows("accuracy", grouping="held-out")
    ]
    if view.people:
        rows.append(format_row(f"{view.people_name}, on average", view.people))
    rows.append({"observer": "guessing", "accuracy": format_number(view.sizes["chance_accuracy"])})
    for row in sorted(view.models, key=lambda row: -row["accuracy"]):
        shared = {f"on the items that {view.people_name} saw": format_estimate(row, "shared_accuracy")}
        rows.append(format_row(row["model"], row) | (shared if view.has_model_only_items else {}))
    return rows


def _format_similarity(view: ExperimentView) -> list[dict]:
    cells: dict[tuple[str, str], dict] = {}
    for row in view.list_rows("similarity"):
        star = "*" if row["significant"] else ""
        column, text = (
            (f"with {row['group']}", format_estimate(row, "r"))
            if row["grouping"] == "held-out"
            else (f"with the paper's {row['group']}", format_number(row["r"]))
        )
        cells.setdefault((row["kind"], row["method"]), {"observer": row["method"]})[column] = text + star
    for row in view.list_rows("leanings"):
        cells["model", row["model"]]["verdict: more like"] = _LEANINGS[row["verdict"]]
    order = [*(("model", row["model"]) for row in view.models), ("human", "non-experts")]
    return [cells[key] for key in order] if cells and view.models else []


def _format_models(view: ExperimentView) -> list[dict]:
    if not view.people:
        return []

    def format_row(observer: str, row: Row) -> dict[str, str]:
        pooled = {measure.heading: format_estimate(row, measure.name) for measure in MEASURES}
        return {"observer": observer, "error consistency": format_estimate(row, "kappa"), **pooled}

    chance = {measure.heading: format_number(view.sizes[f"chance_{measure.name}"]) for measure in MEASURES}
    models = [
        format_row(row["model"], row)
        | {
            "gap to the noise ceiling": format_estimate(row, "gap"),
            "test of the gap": format_p_value(row["gap_p_holm"]),
        }
        for row in view.models
    ]
    return [
        format_row(view.people_name, view.people),
        {"observer": "chance", "error consistency": format_number(0), **chance},
        *models,
    ]


def _format_comparisons(view: ExperimentView) -> list[dict]:
    leading = view.featured or view.select_models(1)
    rows: dict[tuple[str, str], dict] = {}
    for contrast in view.records.list_contrasts(Reference.MODEL):
        contrast = contrast.orient(contrast.reference) if contrast.reference in leading else contrast
        first, second = contrast.subject, contrast.reference
        row = rows.setdefault((first, second), {"first model": first, "second model": second})
        if pd.notna(contrast.difference.value):
            text = f"{format_interval(*contrast.difference)}, {format_p_value(contrast.p_holm)}"
            row[f"difference in {view.wordings[contrast.measure].name}"] = text
    return [row for (first, _), row in rows.items() if len(rows) <= _MAX_PAIRS_SHOWN or first in leading]


def _format_shape_bias(view: ExperimentView) -> list[dict]:
    return [
        {
            "observer": view.people_name if row["kind"] == "human" else row["observer"],
            "shape bias": format_interval(row["shape_bias"], row["low"], row["high"]),
        }
        | {"answers that were neither": format_number(row["neither"])}
        for row in view.shape_bias
    ]


def render_disagreements(view: ExperimentView, images: Images) -> Markup:
    @cache
    def encode_thumbnail(condition: str, item: str) -> str:
        if (key := (view.name, condition, item)) not in images:
            return ""
        return encode_data_uri(
            encode_image(limit_image_size(images[key].read(), _THUMBNAIL_SIDE), "JPEG", quality=80),
            "image/jpeg",
        )

    table = view.get_table("disagreements")
    names = sorted((row["model"] for row in view.models), key=lambda name: name not in view.featured)
    headings = {
        MODEL_WRONG: f"wrong on {{}} that most {view.people_name} get right",
        MODEL_RIGHT: f"right on {{}} that most {view.people_name} get wrong",
    }
    models = {
        name: [
            _summarize_direction(heading, table[(table["model"] == name) & (table["direction"] == direction)])
            for direction, heading in headings.items()
        ]
        for name in names[:MAX_MODELS_SHOWN]
    }
    return render_template(
        "lenses/judgments/templates/disagreements.html",
        models=models,
        opened=view.featured or names[:1],
        listed=max(MAX_MODELS_UNFOLDED, len(view.featured)),
        others=len(names) - len(models),
        people_name=view.people_name,
        conditions=view.sizes["conditions"] > 1,
        thumbnail=encode_thumbnail,
        format_answers=_format_answers,
    )


def _format_answers(commonest: str, prefix: str = "") -> str:
    """`prefix` goes before a single commonest answer; a tie is stated as one."""
    answers = [answer or "no answer" for answer in commonest.split(TIE_SEPARATOR)]
    return f"a tie between {join_names(answers)}" if len(answers) > 1 else prefix + answers[0]


def _summarize_direction(heading: str, rows: pd.DataFrame) -> dict[str, object]:
    """Describe one model's disagreements in one direction, for the template."""
    examples, selection = rows.head(MAX_ITEMS_SHOWN), ""
    if len(rows) > len(examples):
        selection = f"Here are the {len(examples)} clearest cases."
        tied = rows["gap"] == examples["gap"].iloc[-1]
        if tied.sum() > (n_shown := tied.head(MAX_ITEMS_SHOWN).sum()):
            drawn = f"{n_shown} drawn at random from {tied.sum():,} that tie"
            including = "including " if n_shown < len(examples) else ""
            selection = f"Here are the clearest cases, {including}{drawn}."
    return {
        "heading": heading.format(format_count(len(rows), "item")),
        "classes": _format_class_counts(rows["truth"]),
        "selection": selection,
        "rows": examples.to_dict("records"),
    }


def _format_class_counts(truths: pd.Series) -> str:
    """List the item count of each class. Truncation never separates classes with equal counts."""
    sizes = truths.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    most_unnamed = sizes.iloc[MAX_CLASSES_NAMED] if len(sizes) > MAX_CLASSES_NAMED else 0
    named = [f"{name} ({size:,})" for name, size in sizes[sizes > most_unnamed].items()]
    if most_unnamed:
        named.append(
            f"{format_count(len(sizes) - len(named), 'class', 'classes')} with at most {most_unnamed:,} each"
        )
    return ", ".join(named)
