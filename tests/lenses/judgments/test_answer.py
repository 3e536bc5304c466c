"""The answer and methods of a judgments report, and its truncated tables."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from simulated_trials import simulate_crowd

import dissonance as dn
from dissonance.lenses.judgments.report import tables

pytestmark = pytest.mark.filterwarnings(
    "ignore:Trials without an answer count",
    "ignore:Always right, or always wrong",
    "ignore:Two (simulated )?people share about",
    "ignore:Of the .* items that people saw",
    "ignore:(Observers|Conditions) left out",
)


def analyse_with_model(kind):
    """Six people, and a model that is their majority, their opposite, unrelated, or a blend."""
    people, rng = simulate_crowd(items=600, spread=2.5), np.random.default_rng(1)
    items = people.assign(right=people["response"] == people["truth"]).groupby(["item", "truth"])["right"]
    items = items.mean().reset_index()
    majority, coin = items["right"] > 0.5, rng.random(len(items)) < 0.5
    blend = np.where(rng.random(len(items)) < 0.3, majority, coin)
    right = {"majority": majority, "opposite": ~majority, "unrelated": coin, "blend": blend}[kind]
    model = items.assign(
        observer="net", kind="model", condition="c0", response=items["truth"].where(right, "")
    )
    return dn.judgments([people, model.drop(columns="right")], allow_other_answers=True, resamples=100)


@pytest.mark.parametrize(
    ("kind", "opening"),
    [("majority", "Yes. "), ("blend", "Only in part: "), ("unrelated", "No. "), ("opposite", "No. ")],
)
def test_the_answer_follows_the_simulated_model(kind, opening):
    report = analyse_with_model(kind).report
    assert report.question == "Does net make the same mistakes as people?"
    assert report.answer[0].startswith(opening) and len(report.answer) == 3


def test_null_input_gives_an_undecided_answer():
    report = dn.judgments(simulate_crowd(models=["a", "b"], spread=0), experts=True, resamples=100).report
    assert report.answer[0].startswith("There are too few data to tell whether any model")
    undecided = [finding for finding in report.findings if "too few data" in finding]
    assert len(undecided) == 5 and all("could have shown" in finding for finding in undecided)


def test_people_and_models_are_compared_on_the_items_that_people_saw():
    trials = simulate_crowd(items=60, models=["net"])
    seen = trials["item"].str[1:].astype(int) < 24
    trials["response"] = trials["response"].where(trials["kind"] == "human", trials["truth"].where(seen, ""))
    report = dn.judgments(
        trials[seen | (trials["kind"] == "model")], allow_other_answers=True, resamples=50
    ).report
    assert any(
        re.match(r"Accuracy is 1\.00 \(.*\) for net, over 24 items; ", text) for text in report.findings
    )
    assert "scored on the 24 items" in report.lead.caption
    assert re.search(r"did not see, accuracy is 0\.40 \(.*\) for net on 60 items", " ".join(report.findings))


def test_a_truncated_table_keeps_every_model_that_the_text_names(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS_SHOWN", 6)
    trials = simulate_crowd(items=90, models=[f"net{n:02}" for n in range(12)], spread=3)
    perfect = trials.query("observer == 'net00'").assign(observer="net99", response=lambda t: t["truth"])
    report = dn.judgments(pd.concat([trials, perfect]), resamples=50).report
    named = set(re.findall(r"net\d\d", " ".join(report.answer + report.findings)))
    assert "net99" in named
    page_tables = {table.name: table.shown for table in report.tables}
    for name in ("judgment_models", "judgment_accuracy", "judgment_similarity"):
        assert (
            named <= set(page_tables[name]["observer"])
            and page_tables[name]["observer"].str.match("net").sum() < 13
        )
    assert "non-experts" in set(page_tables["judgment_similarity"]["observer"])


def test_methods_state_the_settings():
    report = dn.judgments(simulate_crowd(conditions=2), exclude_observers="p1", resamples=70, seed=5).report
    methods = " ".join(report.methods)
    assert (
        "150 trials" in methods
        and "observers: p1" in methods
        and "70 bootstrap resamples of items and observers (seed 5)" in methods
    )
    assert "Shape bias" not in methods and "McNemar" not in methods


def make_ranked_trials():
    """`copy` answers as a person does, and so has a higher κ than the models `a` and `b`."""
    trials = simulate_crowd(items=60, models=["a", "b"])
    return trials, trials.query("observer == 'p0'").assign(observer="copy", kind="model")


def test_one_missing_trial_does_not_change_which_model_is_the_highest():
    trials, copy = make_ranked_trials()
    complete, incomplete = (dn.judgments([trials, rows], resamples=50).report for rows in (copy, copy[1:]))
    assert complete.answer[1] == incomplete.answer[1]
    assert "copy has the highest estimate of 3 models" in " ".join(complete.findings)
    assert not re.search(r"\b[ab] has the highest", " ".join(incomplete.answer + incomplete.findings))


def test_deleting_a_trial_keeps_the_highest_model_on_cue_conflict(data):
    trials = dn.judgments(data / "cue-conflict", resamples=50).trials
    trials = trials.drop(trials.index[trials["observer"] == "alexnet"][0])
    report = dn.judgments(trials, resamples=50).report
    assert re.match(r"Error consistency is 0\.11 \(.*?\) for alexnet", report.findings[0])
    assert not re.search(
        "(googlenet|resnet50|vgg) has the highest", " ".join(report.answer + report.findings)
    )


@pytest.mark.parametrize("experiment_count", [1, 2])
def test_a_superlative_names_its_scope_or_its_tie(experiment_count):
    def build_report(tables, added=()):
        trials = [pd.concat(tables).assign(experiment=f"e{index}") for index in range(experiment_count)]
        return replace(dn.judgments(trials, resamples=50), added=list(added)).report

    trials, copy = make_ranked_trials()
    report = build_report([trials, copy, copy.assign(observer="twin")])
    assert "the joint highest estimate of 4 models" in " ".join(report.findings)
    assert not re.search("(copy|twin) has the highest", " ".join(report.answer))
    answer = " ".join(build_report([trials, copy], added="ab").answer)
    assert "added model" in answer and " the models" not in answer
    assert not re.search(r"\b[ab] has the highest", answer)


def test_a_model_on_few_items_is_reported_but_not_ranked_first():
    trials, copy = make_ranked_trials()
    report = dn.judgments([trials, copy[:30]], resamples=50).report
    assert "has the highest" not in " ".join(report.answer).replace("which model has the highest", "")
    assert re.match(r"Error consistency is .*? for copy on 30 items", report.findings[0])
    assert "the highest estimate of 2 models that saw just the same items" in " ".join(report.findings)


def test_one_person_has_one_interval_and_no_ceiling():
    result = dn.judgments(simulate_crowd(people=1, items=200, models=["m"], spread=4), resamples=50)
    columns = ["accuracy", "accuracy_low", "accuracy_high"]
    tables = (result.observers.query("kind == 'human'"), result.people, result.conditions)
    assert len({tuple(table[columns].iloc[0]) for table in tables}) == 1
    assert result.report.answer[1].endswith("the agreement among people is unknown.")
