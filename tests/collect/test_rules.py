"""The pure parts: guesses, assignment, sets and outlines."""

import re
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from server_helpers import make_study

from dissonance.collect.assignment import (
    choose_practice_and_checks,
    choose_slots,
    compute_shortfall,
    count_people_needed,
)
from dissonance.collect.preparation import plan_design, prepare_study
from dissonance.collect.protocol import build_protocol
from dissonance.collect.server.pictures import _trace
from dissonance.collect.vocabulary import load_vocabulary
from dissonance.errors import DissonanceError
from dissonance.study.directory import Label, Manifest, Stimulus, Study
from dissonance.study.participant_text import ParticipantText
from dissonance.study.settings import Settings


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    reveal = {
        "synonyms": {"go-kart": ["buggy"]},
        "wrong_answers": {"café": ["cafes"]},
        "other_names": ["bugsy"],
    }
    study = make_study(
        tmp_path_factory.mktemp("s"), ["cat", "dam", "go-kart", "café", "zorp", "zorb"], reveal=reveal
    )
    return load_vocabulary(study, build_protocol(study)["scoring"])


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (
            "cat",
            ["cat", " The  CAT ", "a cat", "cats", "catt", "cat alias"],
            ["car", "a car", "hat", "dog", "", "a"],
        ),
        ("dam", ["dam", "damm"], ["ram", "daaam"]),
        ("go-kart", ["gokart", "Go Kart", "go karts", "buggy", "bugggy"], ["kart", "bugsy"]),
        ("café", ["cafe", "CAFÉ", "cafe\u0301"], ["cafes"]),
        ("zorp", ["zorq"], ["zorb"]),
    ],
)
def test_which_guesses_are_right(vocabulary, label, right, wrong):
    assert [guess for guess in right + wrong if vocabulary.is_accepted(label, guess)] == right


def make_stimuli(sizes, role="item"):
    return [
        Stimulus(id=f"{role}{c}-{i}", label=f"c{c}", role=role) for c, n in enumerate(sizes) for i in range(n)
    ]


def make_unsaved_study(stimuli, **settings):
    labels = [Label(name=name) for name in dict.fromkeys(s.label for s in stimuli)]
    return Study(Path(), Settings(**settings), Manifest(n_segments=50, labels=labels, stimuli=stimuli))


def fill_slots(study, names):
    """Runs, until no slot is open."""
    slot_counts, people, runs = Counter(), Counter(), []
    while shortfall := compute_shortfall(study, study.settings.reveal.people, slot_counts, names):
        runs.append(choose_slots(study, "reveal", shortfall, people, Random(len(runs))))
        slot_counts.update(runs[-1])
        people[runs[-1][0][1]] += 1
    return runs


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=9),
    st.integers(1, 8),
    st.integers(1, 4),
    st.sampled_from(["crowd", "lab"]),
)
def test_quotas_fill_exactly_with_as_many_people_as_status_says(sizes, length, n_orderings, design):
    study = make_unsaved_study(make_stimuli(sizes), design=design, reveal={"people": 3, "trials": length})
    names = list("wxyz"[:n_orderings])
    runs, shortfall = (
        fill_slots(study, names),
        compute_shortfall(study, study.settings.reveal.people, Counter(), names),
    )
    assert Counter(slot for run in runs for slot in run) == shortfall
    assert len(runs) == count_people_needed(study, "reveal", shortfall)
    for run in runs:
        unique_keys = [image if design == "lab" else study.items[image].label for image, _ in run]
        assert len(set(unique_keys)) == len(run) <= length
        assert design == "lab" or len({name for _, name in run}) == 1


def test_the_papers_design_is_block_randomised():
    runs = fill_slots(make_unsaved_study(make_stimuli([6] * 50)), list("wxyz"))
    blocks = [tuple(run[0][1] for run in runs[i : i + 4]) for i in range(0, len(runs), 4)]
    assert (len(runs), sum(map(len, runs))) == (300, 6000)
    assert all(sorted(block) == list("wxyz") for block in blocks)
    assert len(set(blocks)) > 12


