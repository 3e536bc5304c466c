import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from scipy import stats

import dissonance as dn
from dissonance.collect.responses import read_recognitions
from dissonance.lenses.segments.analysis.explicit import (
    compute_permuted_difference,
    estimate_recognition_curve,
)


@pytest.fixture(scope="module")
def simulated_analysis(simulated_study):
    return dn.analyse_study(simulated_study)


def make_recognitions(**by_ordering):
    rows = [
        (image, ordering, n)
        for ordering, images in by_ordering.items()
        for image, counts in enumerate(images)
        for n in counts
    ]
    return pd.DataFrame(rows, columns=["image", "ordering", "segments"]).assign(participant=lambda t: t.index)


@pytest.mark.filterwarnings("ignore:.*rows with no segments count as never recognised")
def test_the_papers_worked_example():
    recognitions = make_recognitions(
        vgg=[[4, 5, 6, 10, 11]],
        inception=[[9, 10, 10, 12, None]],
        resnet=[[3, 20, 21, None, None]],
        random=[[1]],
    )
    assert dn.image_difficulty(recognitions, n_segments=50).to_dict() == {0: 6}


@pytest.mark.filterwarnings("ignore:.*rows with no segments count as never recognised")
def test_dissonance_counts_failures_as_all_segments():
    matrix = dn.explicit_dissonance(
        make_recognitions(HUMAN=[[5], [10], [7]], net=[[None], [4]]), n_segments=50
    )
    assert matrix.loc["HUMAN", "net"] == matrix.loc["net", "HUMAN"] == pytest.approx((45 + 6) / 2 / 50)
    assert matrix.loc["net", "net"] == 0


def test_curve_is_kaplan_meier():
    rng = np.random.default_rng(0)
    last, recognised = rng.integers(1, 26, 200), rng.random(200) < 0.7
    expected = stats.ecdf(stats.CensoredData.right_censored(last, ~recognised)).cdf.evaluate(range(1, 26))
    np.testing.assert_allclose(
        estimate_recognition_curve(last, recognised, np.ones((1, 200)), 25)[0], expected
    )


def test_baseline_is_what_one_ordering_scores_against_itself():
    rng = np.random.default_rng(0)
    groups, shuffles = rng.poisson(10, (600, 2, 5)), rng.random((100, 10)).argsort(axis=1)
    observed = np.abs(np.diff(np.median(groups, axis=2))).mean()
    assert np.mean([compute_permuted_difference(a, b, shuffles) for a, b in groups]) == pytest.approx(
        observed, rel=0.08
    )


def test_the_papers_tables_equal_a_literal_count(simulated_study, simulated_analysis):
    tables, counts_by_cell = simulated_analysis.tables, {}
    for row in read_recognitions(simulated_study).itertuples():
        counts_by_cell.setdefault((row.image, row.ordering), []).append(
            20 if pd.isna(row.segments) else row.segments
        )
    median = {key: np.median(counts) for key, counts in counts_by_cell.items()}
    easy = [
        i for i in simulated_study.items if min(median[i, o] for o in ("human", "aligned", "noise")) <= 10
    ]
    assert 0 < len(easy) < len(simulated_study.items)
    domination = tables["domination"].set_index(["ordering", "dominates"])
    assert domination.loc[("aligned", "human"), "easy"] == sum(
        np.mean(counts_by_cell[i, "aligned"]) < np.mean(counts_by_cell[i, "human"]) for i in easy
    )
    table_2_row = tables["segments_uncovered"].set_index(["ordering", "split"]).loc["noise", "easy"]
    assert table_2_row["uncovered_median"] == pytest.approx(
        np.mean([median[i, "noise"] for i in easy if median[i, "noise"] < 20])
    )
    by_class = pd.Series({i: median[i, "noise"] < 20 for i in simulated_study.items}).groupby(
        lambda i: simulated_study.items[i].label
    )
    assert (
        tables["class_coverage"].set_index("ordering").loc["noise", "coverage"]
        == (by_class.sum() >= 10).mean()
    )
    assert set(tables["implicit"]["split"]) == {"all", "easy", "difficult"}
    assert set(tables["recognition_tests"]["test"]) == {"ANOVA", "Tukey's HSD", "t-test"}


def test_abandoned_trials_are_not_failures():
    recognitions = make_recognitions(human=[[3, None, None]]).assign(
        outcome=["recognised", "Abandoned", "abandoned"]
    )
    assert dn.image_difficulty(recognitions, n_segments=12).tolist() == [3]


@pytest.mark.parametrize(("net", "quickest"), [([[6]] * 3, "human"), ([[]] * 6 + [[6]], None)])
@pytest.mark.filterwarnings("ignore:New orderings")
def test_orderings_are_ranked_on_the_images_they_share(tmp_path, net, quickest):
    study = create_grid_study(tmp_path / "s", ["kite"], per_class=7)
    rows = make_recognitions(human=[[2]] * 3 + [[12]] * 3, net=net)
    dn.import_data(study, rows.assign(image="kite-" + rows["image"].astype(str)))
    assert dn.analyse_study(study).report.summary["explicit"]["quickest"] == quickest


@pytest.mark.filterwarnings("ignore:New orderings")
def test_a_tie_has_no_soonest_ordering(tmp_path):
    study = create_grid_study(tmp_path / "s", ["kite"], per_class=4)
    rows = make_recognitions(human=[[2, 3], [5, 6], [4, 4], [7, 9]], net=[[5, 6], [2, 3], [7, 9], [4, 4]])
    dn.import_data(study, rows.assign(image="kite-" + rows["image"].astype(str)))
    analysis = dn.analyse_study(study)
    assert analysis.report.summary["explicit"]["quickest"] is None
    assert "soonest" not in " ".join(analysis.findings)
    assert "too few data to tell under which ordering" in " ".join(analysis.findings)


def test_the_excess_interval_is_about_as_wide_as_the_dissonance_interval(simulated_analysis):
    pairs = simulated_analysis.segments.explicit.dissonance
    excess, size = (pairs[f"{name}_high"] - pairs[name] for name in ("excess", "dissonance"))
    assert (excess < 1.3 * size).all()
