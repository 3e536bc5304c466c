"""Convert between records and the rows of `scorecard.csv`, `leaderboard.csv` and `changes.csv`."""

from collections.abc import Iterable, Mapping
from math import nan
from typing import Any

import pandas as pd

from dissonance.scorecards.ranking import Rankings, Subjects
from dissonance.scorecards.reference import tabulate_models
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

USER_FAMILY = "Yours"
_VERDICT_COLUMNS = {
    "against_chance": Reference.CHANCE,
    "against_baseline": Reference.BASELINE,
    "against_people": Reference.PEOPLE,
}


def tabulate_scores(records: Records, object_outlines: Mapping[str, float]) -> pd.DataFrame:
    """Build a row for each score. `object_outlines` is keyed by data set."""
    return pd.DataFrame(
        {
            "model": score.subject,
            "dataset": score.dataset,
            "measure": score.measure,
            **score.estimate._asdict(),
            "baseline": score.baseline,
            **dict(zip(("people", "people_low", "people_high"), score.people, strict=True)),
            "chance": score.chance,
            "baseline_name": score.baseline_name,
            "object_outline": object_outlines.get(score.dataset, nan),
        }
        | {name: _format_verdict(records.get_verdict(score, kind)) for name, kind in _VERDICT_COLUMNS.items()}
        for score in records.scores
    )


def _format_verdict(verdict: Verdict | None) -> str | None:
    """The columns have only "higher", "lower" and "undecided"."""
    return verdict and (Verdict.UNDECIDED if verdict is Verdict.TOO_NOISY else verdict).value


def parse_scores(table: pd.DataFrame) -> Records:
    """Invert `tabulate_scores`. The contrasts have only their verdicts."""
    records: list[Score | Contrast] = []
    rows: list[Any] = table.to_dict("records")
    for row in rows:
        key = {"measure": row["measure"], "subject": row["model"], "dataset": row["dataset"]}
        estimate, people = Interval(row["value"], row["low"], row["high"]), Interval.from_row(row, "people")
        references = {name: row[name] for name in ("chance", "baseline", "baseline_name")}
        records.append(Score(**key, estimate=estimate, people=people, **references))
        records += [
            Contrast(**key, kind=kind, verdict=Verdict(row[name]))
            for name, kind in _VERDICT_COLUMNS.items()
            if pd.notna(row[name])
        ]
    return Records.from_iterable(records)


def tabulate_ranks(scores: pd.DataFrame, rankings: Rankings, subjects: Subjects) -> pd.DataFrame:
    """Build a row for each subject of each ranking, from the user's `scores` and the known models'."""
    keys = ["model", "dataset", "measure"]
    rows = pd.DataFrame(
        [
            (name, *key, *ranks, len(ranking.names))
            for key, ranking in rankings.items()
            for name, ranks in zip(ranking.names, ranking.ranks, strict=True)
        ],
        columns=[*keys, "rank", "rank_low", "rank_high", "ranked"],
    )
    rows = rows.merge(subjects.join_known(scores)[[*keys, "value", "low", "high", "baseline", "people"]])
    known = tabulate_models()
    matches = pd.DataFrame(subjects.matches.items(), columns=["subject", "model"]).merge(known)
    models = pd.concat(
        [subjects.relabel_known(known), matches.assign(model=matches["subject"], family=USER_FAMILY)]
    )
    rows = rows.merge(models[["model", "family", "protocol", "imagenet_accuracy"]], how="left")
    return rows.fillna({"family": USER_FAMILY, "protocol": ""})


def tabulate_changes(changes: Iterable[Contrast]) -> pd.DataFrame:
    keys = ["model", "earlier_model", "dataset", "measure"]
    return pd.DataFrame(
        [
            (c.subject, c.reference, c.dataset, c.measure, *c.difference, c.p, c.p_holm, c.verdict.value)
            for c in changes
        ],
        columns=[*keys, "difference", "low", "high", "p", "p_holm", "verdict"],
    )


def nest_rows(table: pd.DataFrame) -> dict[str, Any]:
    """Index the rows by model, then data set, then measure."""
    nested: dict[str, Any] = {}
    for (model, dataset, measure), row in table.set_index(["model", "dataset", "measure"]).iterrows():
        nested.setdefault(model, {}).setdefault(dataset, {})[measure] = row.to_dict()
    return nested
