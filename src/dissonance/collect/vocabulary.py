"""The scoring of typed guesses, with its word lists: real words, plurals, spellings and hypernyms.

The real words come from pyspellchecker (Tyler Barrus, MIT licence), which counts the words of the
OpenSubtitles corpus (Lison and Tiedemann, 2016).
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from rapidfuzz import process
from rapidfuzz.distance import OSA, Levenshtein

from dissonance.errors import DissonanceError
from dissonance.io.files import write_atomically
from dissonance.io.text import format_suggestions, normalize_name
from dissonance.study.directory import Study

VOCABULARY_FILE = "vocabulary.json"
SCORING_KEYS = {"edit_distance", "other_names", "synonyms", "wrong_answers"}
"""The settings under `[reveal]` that decide whether a guess is right."""
SCORING_VERSION = 3
"""The rules' version. A study keeps its initial version until it is rescored. Version 1 counts two swapped
letters as two edits, and has no plurals, other spellings, real words or general names. Version 2
treats a phrase as real after any dictionary word replaces one of its words."""


class Scoring(TypedDict):
    """The inputs that score a guess, as a study's protocol stores it. Version 1 has only the settings."""

    edit_distance: int
    other_names: list[str]
    synonyms: dict[str, list[str]]
    wrong_answers: dict[str, list[str]]
    version: NotRequired[int]
    real_words: NotRequired[list[str]]
    """The words within `edit_distance` of a name, stored so that a newer word list cannot change a score."""
    general_names: NotRequired[dict[str, list[str]]]


@lru_cache(10_000)  # Each guess is compared with all earlier ones of its trial.
def get_normalized_forms(name: str) -> set[str]:
    """Return `name` normalised, with and without a leading article."""
    return {
        normalize_name(name),
        normalize_name(re.sub(r"^\s*(?:an?|the)\s+", "", name, flags=re.IGNORECASE)),
    } - {""}


@dataclass(frozen=True)
class Vocabulary:
    right: dict[str, set[str]]
    wrong: dict[str, set[str]]
    frozen_names: frozenset[str]
    study_names: set[str]
    """Every class's names, and `other_names`. A guess among these or `frozen_names` is never a typo."""
    real_words: set[str]
    general: dict[str, set[str]]
    edit_distance: int
    version: int

    def is_accepted(self, label: str, guess: str) -> bool:
        typed, names = get_normalized_forms(guess), self.right[label]
        if typed & self.wrong.get(label, set()):
            return False
        if typed & names:
            return True
        if typed & self.frozen_names or typed & self.study_names:
            return False
        if self.version > 1 and any(typed & list_plurals(name) for name in names):
            return True
        if typed & self.real_words:
            return False
        edits = OSA.distance if self.version > 1 else Levenshtein.distance
        return any(edits(form, name) <= self.edit_distance for form in typed for name in names)

    def is_general(self, label: str, guess: str) -> bool:
        """Return whether `guess` is a hypernym of `label`, as "dog" is of "foxhound"."""
        typed = get_normalized_forms(guess)
        if typed & self.wrong.get(label, set()):
            return False
        return any(typed & {name, *list_plurals(name)} for name in self.general.get(label, ()))


def load_frozen_names(study: Study) -> bytes:
    """Return `VOCABULARY_FILE`, writing it on first use so that a newer timm cannot change a score."""
    path = study.path / VOCABULARY_FILE
    if not path.exists():
        write_atomically(path, _serialize_imagenet_names())
    return path.read_bytes()


@cache
def _serialize_imagenet_names() -> str:
    from dissonance.io.classes import load_imagenet_lemmas  # It imports pandas; `status` must not.

    return json.dumps(sorted({normalize_name(name) for name in load_imagenet_lemmas()}), indent=0)


@lru_cache(1)  # A dashboard refresh loads the vocabulary several times.
def _parse_frozen_names(content: bytes) -> frozenset[str]:
    return frozenset(json.loads(content))


def get_scoring_settings(study: Study) -> dict[str, Any]:
    return study.settings.reveal.model_dump(mode="json", include=SCORING_KEYS)


def build_scoring(study: Study) -> Scoring:
    """Return the newest rules, with the settings in `study.toml`."""
    return with_word_lists(study, cast(Scoring, get_scoring_settings(study) | {"version": SCORING_VERSION}))


