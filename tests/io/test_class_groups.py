import pytest

import dissonance as dn
from dissonance.io.class_groups import resolve_class_groups, resolve_label_group
from dissonance.io.classes import Classes, load_imagenet_classes


def resolve_names(label, **mapping):
    return [
        load_imagenet_classes().names[index]
        for index in resolve_label_group(label, load_imagenet_classes(), mapping)[1]
    ]


def test_wordnet_gives_the_published_118_dogs_and_398_animals():
    assert resolve_label_group("n02084071", load_imagenet_classes(), {})[1] == list(range(151, 269))
    assert resolve_label_group("Animal", load_imagenet_classes(), {})[1] == list(range(398))


def test_precedence_is_mapping_class_geirhos_group_wordnet():
    assert resolve_names("zebra", zebra=["sorrel"]) == ["sorrel"]
    assert resolve_names("zebra") == ["zebra"]
    assert (len(resolve_names("dog")), len(resolve_names("dog", dog=["n02084071"]))) == (109, 118)
    assert resolve_names("shark") == ["great white shark", "tiger shark", "hammerhead"]


def test_a_group_holds_only_the_classes_that_a_model_has():
    classes = Classes.from_names(["n01440764", "n01494475", "n01484850"])
    assert resolve_class_groups(["shark", "tench"], classes, {}) == {"shark": [1, 2], "tench": [0]}


def test_an_ambiguous_word_is_rejected_with_its_senses():
    with pytest.raises(dn.DissonanceError, match=r"n02778669.*baseball.*n13899404.*bubble.*--mapping"):
        resolve_names("ball")
    with pytest.raises(dn.DissonanceError, match=r"airliner.*carpenter's plane"):
        resolve_class_groups(["dog", "plane"], load_imagenet_classes(), {})
    with pytest.warns(dn.DissonanceWarning, match="airliner"):
        assert resolve_names("plane") == ["plane"]


def test_an_optional_class_is_not_looked_up_in_wordnet():
    assert list(
        resolve_class_groups(["dog", "animal"], load_imagenet_classes(), {}, optional=["animal"])
    ) == ["dog"]


@pytest.mark.parametrize(
    ("word", "wnid", "members"),
    [
        ("person", "n00007846", ["ballplayer", "groom", "scuba diver"]),
        ("flower", "n11669921", ["daisy", "yellow lady's slipper"]),
        ("horse", "n02374451", ["sorrel"]),
        ("athlete", "n09820263", ["ballplayer"]),
        ("motorcycle", "n03790512", ["moped"]),
    ],
)
def test_an_unrepresentative_group_is_rejected_until_a_mapping_confirms_it(word, wnid, members):
    message = f"{members[0]}.*{members[-1] * (len(members) > 1)}.*--mapping.*`{word},{wnid}`"
    with pytest.raises(dn.DissonanceError, match=message):
        resolve_class_groups([word, "cat"], load_imagenet_classes(), {})
    with pytest.raises(dn.DissonanceError, match=message):
        resolve_names(word)
    assert resolve_names(word, **{word: [wnid]}) == members


def test_representative_groups_need_no_confirmation():
    expected = {"fish": 16, "fruit": 16, "insect": 27, "building": 14, "bus": 3, "ship": 6, "phone": 3}
    assert {word: len(resolve_names(word)) for word in expected} == expected
