"""One experiment's rows and records, as the findings, tables and figures read them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from dissonance.lenses.judgments.analysis import JudgmentTables
from dissonance.lenses.judgments.analysis.verdicts import Row
from dissonance.report.findings import Wording
from dissonance.stats.records import Records, Reference

MIN_COVERAGE = 0.9
"""A model can lead the report only if it saw this fraction of the largest item count of any model."""


@dataclass(frozen=True, eq=False)
class ExperimentView:
    result: JudgmentTables
    name: str
    people_name: str
    """Either "people" or "simulated people"."""
    featured: list[str]
    """The models that were run or given as predictions."""
    _rows: dict[str, list[Row]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name or "Trials without an experiment"

    def get_table(self, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        table = getattr(self.result, name)
        return table.loc[table["experiment"] == self.name, columns or list(table)]

    def list_rows(self, name: str, **values: str) -> list[Row]:
        if name not in self._rows:
            self._rows[name] = list(self.get_table(name).to_dict("records"))
        return [row for row in self._rows[name] if values.items() <= row.items()]

    def _sort_rows(self, name: str, **ascending: bool) -> list[Row]:
        if (table := self.get_table(name)).empty:
            return []
        return list(table.sort_values([*ascending], ascending=[*ascending.values()]).to_dict("records"))

    @cached_property
    def sizes(self) -> Row:
        return self.list_rows("experiments")[0]

    @cached_property
    def people(self) -> Row:
        """Empty if the experiment has no people."""
        return next(iter(self.list_rows("people")), {})

    @cached_property
    def models(self) -> list[Row]:
        """Sorted by descending κ, then accuracy."""
        return self._sort_rows("models", kappa=False, accuracy=False)

    @cached_property
    def scored(self) -> list[Row]:
        """The models whose κ with people is defined."""
        return [row for row in self.models if pd.notna(row["kappa"])]

    @cached_property
    def best_model(self) -> Row:
        """The model with the highest κ among those at `MIN_COVERAGE`."""
        max_items = max(row["shared_items"] for row in self.scored)
        return next(row for row in self.scored if row["shared_items"] >= MIN_COVERAGE * max_items)

    @cached_property
    def shape_bias(self) -> list[Row]:
        """People first, then the models in descending order. Empty without cue conflicts."""
        rows = self._sort_rows("shape_bias", kind=True, shape_bias=False)
        return [row for row in rows if row["kind"] != "group"]

    @property
    def has_model_only_items(self) -> bool:
        """Whether a model answered items that no person saw."""
        return bool(self.people) and any(row["items"] > row["shared_items"] for row in self.models)

    @property
    def all_records(self) -> Records:
        """All experiments' records, without the comparisons that have no corrected test."""
        records = self.result.records
        tests = (test for test in records.contrasts if test.kind is not Reference.BASELINE)
        return Records(records.scores, tuple(t for t in tests if t.reference or t.measure == "kappa"))

    @cached_property
    def records(self) -> Records:
        """This experiment's records, with a blank data set so that sentences do not repeat its name."""
        records = self.all_records.select(dataset=self.name)
        return Records.from_iterable(replace(item, dataset="") for item in records.scores + records.contrasts)

    @cached_property
    def wordings(self) -> dict[str, Wording]:
        kappa = Wording(
            measure="kappa",
            name="error consistency",
            claim=(f"shares {self.people_name}'s mistakes", f"share {self.people_name}'s mistakes"),
            item_noun="item",
            people=self.people_name,
            featured=self.featured,
        )
        return {"kappa": kappa} | {
            measure: replace(kappa, measure=measure, name=measure.replace("_", " "), is_agreement=False)
            for measure in ("accuracy", "shape_bias")
        }

    def select_models(self, limit: int) -> list[str]:
        """Name at most `limit` models, preferring the featured ones, in the order of `models`."""
        names = [row["model"] for row in self.models]
        selected = sorted(names, key=lambda name: name not in self.featured)[:limit]
        return [name for name in names if name in selected]


def select_scores(records: Records, subjects: list[str], measures: Collection[str]) -> Records:
    """Keep the defined scores of `subjects` and `measures` in that order, without the paired tests."""
    scores = [
        score
        for score in records.scores
        if score.subject in subjects and score.measure in measures and pd.notna(score.estimate.value)
    ]
    scores.sort(key=lambda score: subjects.index(score.subject))
    return Records(tuple(scores), tuple(test for test in records.contrasts if not test.reference))
