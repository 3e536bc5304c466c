"""Typos, real words, general names, and the versions of those rules."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from server_helpers import Visitor, make_reveal_study, make_study, read_rows

from dissonance.collect.api import serve_study_in_background
from dissonance.collect.protocol import accept_guess, rescore
from dissonance.collect.responses import read_recognitions
from dissonance.collect.vocabulary import (
    build_scoring,
    get_scoring_settings,
    list_general_names,
    load_vocabulary,
    with_word_lists,
)
from dissonance.io.classes import load_imagenet_classes
from dissonance.study import schema
from dissonance.study.database import open_transaction, read_fact, write_fact
from dissonance.study.directory import open_study

LABELS = ["candle", "coil", "freight car", "English foxhound", "grey whale", "fox", "cart", "harp", "hare"]
LABELS += ["go-kart", "sports car", "basset hound"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("s"), LABELS, reveal={"wrong_answers": {"fox": ["animal"]}})


@pytest.fixture(scope="module")
def vocabulary(study):
    return load_vocabulary(study, build_scoring(study))


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("candle", ["candel", "candles", "cnadle", "candl"], ["handle", "a handle", "cradle"]),
        ("coil", ["coils", "ciol"], ["coin", "oil", "boil", "cool"]),
        (
            "freight car",
            ["frieght car", "freight cars", "freight carr"],
            ["fright car", "freight bar", "car"],
        ),
        ("go-kart", ["gocart", "go-cart", "go cart", "gokat"], ["cart", "golf cart"]),
        ("sports car", ["sports carr"], ["sports bar", "sportsbar"]),
        ("basset hound", ["basket hound"], ["basset sound"]),
        ("grey whale", ["gray whale"], ["grey while"]),
        ("fox", ["foxes"], ["fix", "for"]),
    ],
)
def test_typos_are_right_and_other_words_are_not(vocabulary, label, right, wrong):
    assert [guess for guess in right + wrong if vocabulary.is_accepted(label, guess)] == right


@given(st.sampled_from(["freight car", "English foxhound"]), st.integers(0, 5))
def test_two_swapped_letters_are_a_typo(vocabulary, label, i):
    assert vocabulary.is_accepted(label, label[:i] + label[i + 1] + label[i] + label[i + 2 :])


def test_general_names(vocabulary):
    guesses = ["a dog", "Dogs", "hound", "foxhound", "animal", "cat", "English", "fox"]
    assert [guess for guess in guesses if vocabulary.is_general("English foxhound", guess)] == guesses[:5]
    assert not vocabulary.is_general("fox", "animal")


@pytest.mark.parametrize(
    ("kind", "members", "unlisted"),
    [
        ("dog", range(151, 269), set()),
        (
            "bird",
            [*range(7, 25), *range(80, 101), *range(127, 147)],
            {"kite", "crane"},
        ),  # They are things too.
        ("snake", range(52, 69), set()),
        ("fish", [*range(7), *range(389, 398)], set()),
    ],
)
def test_general_names_agree_with_imagenets_own_groups(kind, members, unlisted):
    classes = load_imagenet_classes()
    actual = {
        i
        for i in range(1000)
        if any(kind in list_general_names(n) for n in (classes.names[i], *classes.synonyms[i]))
    }
    assert {classes.names[i] for i in set(members) - actual} == unlisted
    # Others are found only by a name that ends in the word itself, such as "hot dog".
    others = [(classes.names[i], *classes.synonyms[i]) for i in actual - set(members)]
    assert [names for names in others if not any(name.endswith(f" {kind}") for name in names)] == []


def test_general_and_repeated_guesses_cost_nothing(study_path):
    study = make_reveal_study(study_path, classes=["foxhound"])
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        views = [
            person.send_action("guess", guess).view for guess in ("dog", "a dog", "wolf", "The Wolf", "cow")
        ]
        assert [(view["reply"][0], view["guesses_left"]) for view in views] == [
            ("general", 3),
            ("general", 3),
            ("wrong", 2),
            ("repeated", 2),
            ("wrong", 1),
        ]
        assert "foxhound" not in str(views)
        person.submit_answer(study)
    assert [guess["text"] for guess in read_rows(study, schema.trials)[0].result["guesses"]] == [
        "dog",
        "wolf",
        "cow",
        "foxhound",
    ]


def test_giving_up_early_stores_what_giving_up_late_does(study_path):
    study = make_reveal_study(study_path, {"uncover": 3}, classes=["kite"])
    with serve_study_in_background(study) as url:
        early, late = (
            Visitor(url).begin().send_action("skip"),
            Visitor(url).begin().send_action("more").send_action("more").send_action("more"),
        )
        for person in (early, late):
            assert (person.view["guesses_left"], "label" in person.view) == (3, False)
            person.send_action("give_up").send_action("present", "no").send_action("rate", 5)
    table = read_recognitions(study).set_index("participant").loc[[early.id, late.id]]
    assert table[["outcome", "shown"]].to_numpy().tolist() == [["failed", 1], ["failed", 3]]
    assert table["segments"].isna().all()
    assert [
        read_rows(study, schema.runs, participant=p.id)[0].flags.get("skipped") for p in (early, late)
    ] == [
        1,
        None,
    ]


def test_a_study_keeps_the_first_rules_until_it_is_rescored(study_path):
    study = make_reveal_study(study_path, classes=["candle"])
    with serve_study_in_background(study) as url:
        Visitor(url).begin()
    with open_transaction(study) as connection:
        write_fact(
            connection,
            "protocol",
            read_fact(connection, "protocol") | {"scoring": get_scoring_settings(study)},
        )
    with serve_study_in_background(study) as url:
        Visitor(url).begin().send_action("guess", "handle").send_action("rate", 1)
        Visitor(url).begin().send_action("guess", "cnadle").submit_answer(study, shown_count=2)

    def read_scores():
        return sorted(
            read_recognitions(study).fillna({"segments": 0})[["outcome", "segments"]].to_numpy().tolist()
        )

    assert read_scores() == [["recognised", 1], ["recognised", 2]]
    rescore(study)
    assert read_scores() == [["recognised", 1], ["revoked", 0]]


def test_version_2_scoring_survives_an_accepted_guess_and_changes_on_rescore(study_path):
    study = make_reveal_study(study_path, classes=["go-kart"])
    with serve_study_in_background(study) as url:
        Visitor(url).begin()
    with open_transaction(study) as connection:
        scoring = with_word_lists(study, get_scoring_settings(study) | {"version": 2})
        write_fact(connection, "protocol", read_fact(connection, "protocol") | {"scoring": scoring})
    with serve_study_in_background(study) as url:
        Visitor(url).begin().send_action("guess", "gocart").submit_answer(study, shown_count=2)
    accept_guess(study, "go-kart", "buggy")
    assert read_recognitions(open_study(study_path))["segments"].tolist() == [2]
    assert rescore(study_path).newer_rules
    assert read_recognitions(open_study(study_path))["segments"].tolist() == [1]