def with_word_lists(study: Study, scoring: Scoring) -> Scoring:
    """Return `scoring` with `real_words` and `general_names` recomputed, if its version has them."""
    if "version" not in scoring or study.manifest.task != "segments" or study.settings.design == "lab":
        return scoring
    language, real, general = study.settings.text.language, set[str](), {}
    for label, names in _list_accepted_names(study, scoring).items():
        for name in names:
            real |= find_similar_words(
                name, language, scoring["edit_distance"], common_only=scoring["version"] > 2
            )
        # Of the synonyms only the class's own count: an accepted guess may be a misspelling or a metaphor.
        class_names = (label, *study.labels[label].synonyms)
        general[label] = sorted({kind for name in class_names for kind in list_general_names(name)})
    return {**scoring, "real_words": sorted(real), "general_names": general}


def load_vocabulary(study: Study, scoring: Scoring) -> Vocabulary:
    for key, names in (("synonyms", scoring["synonyms"]), ("wrong_answers", scoring["wrong_answers"])):
        if unknown := names.keys() - study.labels.keys():
            label = min(unknown)
            raise DissonanceError(
                f"study.toml: reveal.{key} names {label!r}, which is not one of the study's classes."
                + format_suggestions(label, study.labels)
            )
    version, right = scoring.get("version", 1), {}
    for label, spellings in _list_accepted_names(study, scoring).items():
        right[label] = _collect_forms(spellings).union(
            *(list_other_spellings(name, version) for name in spellings)
        )
    try:
        frozen_names = _parse_frozen_names(load_frozen_names(study))
    except (ValueError, TypeError):
        raise DissonanceError(
            f"{study.path / VOCABULARY_FILE} is damaged. Restore it from a backup."
        ) from None
    return Vocabulary(
        right=right,
        wrong={label: _collect_forms(names) for label, names in scoring["wrong_answers"].items()},
        frozen_names=frozen_names,
        study_names=_collect_forms(scoring["other_names"]).union(*right.values()),
        real_words=set(scoring.get("real_words", ())),
        general={label: set(names) for label, names in scoring.get("general_names", {}).items()},
        edit_distance=scoring["edit_distance"],
        version=version,
    )


def _list_accepted_names(study: Study, scoring: Scoring) -> dict[str, list[str]]:
    return {
        name: [name, *label.synonyms, *scoring["synonyms"].get(name, ())]
        for name, label in study.labels.items()
    }


def _collect_forms(names: list[str]) -> set[str]:
    return {form for name in names for form in get_normalized_forms(name)}


def is_right(vocabulary: Vocabulary, label: str, guess: dict[str, Any]) -> bool:
    """Return whether `guess` names `label`. A multiple-choice answer must equal it."""
    return guess["text"] == label if guess["chosen"] else vocabulary.is_accepted(label, guess["text"])


class TrialScore(NamedTuple):
    segments: int | None
    outcome: str
    shown: int
    seconds: float


def score_trial(vocabulary: Vocabulary, label: str, result: dict[str, Any], n_segments: int) -> TrialScore:
    """Score a finished reveal trial from its raw guesses.

    A guess that ended the trial but is no longer accepted is "revoked": the number of segments needed is
    unknown, so it is censored at `shown`.
    """
    for guess in result["guesses"]:
        if is_right(vocabulary, label, guess):
            if guess["whole"]:
                return TrialScore(n_segments, "whole", guess["shown"], guess["seconds"])
            return TrialScore(guess["shown"], "recognised", guess["shown"], guess["seconds"])
    return TrialScore(None, "revoked" if result["right"] else "failed", result["shown"], result["seconds"])


_SPELLINGS = {
    2: "ax/axe barbecue/barbeque center/centre chili/chilli disc/disk fiber/fibre gray/grey "
    "harbor/harbour meter/metre mustache/moustache pajamas/pyjamas saber/sabre theater/theatre tire/tyre "
    "whisky/whiskey yogurt/yoghurt",
    3: "cart/kart",
}
"""Real words that are one edit apart and mean the same, by the version of the rules that added them."""

_COMMON_WORD_COUNT = 20_000
"""How many of a language's most frequent words count as common."""

