import json
import re
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import pandas as pd
import pytest
from builders import create_grid_study
from simulated_trials import simulate_crowd

import dissonance as dn
from dissonance.lenses.judgments import report as report_module
from dissonance.lenses.judgments.report import tables
from dissonance.report.document import render_report
from dissonance.study.imported import store_import
from dissonance.workflows.judgments import analyse_study_trials

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two (simulated )?people share about",
    "ignore:Trials without an answer count",
    "ignore:Always right, or always wrong",
    "ignore:(Observers|Conditions) left out",
)


@pytest.mark.filterwarnings("ignore:These files are not read")
def test_published_values_are_reproduced_through_the_command(data, run, tmp_path, monkeypatch):
    # Drawing dominates the run time, so each experiment gets only its first figure.
    build_pictures = report_module._build_experiment_pictures
    monkeypatch.setattr(report_module, "_build_experiment_pictures", lambda *a: islice(build_pictures(*a), 1))
    expected = json.loads((data / "trials" / "expected.json").read_text(encoding="utf-8"))
    excluded = [
        f"--exclude-condition={name}:{c}" for name in expected for c in expected[name]["excluded_conditions"]
    ]
    run("judgments", data / "trials", *excluded, "--resamples", 50, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text(encoding="utf-8"))["judgments"]
    pairs = pd.read_csv(tmp_path / "pairs.csv")
    pairs = pairs[(pairs["observer_a"] == "resnet50") & pairs["observer_b"].str.startswith("subject")]
    for name, published in expected.items():
        assert summary[name]["human_human_kappa"] == pytest.approx(published["human_human_kappa"], abs=1e-5)
    for name, rows in pairs.groupby("experiment"):
        for actual in (rows["kappa"].mean(), summary[name]["models"]["resnet50"]["kappa"]):
            assert actual == pytest.approx(expected[name]["resnet50_human_kappa"], abs=1e-5)
    assert set(pairs["experiment"]) == {"edge", "silhouette"}
    assert (tmp_path / "figures" / "judgment_models_edge.svg").is_file()


DEGENERATE_INPUTS = {
    "machines only": simulate_crowd(people=1, models=["a", "b"]).query("kind == 'model'"),
    "one trial": simulate_crowd().head(1),
    "one person and a model": simulate_crowd(people=1, models=["a"]),
    "nobody errs": simulate_crowd(models=["a", "b"], ease=50),
    "nobody answers": simulate_crowd(models=["a"]).assign(response=""),
    "nothing shared": simulate_crowd(people=3, models=["a"]).assign(
        item=lambda t: t["item"] + t["observer"].replace("a", "p0")
    ),
    "one item": simulate_crowd(items=1, models=["a"]),
    "unlike experiments": pd.concat(
        [
            simulate_crowd(people=1, models=["a"]).query("kind == 'model'").assign(experiment="w"),
            simulate_crowd(people=3).assign(experiment="x"),
            simulate_crowd(people=3, models=["a"]).assign(experiment="y"),
        ]
    ),
}


@pytest.mark.filterwarnings("error", "ignore::dissonance.errors.DissonanceWarning")
@pytest.mark.parametrize("name", DEGENERATE_INPUTS)
def test_degenerate_input_gives_findings_without_missing_values(name):
    report = dn.judgments(DEGENERATE_INPUTS[name], allow_other_answers=True, resamples=50).report
    assert report.findings and 1 <= len(report.answer) <= 3
    assert not re.search(r"nan|None|–|\bp not\b", " ".join(report.answer + report.findings + report.notices))
    assert "<h2>Methods</h2>" in render_report(report)


def test_names_are_escaped_and_a_report_directory_is_not_read_as_trials(run, tmp_path):
    simulate_crowd(models=["<script>x</script>", "=1+1", "$a^$"], conditions=2).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert "chance is 0.00" in run("judgments", tmp_path, "--resamples", 50, "--out", tmp_path / "report")
    assert "<script>x" not in (tmp_path / "report" / "index.html").read_text(encoding="utf-8")
    assert ",'=1+1," in (tmp_path / "report" / "pairs.csv").read_text(encoding="utf-8")
    assert len(dn.judgments(tmp_path, resamples=50).trials) == 270