def test_checks_are_balanced_and_practice_never_hints_at_a_reveal():
    practice_stimuli = make_stimuli([1] * 6, "practice")
    select = {"easy_classes": ["c1", "c2", "c3"], "difficult_classes": ["c4"]}
    study = make_unsaved_study(make_stimuli([1]) + practice_stimuli, select=select, reveal={"practice": 9})
    for seed in range(10):
        _, checks = choose_practice_and_checks(
            study, "select", [("item0-0", "")], {s.id for s in practice_stimuli}, Random(seed)
        )
        assert checks[0] in ("practice1-0", "practice2-0", "practice3-0")
        assert checks[1:] == ["practice4-0"]
    practice, _ = choose_practice_and_checks(study, "reveal", [("item0-0", "x")], set(), Random(0))
    assert sorted(practice) == [s.id for s in practice_stimuli[1:]]


@pytest.mark.parametrize(("classes", "design"), [(9, "lab"), (10, "crowd")])
def test_few_classes_get_the_lab_design(classes, design):
    study = make_unsaved_study(make_stimuli([2] * classes))
    settings, _ = plan_design(Settings(seed=3), study.manifest, list(study.manifest.stimuli))
    assert (settings.design, settings.seed, settings.reveal.uncover) == (design, 3, 25)


def test_init_says_what_it_chose_and_what_it_needs(study_path):
    lines = prepare_study(make_study(study_path, per_class=20, design="lab"))
    assert "lab, as there are fewer than 10 classes" in lines[0]
    assert "Needs 5 more people, about 21 min each" in lines[1]
    assert (study_path / "vocabulary.json").exists()


def test_classify_sets_are_class_balanced():
    manifest = Manifest(task="classify", labels=())
    _, planned = plan_design(Settings(), manifest, make_stimuli([23, 24, 30]))
    assert Counter(Counter((s.label, s.role, s.set) for s in planned).values()) == {3: 3, 4: 15}
    with pytest.raises(DissonanceError, match=r"needs 7 images of each class.*'c1' has 6"):
        plan_design(Settings(classify={"set_size": 12}), manifest, make_stimuli([9, 6, 9]))


@given(st.lists(st.integers(1, 10), min_size=2, max_size=5))
def test_a_classify_study_is_fitted_to_few_photos(sizes):
    settings, planned = plan_design(Settings(), Manifest(task="classify", labels=()), make_stimuli(sizes))
    assert sum(s.role == "example" for s in planned) == settings.classify.examples * len(sizes)
    assert ("examples" in settings.classify.instructions) == (settings.classify.examples > 0)
    items = Counter(s.label for s in planned if s.set == 1)
    assert len(items) == len(sizes)
    assert len(set(items.values())) == 1


@given(arrays(bool, (6, 7)))
def test_an_outline_encloses_exactly_its_pixels(mask):
    winding = np.zeros((8, 9), int)
    for x, y, moves in re.findall(r"M(\d+) (\d+)([^z]*)z", _trace(np.pad(mask, 1), 0, 0)):
        x, y = int(x), int(y)
        for axis, length in re.findall(r"([hv])(-?\d+)", moves):
            if axis == "h":
                x += int(length)
            else:
                winding[min(y, y + int(length)) : max(y, y + int(length)), x:] -= np.sign(int(length))
                y += int(length)
    assert (winding == np.pad(mask, 1)).all()


def test_the_pages_use_only_wording_that_exists():
    import dissonance.collect.server

    scripts = "".join(
        path.read_text("utf-8")
        for path in Path(dissonance.collect.server.__file__).with_name("static").glob("*.js")
    )
    used = set(re.findall(r'app\.getText\("(\w+)"', scripts))
    assert len(used) > 25
    assert used - {"classify_question"} <= ParticipantText.model_fields.keys()


def test_a_posting_may_pay_nothing(study_path):
    study = make_study(study_path, recruiter={"reward": 2}, reveal={"posting": {"reward": 0}})
    assert [study.settings.get_posting(task).reward for task in ("select", "reveal")] == [2, 0]