_HYPERNYMS = {
    "dog": "hound, afghan, affenpinscher, airedale, appenzeller, basenji, basset, beagle, bloodhound, "
    "bluetick, borzoi, bouvier des flandres, boxer, briard, bulldog, bullterrier, cardigan welsh corgi, "
    "chihuahua, chow, collie, coonhound, corgi, dachshund, dalmatian, deerhound, doberman, elkhound, "
    "entlebucher, eskimo dog, foxhound, german shepherd, great dane, great pyrenees, greyhound, griffon, "
    "groenendael, husky, keeshond, kelpie, komondor, kuvasz, labrador, leonberg, lhasa, malamute, malinois, "
    "maltese, mastiff, mexican hairless, mountain dog, newfoundland, otterhound, papillon, pekinese, "
    "pinscher, pointer, pomeranian, poodle, pug, redbone, retriever, ridgeback, rottweiler, saint bernard, "
    "saluki, samoyed, schipperke, schnauzer, setter, sheepdog, shih tzu, spaniel, springer, terrier, vizsla, "
    "weimaraner, whippet, wolfhound",
    "hound": "basset, beagle, bloodhound, coonhound, deerhound, elkhound, foxhound, greyhound, otterhound, "
    "wolfhound",
    "cat": "tabby, siamese, kitten, cougar, lynx, leopard, jaguar, cheetah, tiger, king of beasts",
    "bird": "albatross, bee eater, bittern, brambling, bulbul, bunting, bustard, chickadee, chicken, cock, "
    "cockatoo, coot, coucal, crow, dowitcher, drake, duck, eagle, egret, finch, flamingo, gallinule, "
    "goldfinch, goose, grouse, gull, hen, heron, hornbill, hummingbird, jacamar, jay, junco, limpkin, "
    "magpie, merganser, ostrich, ouzel, owl, oystercatcher, parrot, partridge, peacock, pelican, penguin, "
    "pigeon, ptarmigan, quail, redshank, robin, sandpiper, sparrow, spoonbill, stork, swan, toucan, "
    "turnstone, vulture",
    "parrot": "african grey, cockatoo, lorikeet, macaw",
    "fish": "anemone fish, barracouta, carp, eel, electric ray, garfish, goldfish, lionfish, pufferfish, "
    "rock beauty, salmon, shark, stingray, sturgeon, tench, trout",
    "snake": "cobra, constrictor, mamba, python, rattlesnake, viper",
    "lizard": "agama, chameleon, gecko, gila monster, iguana, komodo dragon, whiptail",
    "turtle": "loggerhead, terrapin",
    "frog": "bullfrog",
    "salamander": "axolotl, eft, newt",
    "reptile": "alligator, crocodile, lizard, snake, turtle",
    "spider": "black widow, tarantula",
    "beetle": "ladybug, weevil",
    "butterfly": "admiral, lycaenid, monarch, ringlet",
    "insect": "ant, bee, beetle, butterfly, cicada, cockroach, cricket, damselfly, dragonfly, fly, "
    "grasshopper, lacewing, leafhopper, mantis, moth, wasp",
    "bug": "insect, spider",
    "ape": "chimpanzee, gibbon, gorilla, orangutan, siamang",
    "monkey": "ape, baboon, capuchin, colobus, guenon, langur, macaque, marmoset, patas, titi",
    "antelope": "gazelle, hartebeest, impala",
    "pig": "boar, hog, warthog",
    "sheep": "bighorn, ram",
    "rodent": "beaver, guinea pig, hamster, marmot, porcupine, rat, squirrel",
    "animal": "antelope, armadillo, badger, bear, bird, bison, buffalo, bug, camel, cat, cow, coyote, crab, "
    "deer, dingo, dog, elephant, ferret, fish, fox, frog, giraffe, goat, hare, hippopotamus, hyena, ibex, "
    "koala, lemur, lion, llama, lobster, meerkat, mink, mongoose, monkey, otter, ox, panda, pig, rabbit, "
    "reptile, rodent, salamander, sheep, skunk, sloth, snail, wallaby, weasel, whale, wolf, wombat, zebra",
    "car": "convertible, jeep, limousine, minivan, model t, station wagon, taxi",
    "truck": "fire engine, moving van, pickup",
    "bus": "minibus, trolleybus",
    "train": "freight car, locomotive, passenger car",
    "boat": "canoe, catamaran, fireboat, gondola, kayak, lifeboat, schooner, ship, speedboat, trimaran, yawl",
    "ship": "aircraft carrier, ocean liner, schooner",
    "airplane": "airliner, warplane",
    "plane": "airliner, warplane",
    "vehicle": "ambulance, bicycle, bus, car, forklift, moped, motorcycle, scooter, snowmobile, tractor, "
    "train, truck, van",
    "instrument": "accordion, banjo, bassoon, cello, drum, flute, french horn, guitar, harmonica, harp, "
    "maraca, marimba, oboe, ocarina, panpipe, piano, pipe organ, saxophone, trombone, trumpet, violin",
    "ball": "baseball, basketball, football, volleyball",
    "hat": "bonnet, mortarboard, sombrero",
    "shoe": "clog, loafer, sandal, sneaker",
    "gun": "pistol, revolver, rifle",
    "computer": "laptop",
    "tool": "chain saw, drill, hammer, hatchet, screwdriver, shovel",
    "furniture": "bed, bookcase, chair, chiffonier, couch, desk, dining table, four poster, sofa, wardrobe",
    "building": "barn, boathouse, castle, church, greenhouse, monastery, mosque, palace, planetarium",
    "fruit": "apple, banana, fig, granny smith, jackfruit, lemon, orange, pear, pineapple, pomegranate, "
    "strawberry",
    "apple": "granny smith",
    "vegetable": "artichoke, bell pepper, broccoli, cabbage, carrot, cauliflower, cucumber, squash, zucchini",
    "flower": "daisy, lady's slipper, orchid, rose, sunflower, tulip",
    "mushroom": "agaric, bolete, coral fungus, earthstar, gyromitra, hen of the woods, stinkhorn",
    "food": "bagel, burrito, carbonara, cheeseburger, fruit, guacamole, hotdog, ice cream, meat loaf, pizza, "
    "potpie, pretzel, trifle, vegetable",
}
"""Hypernyms, each with the suffixes of its members' names. They follow common usage, not
taxonomy: an ape is a "monkey"."""