def test_conditions_are_excluded_by_name_or_by_experiment():
    trials = pd.concat([simulate_crowd(conditions=2).assign(experiment=name) for name in "ab"])
    assert list(dn.judgments(trials, exclude_conditions="a:c0", resamples=50).experiments["conditions"]) == [
        1,
        2,
    ]
    for excluded, message in (("c3", "The conditions are 'c0', 'c1'"), (["c0", "c1"], "Every trial")):
        with pytest.raises(dn.DissonanceError, match=message):
            dn.judgments(trials, exclude_conditions=excluded)


def test_simulated_people_are_not_mixed_with_real_ones():
    simulated = simulate_crowd(1).assign(simulated=True, observer=lambda t: "s" + t["observer"])
    result = dn.judgments([simulate_crowd(), simulated], resamples=50)
    assert result.people["people"][0] == 6
    assert "Simulated people are left out" in result.notices[0]


def test_a_study_reports_simulated_people_as_such_without_torch(tmp_path):
    study = create_grid_study(tmp_path / "study")
    assert analyse_study_trials(study) is None
    trials = simulate_crowd(models=["a", "b"])
    store_import(study, "trials", "dry run", trials.assign(simulated=trials["kind"] == "human"))
    script = """
import sys, dissonance as dn
from dissonance.workflows.judgments import analyse_study_trials
report = analyse_study_trials(dn.open_study(sys.argv[1])).report
assert "torch" not in sys.modules
print(ascii([report.subtitle, *report.findings]))
"""
    text = subprocess.run(
        [sys.executable, "-c", script, study.path], capture_output=True, text=True, check=True
    ).stdout
    assert text.count("people") == text.count("simulated people") > 3


def test_an_imported_model_joins_the_studys_people(tmp_path):
    study, trials = create_grid_study(tmp_path / "study"), simulate_crowd(models=["m"])
    dn.import_data(study.path, trials.query("kind == 'human'").assign(experiment="lab"), name="people")
    dn.import_data(study.path, trials.query("kind == 'model'"), name="model")
    assert analyse_study_trials(study).models[["experiment", "shared_items"]].to_numpy().tolist() == [
        ["lab", 30]
    ]


def test_observers_who_never_err_get_an_interval_and_a_warning():
    trials = simulate_crowd(models=["a", "b"])
    for names, named in ((["a"], "a"), ([f"p{n}" for n in range(6)], "people")):
        response = trials["response"].mask(trials["observer"].isin(names), trials["truth"])
        result = dn.judgments(trials.assign(response=response), resamples=50)
        assert any(f"always wrong: {named}. " in notice for notice in result.report.notices)
    assert result.people["accuracy_low"][0] == pytest.approx(30 / (30 + 1.96**2), abs=1e-4)


def test_a_number_names_a_condition():
    trials = simulate_crowd(conditions=2).assign(condition=lambda t: t["condition"].str[1:].astype(int))
    assert set(dn.judgments(trials, exclude_conditions=0, resamples=50).trials["condition"]) == {"1"}


def test_an_added_model_is_kept_in_truncated_tables(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS_SHOWN", 6)
    trials = simulate_crowd(people=2, models=[f"net{index}" for index in range(6)])
    wrong = pd.DataFrame({"image": trials["item"].unique(), "prediction": "", "model": "mine"})
    report = dn.judgments(trials, predictions=wrong, allow_other_answers=True, resamples=50).report
    page_table = {table.name: table.shown for table in report.tables}["judgment_accuracy"]
    assert (len(page_table), page_table["observer"].iloc[-1]) == (7, "mine")


def test_an_added_models_verdict_is_stated_among_many_models():
    alien = simulate_crowd(1, items=200, models=["alien"]).query("kind == 'model'")
    result = dn.judgments([simulate_crowd(items=200, models=list("abcdef"), spread=3), alien], resamples=100)
    assert "c is above chance in error consistency" in " ".join(replace(result, added=["c"]).report.findings)
