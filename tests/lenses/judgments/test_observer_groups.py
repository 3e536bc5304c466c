"""Groups of observers, the order of conditions, and where the findings on experts appear."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from simulated_trials import pivot_correctness, simulate_crowd
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.multitest import multipletests

import dissonance as dn
from dissonance.lenses.judgments.analysis.ordering import arrange_levels
from dissonance.lenses.judgments.read import read_trial_files

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two people share about", "ignore:Always right, or always wrong"
)

MEMBERS = {
    "young": ["p0", "p1", "p2", "p3", "p4"],
    "old": ["p5", "p6", "p7", "p8", "p9"],
    "single": ["p10"],
    "recipe": ["a", "b", "c"],
    "copy": ["d", "e"],
}


def add_groups(trials, header="group"):
    groups = {observer: name for name, observers in MEMBERS.items() for observer in observers}
    return trials.assign(**{header: trials["observer"].map(groups)})


@pytest.fixture(scope="module")
def result():
    trials = simulate_crowd(people=11, items=120, models=list("abcde"), skill=[-1.5] * 5 + [1.5] * 6)
    return dn.judgments(add_groups(trials, "Age"), columns={"group": "age"}, resamples=200)


def test_scores_match_scikit_learn(result):
    correct, people = pivot_correctness(result.trials), [f"p{n}" for n in range(11)]

    def compute_mean_kappa(pairs):
        return np.mean([cohen_kappa_score(correct[a], correct[b]) for a, b in pairs])

    table = result.groups.set_index("group")
    assert list(table.index) == ["young", "old", "single", "copy", "recipe"]
    assert table["accuracy"].to_dict() == pytest.approx(
        {name: correct[observers].mean(axis=None) for name, observers in MEMBERS.items()}
    )
    assert table["kappa"]["old"] == pytest.approx(compute_mean_kappa(combinations(MEMBERS["old"], 2)))
    assert table["kappa"]["recipe"] == pytest.approx(compute_mean_kappa(product("abc", people)))
    consistency = result.group_consistency.set_index(["model", "group"])["kappa"]
    assert consistency["b", "young"] == pytest.approx(compute_mean_kappa(product("b", MEMBERS["young"])))
    assert table["accuracy"].between(table["accuracy_low"], table["accuracy_high"], "neither").all()


def test_only_the_simulated_difference_is_significant_and_one_person_is_not_tested(result):
    tests = result.group_comparisons.query("measure == 'accuracy'").set_index(["group_a", "group_b"])
    assert list(tests["verdict"]) == ["lower", "undecided", "undecided", "undecided"]
    assert list(tests["p"].isna()) == [False, True, True, False]
    tested = tests.dropna(subset="p")
    assert list(tested["p_holm"]) == pytest.approx(multipletests(tested["p"], method="holm")[1])
    assert f"{result.groups['accuracy'][0]:.2f}" in result.to_latex().partition("young (n = 5)")[2]
    assert "young is below old in accuracy" in " ".join(result.findings)
    assert result.report.answer[-1].endswith("the data separate 1 of 2 pairs of groups.")


def test_interval_matches_the_t_interval_where_people_vary_more_than_items():
    trials = add_groups(simulate_crowd(people=10, items=300, skill=[-2, -1, 0, 1, 2], spread=0))
    row = dn.judgments(trials, resamples=1000).group_comparisons.iloc[0]
    accuracy = pivot_correctness(trials).mean()
    error = np.hypot(*(stats.sem(accuracy[MEMBERS[name]]) for name in ("young", "old")))
    assert row["difference_high"] - row["difference"] == pytest.approx(
        stats.t.isf(0.025, 4) * error, rel=0.06
    )


def test_groups_are_compared_only_on_shared_items():
    trials = add_groups(simulate_crowd(people=10, items=40))
    index, is_old = trials["item"].str[1:].astype(int), trials["group"] == "old"
    overlapping = dn.judgments(trials[is_old | (index < 20)], resamples=50).group_comparisons.iloc[0]
    accuracy = (trials["response"] == trials["truth"])[index < 20].groupby(trials["group"]).mean()
    assert list(overlapping[["items", "difference"]]) == pytest.approx(
        [20, accuracy["young"] - accuracy["old"]]
    )
    disjoint = dn.judgments(trials[is_old == (index < 20)], resamples=50)
    assert disjoint.group_comparisons["p"].isna().all()
    assert {t.name: t for t in disjoint.report.tables}["judgment_group_comparisons"].shown["verdict"][
        0
    ] == "not tested"


def test_childrens_files_give_the_published_shape_biases(data):
    result = dn.judgments(data / "children", columns={"group": "@file"}, resamples=50)
    biases = result.shape_bias.set_index("observer")["shape_bias"]
    assert list(biases[["4_6", "adults"]]) == pytest.approx([0.876, 0.967], abs=5e-4)
    assert list(result.groups["group"]) == ["4_6", "7_9", "10_12", "13_15", "adults"]
    assert result.group_comparisons.query("measure == 'shape_bias'")["p"].count() == 10
    assert "swag_regnety_128gf_in1k" in set(result.group_consistency["model"])


def test_group_spellings_are_unified_and_blank_rows_filled():
    groups = ["Patient", "", "patient", "Patient", "NA", "NA", "5.0", "5"]
    trials = pd.DataFrame(
        {"worker": list("aabbccdd"), "task": [1, 2] * 4, "label": 0, "truth": 0, "g": groups}
    )
    actual = read_trial_files(trials, columns={"group": "g"})["group"]
    assert list(actual) == ["Patient"] * 4 + ["", "", "5", "5"]


def test_directories_name_groups_of_files(tmp_path):
    for name, rows in add_groups(simulate_crowd(people=10)).groupby("observer"):
        (directory := tmp_path / rows["group"].iloc[0]).mkdir(exist_ok=True)
        rows.drop(columns=["observer", "group"]).to_csv(directory / f"{name}.csv", index=False)
    trials = read_trial_files(tmp_path, columns={"observer": "@file", "group": "@directory"})
    assert set(trials["observer"][trials["group"] == "old"]) == set(MEMBERS["old"])


def test_an_unnamed_group_column_that_groups_items_is_ignored():
    trials, notices = simulate_crowd().assign(group=lambda t: t["truth"]), []
    assert "group" not in read_trial_files(trials, notify=notices.append)
    assert "The column `group` is ignored" in notices[0]
    assert "group" not in read_trial_files(trials, columns={"condition": "group"})
    assert "group" not in read_trial_files(trials, columns={"group": ""})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"group": "age"}}, "group='age', but no table has that column"),
        ({"columns": {"group": "truth"}}, "'p0' has more than one `group`: 'cat', 'dog', 'fox'"),
        ({"columns": {"group": "observer"}}, "21 values; the limit is 20"),
        ({"columns": {"group": "@file"}}, "group=@file needs files"),
        ({"order": ["c0", "c7"]}, "'c7', which is not a condition or group. The trials have 'c0'"),
        ({"order": [["c0"], ["c0"]]}, "'c0' more than once"),
    ],
)
def test_invalid_groups_and_orders_are_rejected(options, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.judgments(simulate_crowd(people=21, items=3), **options)


@pytest.mark.parametrize(
    "expected",
    [
        [["-90", "-5", "0", "45", "180"]],
        [["0.05", "0.1", "10", "inf"]],
        [["c01", "c5", "c100"]],
        [["1-10-10", "2-10-10", "16-10-10"]],
        [["bw"], ["cr"]],
        [["blur_2", "blur_10"], ["control"], ["noise_low", "noise_medium", "noise_high"]],
        [
            ["few_large_low", "few_large_high"],
            ["many_small_low", "many_small_high"],
            ["highpass"],
            ["lowpass"],
        ],
    ],
)
def test_names_imply_series_and_their_order(expected):
    actual = arrange_levels(sorted(name for series in expected for name in series))
    assert sorted(actual) == sorted(expected)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text("01٣²-−_.,aInf", max_size=5), unique=True))
def test_every_name_is_arranged_once_whatever_the_input_order(names):
    series = arrange_levels(names)
    assert sorted(name for levels in series for name in levels) == sorted(names)
    assert series == arrange_levels(names[::-1])


def test_conditions_are_plotted_in_the_stated_order_with_whole_labels():
    names = ["intact", "partly hidden behind large bars", "hidden", "blur_low", "blur_high"]
    trials = simulate_crowd(conditions=5).assign(
        condition=lambda t: t["condition"].map(lambda c: names[int(c[1])])
    )
    result = dn.judgments(trials, order=names[:3], resamples=50)
    assert list(result.conditions["manipulation"]) == [1, 1, 1, 2, 2]
    axes = result.figures["judgment_conditions"].axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == names
    assert list(np.isnan(axes.lines[0].get_ydata())) == [False] * 3 + [True] + [False] * 2


def test_experts_are_among_the_findings_only_for_causality_or_on_request():
    trials = simulate_crowd(models=["m"])
    causal = trials.replace({"cat": "A causes B", "dog": "B causes A", "fox": "None of them"})
    for source, experts, expected in ((trials, False, False), (trials, True, True), (causal, False, True)):
        report = dn.judgments(source, experts=experts, resamples=50).report
        findings, captions = " ".join(report.findings), " ".join(table.caption for table in report.tables)
        for phrase in ("the experts' vote has an accuracy", "m errs more like the"):
            assert (phrase in findings, phrase in captions) == (expected, not expected)


def test_experiments_with_and_without_groups_share_a_report():
    trials = add_groups(simulate_crowd(people=7, models=list("abcde")))
    parts = {"people": trials.query("kind == 'human'"), "models": trials.query("kind == 'model'")}
    parts["ungrouped"] = trials.drop(columns="group")
    result = dn.judgments([rows.assign(experiment=name) for name, rows in parts.items()], resamples=50)
    assert result.groups["experiment"].value_counts().to_dict() == {"models": 2, "people": 2}
    assert sum("By group, accuracy runs" in finding for finding in result.findings) == 2
    assert "nan" not in " ".join(result.findings)


def test_a_study_imports_trials_that_have_groups(tmp_path):
    study = create_grid_study(tmp_path / "study")
    dn.import_data(study.path, add_groups(simulate_crowd()), name="lab")
    assert dn.judgments(study.path, resamples=50).people["people"][0] == 6