def list_plurals(word: str) -> set[str]:
    """Return the possible regular English plurals of `word`."""
    if word.endswith(("s", "x", "z", "ch", "sh", "o")):
        return {word + "s", word + "es"}
    return {word + "s", re.sub(r"(?<=[^aeiou])y$", "ies", word)} - {word}


def list_other_spellings(name: str, version: int) -> set[str]:
    """Return `name` normalised, with one word respelt: "graywhale" for "grey whale"."""
    words = _split_words(name)
    pairs = [
        pair.split("/") for since, text in _SPELLINGS.items() if since <= version for pair in text.split()
    ]
    other = dict(pairs) | {second: first for first, second in pairs}
    return {_replace_word(words, i, other[word]) for i, word in enumerate(words) if word in other}


def list_general_names(name: str) -> set[str]:
    """Return normalised hypernyms: "foxhound", "hound", "dog" and "animal" for "English foxhound"."""
    words = _split_words(name)
    endings = {"".join(words[start:]) for start in range(len(words))}
    names = endings - {"".join(words)}
    while kinds := {kind for ending in endings for kind in _index_hypernyms().get(ending, ())}:
        names, endings = names | kinds, kinds
    return names


def find_similar_words(name: str, language: str, distance: int, *, common_only: bool) -> set[str]:
    """Return the normalised real words and phrases within `distance` edits of `name`, except its plural.

    With `common_only`, a phrase must replace one common word with another, as "sports bar" does. A rare
    replacement ("freight carr") or a replaced rare word ("basket hound") indicates a misspelling.
    """
    words = _split_words(name)
    neighbours = set(_find_neighbours("".join(words), language, distance))
    for i, word in enumerate(words):
        neighbours |= {
            _replace_word(words, i, other)
            for other in _find_neighbours(word, language, distance)
            if not common_only or {word, other} <= _load_common_words(language)
        }
    return neighbours


def _replace_word(words: list[str], i: int, word: str) -> str:
    return "".join([*words[:i], word, *words[i + 1 :]])


def _split_words(name: str) -> list[str]:
    """Return the normalised words of `name`, without a disambiguating part in brackets."""
    return [normalize_name(word) for word in re.findall(r"[^\s_-]+", name.partition(" (")[0])]


@cache
def _index_hypernyms() -> dict[str, list[str]]:
    kinds = defaultdict(list)
    for kind, members in _HYPERNYMS.items():
        for member in members.split(", "):
            kinds[normalize_name(member)].append(kind)
    return kinds


@cache
def _find_neighbours(word: str, language: str, distance: int) -> set[str]:
    inflections = {word, *list_plurals(word), word.removesuffix("s")}
    neighbours = set()
    for length in range(len(word) - distance, len(word) + distance + 1):
        candidates = _group_words_by_length(language).get(length, [])
        matches = process.extract(word, candidates, scorer=OSA.distance, score_cutoff=distance, limit=None)
        neighbours |= {other for other, _, _ in matches}
    return neighbours - inflections


@cache
def _group_words_by_length(language: str) -> dict[int, list[str]]:
    by_length = defaultdict(list)
    for word in _load_words(language):
        by_length[len(word)].append(word)
    return by_length


@cache
def _load_common_words(language: str) -> set[str]:
    return set(_load_words(language)[:_COMMON_WORD_COUNT])


@cache
def _load_words(language: str) -> list[str]:
    """Return normalised words by descending frequency; in English if `language` has no list."""
    from spellchecker import SpellChecker

    code = language.partition("-")[0].lower()
    counts = SpellChecker(code if code in SpellChecker.languages() else "en").word_frequency.dictionary
    # The lowest count marks words that the corpus lacks, such as "catt", which are more likely typos.
    rarest = min(counts.values())
    words = [word for word, count in counts.items() if count > rarest and word.isalpha()]
    return [
        word if word.isascii() else normalize_name(word)
        for word in sorted(words, key=lambda word: -counts[word])
    ]
