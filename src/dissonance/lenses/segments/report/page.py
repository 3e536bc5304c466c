"""The lens's reports: the main chapter, a study's further chapters, and a player's page."""

from collections.abc import Iterator

import pandas as pd

from dissonance.io.explanations import HUMAN
from dissonance.lenses.segments.analysis.lens import YOU, Further, Player, Segments
from dissonance.lenses.segments.report.choice import build_choice_report, describe_choice, is_choice_first
from dissonance.lenses.segments.report.context import describe_methods, write_notices, write_subtitle
from dissonance.lenses.segments.report.faithfulness import build_faithfulness_report
from dissonance.lenses.segments.report.fills import build_fills_report
from dissonance.lenses.segments.report.gallery import Photos, build_gallery
from dissonance.lenses.segments.report.implicit import (
    build_agreement_figure,
    build_implicit_report,
    build_pairs_report,
    build_people_report,
    summarize_people_agreement,
    summarize_source_pairs,
    write_implicit_opening,
)
from dissonance.lenses.segments.report.model_reveals import build_model_reveals_report
from dissonance.lenses.segments.report.naming import format_people, format_target
from dissonance.lenses.segments.report.reasons import build_reasons_report
from dissonance.lenses.segments.report.reveal import (
    build_explicit_report,
    summarize_recognition,
)
from dissonance.report.document import Report, Table, build_file_table
from dissonance.report.label_groups import build_label_groups_report
from dissonance.report.wording import format_count, format_estimate, format_number, join_names


def build_report(photos: Photos, lens: Segments, *, slic: bool = True) -> Report:
    """`slic` is False if the segments were supplied with the images."""
    question, answer = _write_opening(lens)
    report = Report(
        "",
        write_subtitle(lens),
        list(write_notices(lens)),
        pictures=build_gallery(photos, lens, lens.implicit, lens.between_models.by_image),
        question=question,
        answer=list(filter(None, answer))[:3],
        topics=["segments"],
        methods=list(describe_methods(lens, slic)),
    )
    parts = [build_implicit_report(lens), build_choice_report(lens)]
    if is_choice_first(lens):
        parts.reverse()
    parts += [Report("", findings=list(_describe_missing_data(lens))), build_people_report(lens.implicit)]
    if lens.explicit and lens.recognition_tables:
        parts.append(
            build_explicit_report(lens.explicit, lens.recognition_tables, lens.settings.difficult_above)
        )
    runs = lens.models.runs
    parts.append(build_pairs_report(lens.between_models.pairs, "model"))
    parts.append(build_label_groups_report({model: run.groups for model, run in runs.items() if run.groups}))
    for part in parts:
        report.extend(part)
    files = (
        ("human_values", "people's distribution over each image's segments", _tabulate_human_values(lens)),
        ("model_values", "each segment's value, with its standard error", lens.models.tabulate_values()),
        (
            "explanations",
            "each model's prediction, passes and error, by image",
            lens.models.tabulate_outcomes(),
        ),
    )
    report.tables += [
        build_file_table(name, description, data) for name, description, data in files if len(data)
    ]
    report.summary["models"] = {name: run.model_dump(exclude={"model"}) for name, run in runs.items()}
    return report


def _write_opening(lens: Segments) -> tuple[str, list[str]]:
    """Return the question, and candidate sentences for its answer in order of priority."""
    compared, models = [result for result in lens.implicit if result.n_images], list(lens.models.attributions)
    question, recognition = "", summarize_recognition(lens.explicit) if lens.explicit else ""
    answer = [recognition, *map(summarize_people_agreement, lens.implicit[:1])]
    if compared:
        subject = f"Does {models[0]}" if len(models) == 1 else "Do the models"
        question = f"{subject} look {format_target(compared[0].people)}?"
        *answer, values = write_implicit_opening(compared)
        answer = answer[:1] if is_choice_first(lens) else answer
        answer += [recognition] if lens.explicit and lens.explicit.quickest else []
        answer += [summarize_source_pairs(lens.between_sources)] if len(lens.between_sources) > 1 else []
        answer.append(values)
    elif lens.explicit:
        question = "From whose segments are images recognised soonest?"
    elif lens.implicit and lens.implicit[0].agreement:
        question = f"Do {format_people(lens.implicit[0].people)} agree on which parts of an image matter?"
    if is_choice_first(lens):
        return "Which of these models should be chosen?", [describe_choice(lens), *answer]
    return question, answer


