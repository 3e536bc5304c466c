"""The tables and tests of Zhang et al. (2019), as published. No finding depends on them."""

import warnings
from dataclasses import dataclass
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from dissonance.lenses.segments.measures import MEASURES


@dataclass(frozen=True)
class ScoreTables:
    means: pd.DataFrame
    anovas: pd.DataFrame


@dataclass(frozen=True)
class RecognitionTables:
    uncovered: pd.DataFrame
    coverage: pd.DataFrame
    domination: pd.DataFrame
    recognised: pd.DataFrame
    ratings: pd.DataFrame
    tests: pd.DataFrame


class Anova(NamedTuple):
    F: float
    df_between: int
    df_within: int
    p: float


def build_score_tables(scores: pd.DataFrame, difficult: pd.Series | None) -> ScoreTables:
    """Table 1, for all images and by difficulty where that is known, and its one-way ANOVAs."""
    scores, measures = scores[scores["included"]], [name for name in MEASURES if name in scores]
    splits = {"all": scores}
    if difficult is not None:
        is_difficult = scores["image"].map(difficult)
        splits |= {"easy": scores[is_difficult.eq(False)], "difficult": scores[is_difficult.eq(True)]}
    means, tests = [], []
    for split, rows in splits.items():
        groups = {model: group[measures] for model, group in rows.groupby("model")}
        means += [
            {"model": model, "split": split, "images": len(group), **group.mean()}
            for model, group in groups.items()
        ]
        tests += [
            (split, name, *compute_anova([group[name] for group in groups.values()])) for name in measures
        ]
    return ScoreTables(
        pd.DataFrame(means), pd.DataFrame(tests, columns=["split", "measure", *Anova._fields]).dropna()
    )


def compute_anova(groups: list[pd.Series]) -> Anova:
    groups = [group.dropna() for group in groups if group.notna().any()]
    between, within = len(groups) - 1, sum(map(len, groups)) - len(groups)
    with warnings.catch_warnings(action="ignore"):
        f, p = stats.f_oneway(*groups) if min(between, within) > 0 else (np.nan, np.nan)
    return Anova(float(f), max(between, 0), within, float(p))


def build_recognition_tables(cells: pd.DataFrame, selected: dict[str, dict[str, float]]) -> RecognitionTables:
    """`cells` is `ExplicitResult.cells`. `selected` counts the selected segments by ordering and image."""
    return RecognitionTables(
        build_uncovered_table(cells, selected),
        build_coverage_table(cells),
        build_domination_table(cells),
        count_recognised_images(cells),
        summarise_ratings(cells),
        run_recognition_tests(cells),
    )


def build_uncovered_table(cells: pd.DataFrame, selected: dict[str, dict[str, float]]) -> pd.DataFrame:
    """Table 2, of recognised images only."""
    selected_counts = [
        selected.get(ordering, {}).get(image, np.nan)
        for image, ordering in cells[["image", "ordering"]].to_numpy()
    ]
    return (
        cells.assign(selected=selected_counts)[cells["recognised"]]
        .groupby(["ordering", "split"], as_index=False)
        .agg(
            segments_selected=("selected", "mean"),
            uncovered_mean=("uncovered", "mean"),
            uncovered_median=("median", "mean"),
            seconds=("seconds", "mean"),
            classes=("label", "nunique"),
            images=("image", "size"),
        )
        .sort_values(["ordering", "split"], ascending=[True, False], ignore_index=True)
    )


def build_coverage_table(cells: pd.DataFrame) -> pd.DataFrame:
    """Table 3: a class is covered when five sixths of its images are recognised."""
    covered = cells.groupby(["ordering", "label"])["recognised"].mean() >= 5 / 6 - 1e-9
    is_exclusive = covered & (covered.groupby("label").transform("sum") == 1)

    def join_labels(mask: pd.Series) -> str:
        return ", ".join(mask[mask].index.get_level_values("label"))

    by_ordering = covered.groupby("ordering")
    return pd.DataFrame(
        {
            "coverage": by_ordering.mean(),
            "covered_only_here": is_exclusive.groupby("ordering").apply(join_labels),
            "covered": by_ordering.apply(join_labels),
        }
    ).reset_index()


def build_domination_table(cells: pd.DataFrame) -> pd.DataFrame:
    """Table 4: on how many easy and difficult images one ordering needs fewer segments than another."""
    means = cells.pivot(index="image", columns="ordering", values="mean")
    split = cells.groupby("image")["split"].first()
    rows = [
        (a, b, *((means[a] < means[b])[split == name].sum() for name in ("easy", "difficult")))
        for a, b in permutations(means, 2)
    ]
    return pd.DataFrame(rows, columns=["ordering", "dominates", "easy", "difficult"])


def count_recognised_images(cells: pd.DataFrame) -> pd.DataFrame:
    """Figure 3: the images recognised within each five segments."""
    recognised = cells[cells["recognised"]]
    recognised = recognised.assign(up_to=np.ceil(recognised["median"] / 5).astype(int) * 5)
    combined = pd.concat([recognised.assign(split="all"), recognised])
    return combined.groupby(["split", "ordering", "up_to"]).size().reset_index(name="images")


def summarise_ratings(cells: pd.DataFrame) -> pd.DataFrame:
    """The median rating of difficulty, and the mean entropy in bits of one image's ratings."""
    rated = cells.dropna(subset="rating").groupby("ordering", as_index=False)
    return rated.agg(median_rating=("rating", "median"), entropy=("rating_entropy", "mean"))


def run_recognition_tests(cells: pd.DataFrame) -> pd.DataFrame:
    """ANOVA and Tukey's HSD between orderings, and the t-test between easy and difficult."""
    recognised, rows = cells[cells["recognised"]], []
    easy, difficult = (
        recognised.loc[recognised["split"] == name, "uncovered"].dropna() for name in ("easy", "difficult")
    )
    with warnings.catch_warnings(action="ignore"):
        for measure in ("uncovered", "seconds"):
            for split, rows_in_split in recognised.dropna(subset=measure).groupby("split"):
                groups = {
                    name: group
                    for name, group in rows_in_split.groupby("ordering")[measure]
                    if len(group) > 1
                }
                if len(groups) < 2:
                    continue
                test, tukey = compute_anova(list(groups.values())), stats.tukey_hsd(*groups.values())
                degrees_of_freedom = f"{test.df_between}, {test.df_within}"
                rows.append(("ANOVA", measure, split, "orderings", test.F, degrees_of_freedom, test.p))
                rows += [
                    (
                        "Tukey's HSD",
                        measure,
                        split,
                        f"{a} − {b}",
                        tukey.statistic[i, j],
                        "",
                        tukey.pvalue[i, j],
                    )
                    for (i, a), (j, b) in combinations(enumerate(groups), 2)
                ]
        if min(len(easy), len(difficult)) > 1:
            t = stats.ttest_ind(difficult, easy)
            rows.append(
                ("t-test", "uncovered", "all", "difficult − easy", t.statistic, f"{t.df:.0f}", t.pvalue)
            )
    return pd.DataFrame(rows, columns=["test", "measure", "split", "between", "statistic", "df", "p"])
