"""The writer and the chart state the verdicts of the records, and no others."""

from dataclasses import replace
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

from dissonance.report.findings import Wording, write_findings, write_opening, write_summary
from dissonance.report.scores import format_scores, plot_scores
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

WORDING = Wording(measure="tau", name="weighted τ", claim=("looks where people do", "look where people do"))
HIGHER, LOWER, UNDECIDED = Verdict.HIGHER, Verdict.LOWER, Verdict.UNDECIDED


def make_records(verdicts_by_subject, pair_verdict=UNDECIDED, dataset=""):
    """Subjects score less in turn. Their verdicts are against chance, the baseline and people."""
    records = []
    for index, (subject, verdicts) in enumerate(verdicts_by_subject.items()):
        key, value = {"measure": "tau", "subject": subject, "dataset": dataset}, 0.4 - 0.02 * index
        references = {"chance": 0.1, "baseline": 0.3, "people": Interval(0.6, 0.55, 0.65)}
        estimate = Interval(value, value - 0.05, value + 0.05)
        records.append(Score(**key, **references, estimate=estimate, baseline_name="centre first"))
        records += [Contrast(**key, kind=k, verdict=v) for k, v in zip(Reference, verdicts, strict=False)]
    for first, second in combinations(verdicts_by_subject, 2):
        key = {"measure": "tau", "subject": second, "reference": first, "dataset": dataset}
        difference = Interval(-0.02, -0.03, -0.01)
        records.append(Contrast(**key, kind=Reference.MODEL, verdict=-pair_verdict, difference=difference))
    return Records.from_iterable(records)


def test_the_opening_states_the_tests_against_chance_and_people_and_the_values():
    assert write_opening(make_records({"net": (HIGHER, LOWER, LOWER)}), WORDING) == [
        "net looks where people do more than by chance, but centre first does better.",
        "People agree with one another more than with net.",
        "Weighted τ is 0.40 for net and 0.60 among people.",
    ]


def test_the_first_sentence_qualifies_a_success_that_falls_short_of_people():
    assert write_opening(make_records({"net": (HIGHER, HIGHER, LOWER)}), WORDING)[0] == (
        "Only in part: net looks where people do more than chance or a simple baseline would explain, "
        "but people agree with one another more."
    )


def test_featured_subjects_are_not_called_all_subjects():
    records = make_records({"a": [HIGHER], "b": [HIGHER], "c": [UNDECIDED]})
    assert write_opening(records, replace(WORDING, featured={"a", "b"}))[0].startswith("Both added models")


def test_the_opening_names_the_data_sets_on_which_a_claim_holds():
    records = make_records({"net": [HIGHER]}, dataset="edges") + make_records(
        {"net": [UNDECIDED]}, dataset="b"
    )
    assert write_opening(records, WORDING)[0] == "net looks where people do more than by chance on edges."


def test_subjects_with_the_same_verdict_share_a_finding():
    records = make_records({"a": [HIGHER], "b": [UNDECIDED], "c": [HIGHER]})
    assert write_findings(records, WORDING)[1:3] == [
        "a and c are above chance in weighted τ.",
        "There are too few data to tell whether b is above or below chance in weighted τ.",
    ]


def test_a_summary_states_the_tests_against_chance_and_people_in_one_sentence():
    assert write_summary(make_records({"net": (HIGHER, LOWER, LOWER)}), WORDING) == (
        "net looks where people do more than by chance, but centre first does better; "
        "people agree with one another more than with net."
    )
    assert write_summary(Records(), WORDING) == ""


def test_a_leader_is_named_with_the_data_sets_on_which_it_leads():
    subjects = {"a": [HIGHER], "b": [HIGHER]}
    records = make_records(subjects, HIGHER, "edges") + make_records(subjects, UNDECIDED, "outlines")
    assert write_opening(records, WORDING)[1] == "a has the highest weighted τ on edges."


def test_a_contrast_is_stated_from_the_higher_subject():
    findings = write_findings(make_records({"a": (), "b": ()}, HIGHER), WORDING)
    assert findings[-1] == "a is above b in weighted τ by 0.02 (0.01 to 0.03)."


@given(st.lists(st.sampled_from([HIGHER, UNDECIDED]), min_size=2, max_size=7), st.booleans())
def test_the_opening_and_the_table_claim_only_what_is_decided(verdicts, is_separated):
    subjects = {f"net{index}": [verdict] for index, verdict in enumerate(verdicts)}
    records = make_records(subjects, HIGHER if is_separated else UNDECIDED)
    floor, ranking, _ = write_opening(records, WORDING)
    assert floor.startswith("There are too few data") == (HIGHER not in verdicts)
    assert all(verdict is HIGHER for name, (verdict,) in subjects.items() if name in floor)
    assert ranking.startswith("net0 has the highest") == is_separated
    table = format_scores(records, [WORDING])
    assert (table["verdict"] == "beats chance").tolist() == [verdict is HIGHER for verdict in verdicts]


def test_the_chart_labels_each_subject_with_its_verdict():
    figure = plot_scores(make_records({"a": (HIGHER, HIGHER), "b": (UNDECIDED, LOWER)}), [WORDING])
    assert {"a\n(beats every baseline)", "b\n(loses to centre first)"} <= {
        t.get_text() for t in figure.findobj(Text)
    }


def test_one_data_sets_verdict_does_not_label_the_rows_of_others():
    edges = make_records({"a": [LOWER]}, dataset="edges")
    kappas = (replace(score, measure="kappa", dataset="outlines") for score in edges.scores)
    figure = plot_scores(edges + Records(tuple(kappas)), [WORDING, replace(WORDING, measure="kappa")])
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["a"]