def _describe_missing_data(lens: Segments) -> Iterator[str]:
    if not lens.implicit:
        yield (
            "There are no masks or people to compare with yet. Add object masks with dissonance import "
            "STUDY MASKS --kind mask, or collect people's selections with dissonance serve STUDY."
        )
    if lens.models.runs and not lens.models.results:
        yield (
            f"The values of {join_names(lens.models.runs)} are not for the fill that study.toml has. Repeat "
            "your dissonance explain command to add this fill, or set fill back. Nothing is lost either way."
        )
    elif not lens.models.attributions:
        yield "No model has been explained yet. Run dissonance explain STUDY --model NAME."
    if pooled := [result.people.name for result in lens.implicit if result.people.is_pooled]:
        yield f"Pooled maps ({join_names(pooled)}) do not say how well the people behind them agree."


def _tabulate_human_values(lens: Segments) -> pd.DataFrame:
    rows = []
    for people in (result.people for result in lens.implicit):
        for image, target in people.targets.items():
            geometry = lens.images[image].geometry
            areas = geometry.areas / len(geometry.areas)
            rows += [
                (people.name, image, segment, share, people.simulated, areas[segment])
                for segment, share in enumerate(target.compute_mass(geometry))
            ]
    return pd.DataFrame(rows, columns=["source", "image", "segment", "share", "simulated", "area"])


def build_further_reports(photos: Photos, lens: Segments, further: Further) -> list[Report]:
    """Build a chapter for each further analysis that has data."""
    chapters = [
        further.faithfulness and build_faithfulness_report(further.faithfulness, lens),
        further.reasons and build_reasons_report(photos, lens.images, further.reasons),
        further.reveals and build_model_reveals_report(further.reveals, lens),
        further.fills and build_fills_report(further.fills, further.main_fill),
    ]
    return [chapter for chapter in chapters if chapter]


def build_player_report(photos: Photos, player: Player) -> Report:
    people, taus = format_people(player.implicit.people), player.implicit.taus.set_index("model")
    scores = join_names(
        f"{model} scores {format_estimate(row, 'score')}" for model, row in taus.drop(YOU).iterrows()
    )
    agreements = ", and with ".join(
        f"{row['model_b']} at {format_estimate(row, 'tau')}, where chance is {format_number(row['shuffled'])}"
        for row in player.with_models.to_dict("records")
    )
    reveal, recognised = player.reveal, player.reveal.dropna(subset=YOU)
    findings = [
        f"You agree with the {people} at a weighted τ of {format_estimate(taus.loc[YOU], 'score')}; "
        f"{scores}.",
        f"Your clicks agree with {agreements}.",
        f"You recognised {len(recognised)} of {format_count(len(reveal), 'image')}.",
    ]
    if len(recognised):
        findings[-1] += (
            f" On those you needed {format_number(recognised[YOU].mean(), 1)} segments, and the {people} "
            f"{format_number(recognised[HUMAN].mean(), 1)} under the same ordering."
        )
    display = reveal.rename(columns={HUMAN: f"{people}'s ordering"})
    display[YOU] = [format_number(count, 0) if count > 0 else "missed" for count in reveal[YOU]]
    caption = f"Yours, and the median of the {people} under each ordering."
    lead = build_agreement_figure(player.implicit)
    return Report(
        "You, beside the models",
        f"{format_count(player.implicit.n_images, 'image')} selected · {len(reveal)} guessed",
        [f"The other participants are {people}, and a few images are too few to conclude much."],
        findings,
        [lead, *build_gallery(photos, player, [player.implicit], {})],
        [Table("reveal", "Segments needed", caption, reveal, display, folded=False)],
        question="Do you look where the models do?",
        answer=findings,
        lead=lead,
        topics=["segments"],
    )
