from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dissonance.lenses.concepts import measures, report
from dissonance.lenses.concepts.analysis.relations import (
    analyse_scenes,
    select_leading_concepts,
    summarize_concepts,
)
from dissonance.lenses.concepts.report import figures, text


def test_uniqueness_reproduces_the_papers_figures():
    popularity = (np.arange(16)[:, None] < [15, 12, 11, 1]) * 0.5  # Wall, floor, door, and a scene's own.
    assert measures.compute_uniqueness(popularity).tolist() == [0.0625, 0.25, 0.3125, 0.9375]


def make_random_scenes(rng, n_scenes=10, n_concepts=30):
    present = rng.random((n_scenes, n_concepts)) < np.linspace(0.1, 1, n_concepts)
    popularity = present * rng.integers(1, 11, present.shape) / 10
    return np.where(present, rng.random(present.shape), np.nan), popularity


def test_the_grids_equal_brute_force():
    rng = np.random.default_rng(0)
    (scores, popularity), accuracy = make_random_scenes(rng), rng.random(10)
    accuracy[3] = np.nan
    grids, rated = measures.compute_grid_scores(scores, popularity), ~np.isnan(accuracy)
    actual = {
        kind: measures.search_grid(grid[..., rated], accuracy[None, rated], 1).r
        for kind, grid in grids.items()
    }
    absent = (popularity == 0).sum(axis=0)
    for i, j in np.ndindex(21, 21):
        if (i + j) % 3:
            continue
        means = []
        for members in (2 * absent > i, 2 * absent <= i):  # In whole numbers, where ties are exact.
            rows = [row[members & (np.rint(20 * p) > j)] for row, p in zip(scores, popularity, strict=True)]
            means.append(np.array([row.mean() if len(row) else np.nan for row in rows]))
        for kind, x in zip(actual, (*means, (means[0] + 1 - means[1]) / 2), strict=True):
            is_valid = ~np.isnan(x + accuracy)
            expected = np.corrcoef(x[is_valid], accuracy[is_valid])[0, 1] if is_valid.sum() >= 5 else np.nan
            assert actual[kind][i, j] == pytest.approx(expected, nan_ok=True)


def test_the_permutation_test_controls_false_positives_unlike_the_uncorrected_best_cell():
    rng = np.random.default_rng(1)
    corrected, uncorrected = [], []
    for _ in range(200):
        grid = measures.compute_grid_scores(*make_random_scenes(rng))["combined"]
        best = measures.search_grid(
            grid, measures.permute_accuracies(rng.random(10), np.ones(10), 99, rng), 1
        ).best
        corrected.append(best.p <= 0.05)
        uncorrected.append(
            stats.t.sf(best.r * np.sqrt((best.scenes - 2) / (1 - best.r**2)), best.scenes - 2) <= 0.05
        )
    assert np.mean(corrected) < 0.09 and np.mean(uncorrected) > 0.4


def test_a_clustered_mean_has_students_interval_for_singletons_and_nominal_coverage_for_clusters():
    rng = np.random.default_rng(0)
    values = rng.normal(0.3, 1, 9)
    test = stats.ttest_1samp(values, 0)
    expected = (values.mean(), *test.confidence_interval(), test.pvalue)
    assert measures.estimate_clustered_mean(values, np.arange(9)) == pytest.approx(expected)
    clusters = np.repeat(np.arange(8), rng.integers(1, 20, 8))
    draws = (rng.normal(size=8)[clusters] + rng.normal(size=len(clusters)) for _ in range(600))
    assert (
        0.92 < np.mean([measures.estimate_clustered_mean(draw, clusters).p > 0.05 for draw in draws]) < 0.98
    )


def test_the_permutation_p_is_scipys_and_scenes_swap_only_with_those_of_their_size():
    rng = np.random.default_rng(0)
    x, accuracy = rng.random((2, 7))
    exact = stats.pearsonr(x, accuracy + x, method=stats.PermutationMethod()).pvalue
    actual = measures.compute_permutation_p(
        x, measures.permute_accuracies(accuracy + x, np.full(7, 6), 20_000, rng)
    )
    assert actual == pytest.approx(exact, abs=0.015)  # Three standard errors of the sampling.
    rows = measures.permute_accuracies(np.arange(5.0), np.array([2, 30, 2, 40, 10]), 50, rng)
    assert [set(column) for column in rows.T] == [{0, 2}, {1, 3}, {0, 2}, {1, 3}, {4}]


def make_synthetic_scores(helps, misleads):
    """Twelve scenes, each with a wall and an emblem of its own, whose scores follow accuracy so strongly."""
    rng = np.random.default_rng(0)
    accuracy = pd.DataFrame({"accuracy": np.linspace(0.2, 0.9, 12), "tested": 6}, list("abcdefghijkl"))
    rows = [
        (f"{scene}{i}", scene, concept, 0.3 + sign * right / 4 + rng.normal(0, 0.02))
        for scene, right in accuracy["accuracy"].items()
        for i in range(6)
        for concept, sign in {f"emblem {scene}": helps, "wall": -misleads}.items()
    ]
    scores = pd.DataFrame(rows, columns=["image", "scene", "concept", "score"])
    scores = scores.assign(
        chance=0.3, excess=scores["score"] - 0.3, maps=1, held_out=0.0, held_out_chance=0.0
    )
    return scores, analyse_scenes(scores, accuracy, seed=0)


@pytest.mark.parametrize(
    ("helps", "misleads", "roles"), [(0, 0, {""}), (1, 0, {"unique", ""}), (0, 1, {"misleading", ""})]
)
def test_only_a_group_with_evidence_has_a_role_or_is_named(helps, misleads, roles):
    scores, related = make_synthetic_scores(helps, misleads)
    table = summarize_concepts(scores, related)
    findings = " ".join(
        text._describe_roles(SimpleNamespace(best_cells=related.best_cells, by_concept=table))
    )
    assert set(table["role"]) == roles
    assert ("emblem" in findings, "wall" in findings) == (helps, misleads) and "cannot tell" in findings


def test_the_chart_and_the_table_hold_every_concept_that_beats_chance_and_mark_no_other():
    table = summarize_concepts(*make_synthetic_scores(1, 1))
    table = pd.concat([table] * 4, ignore_index=True).assign(verdict="cannot tell", role="")
    table.loc[[3, 50], "verdict"] = table.loc[[41], "held_out_verdict"] = "above chance"
    table.loc[45, "role"] = "unique"
    assert {3, 41, 45, 50} < set(report._select_concepts(table).index)
    _, *panels = figures.plot_concept_scores(select_leading_concepts(table, 25)).axes
    for axes, expected in zip(
        panels, (table["excess"][[3, 50]], table["held_out_excess"][[41]]), strict=True
    ):
        (marks,) = (marks for marks in axes.collections if marks.get_label() == "Beats chance")
        assert sorted(marks.get_offsets()[:, 0]) == sorted(expected)


def test_synthetic_unique_and_misleading_concepts_get_their_roles():
    scores, related = make_synthetic_scores(1, 1)
    best = related.best_cells.query("measure == 'excess'").set_index("kind")
    assert (best["p"] < 0.001).all() and best.loc["misleading", "r"] < -0.9 < 0.9 < best.loc["unique", "r"]
    table = summarize_concepts(scores, related).set_index("concept")
    assert table.loc["wall", ["role", "verdict", "uniqueness"]].tolist() == ["misleading", "below chance", 0]
    assert set(table.drop("wall")["role"]) == {"unique"}
