"""The similarity lens, against brute force, SciPy, rsatoolbox and published data."""

import json
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import loadmat
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from typer.testing import CliRunner

import dissonance as dn
from dissonance.cli.app import app
from dissonance.lenses.similarity.measures import compute_spearman_terms
from dissonance.stats.crossed import CrossedCovariance
from dissonance.stats.records import Reference

IMAGE_COUNT = 12
EMBEDDINGS, OTHER_EMBEDDINGS = np.random.default_rng(0).normal(size=(2, IMAGE_COUNT, 4))
DISTANCES = squareform(pdist(EMBEDDINGS, "cosine"))
PAIRS = pd.DataFrame(
    [(a, b, DISTANCES[a, b]) for a, b in combinations(range(IMAGE_COUNT), 2)],
    columns=["image_a", "image_b", "rating"],
)
seeded_examples = settings(max_examples=10, deadline=None, derandomize=True)


def compare(models=EMBEDDINGS, **judgments):
    return dn.compare_similarity(None, models, **judgments)


def get_values(result):
    score = result.records.scores[0]
    return [score.estimate.value, score.people.value, result.upper_ceiling]


def make_triplets(*rows, **columns):
    return pd.DataFrame(rows, columns=["reference", "chosen", "other"]).assign(**columns)


def write_images(directory, pattern="{:02}.png"):
    directory.mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 8, 8, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(directory / pattern.format(index))
    return directory


def test_objects_match_rsatoolbox(data):
    from rsatoolbox.inference import boot_noise_ceiling
    from rsatoolbox.rdm import RDMs
    from rsatoolbox.rdm import compare as compare_rdms

    people = loadmat(data / "objects/92_behavRDMs.mat", simplify_cells=True)["rdms_behav_92"]
    stimuli = loadmat(data / "objects/Kriegeskorte_Neuron2008_supplementalData.mat", simplify_cells=True)
    images = [stimulus["image"] for stimulus in stimuli["stimuli_92objs"]]
    matrices = np.array([person["RDM"] for person in people])
    embeddings = np.array([image[::20, ::20].ravel() - 128.5 for image in images])
    result = dn.compare_similarity(images, embeddings, dissimilarities=matrices)
    rho = compare_rdms(RDMs(pdist(embeddings, "cosine")[None]), RDMs(matrices), "spearman").mean()
    assert get_values(result) == pytest.approx(
        [rho, *boot_noise_ceiling(RDMs(matrices), "spearman")], abs=1e-9
    )
    assert result.records.scores[0].baseline == pytest.approx(0.02, abs=0.005)


def test_materials_ceilings_and_baseline(data):
    answers = json.loads((data / "materials/answers_processed_test.json").read_text())
    rows = np.array(answers["answers"])
    table = make_triplets(*rows, *rows[:, [0, 2, 1]], count=np.ravel(answers["agreement"], "F"))
    paths = sorted((data / "materials").glob("*/*.jpg"))
    result = dn.compare_similarity(paths, np.random.default_rng(0).normal(size=(100, 8)), triplets=table)
    (score,) = result.records.scores
    assert [score.baseline, *get_values(result)[1:]] == pytest.approx([0.65, 0.75, 0.84], abs=0.005)
    assert score.estimate.low < 0.5 < score.estimate.high


@seeded_examples
@given(st.integers(0, 1000), st.booleans())
def test_triplets_match_brute_force(seed, is_odd_one_out):
    rng = np.random.default_rng(seed)
    rows = rng.random((60, 6)).argsort()[:, :3].tolist()
    people, counts = rng.integers(0, 4, 60), rng.integers(1, 4, 60)
    options = [[frozenset(pair) for pair in combinations(row, 2)][: 2 + is_odd_one_out] for row in rows]
    expected = np.zeros((60, 4))
    for index, pairs in enumerate(options):
        others, everyone = Counter(), Counter()
        for other_pairs, person, count in zip(options, people, counts, strict=True):
            if set(other_pairs) == set(pairs):
                everyone[other_pairs[0]] += count
                others[other_pairs[0]] += count * (person != people[index])
        for column, preferences in enumerate([{pair: -DISTANCES[*pair] for pair in pairs}, others, everyone]):
            best = [pair for pair in pairs if preferences[pair] == max(preferences[p] for p in pairs)]
            expected[index, column] = (pairs[0] in best) / len(best)
        expected[index, 3] = others.total() > 0
    table = make_triplets(*rows, participant=people, count=counts)
    if is_odd_one_out:
        table = table.rename(columns={"reference": "image_a", "chosen": "image_b", "other": "odd"})
    ceilings = np.average(expected[:, 1:3], axis=0, weights=counts * expected[:, 3])
    assert get_values(compare(triplets=table)) == pytest.approx(
        [np.average(expected[:, 0], weights=counts), *ceilings]
    )


def test_odd_may_be_any_of_three_columns():
    rows = np.random.default_rng(0).random((50, IMAGE_COUNT)).argsort()[:, :3]
    short = pd.DataFrame(rows, columns=["image_a", "image_b", "odd"])
    full = pd.DataFrame(np.sort(rows), columns=["image1", "image2", "image3"]).assign(odd=rows[:, 2])
    assert (
        compare(triplets=full).records.scores[0].estimate
        == compare(triplets=short).records.scores[0].estimate
    )


@seeded_examples
@given(st.integers(0, 1000))
def test_sparse_tied_ratings_match_scipy(seed):
    rng = np.random.default_rng(seed)
    samples = [PAIRS.sample(size, random_state=rng).assign(participant=size) for size in (20, 30, 50)]
    ratings = [rng.normal(2 * sample["rating"]).round() for sample in samples]
    expected = np.mean([spearmanr(s["rating"], r).statistic for s, r in zip(samples, ratings, strict=True)])
    table = pd.concat(samples).assign(rating=np.concatenate(ratings))
    assert get_values(compare(ratings=table, scale="dissimilarity"))[0] == pytest.approx(expected)
    assert get_values(compare(ratings=table, scale="similarity"))[0] == pytest.approx(-expected)
    assert get_values(compare(ratings=table.rename(columns={"rating": "similarity"})))[0] == pytest.approx(
        -expected
    )


def test_spearman_influences_match_the_jackknife():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = rng.normal(2 * x).round()
    terms = compute_spearman_terms(x, y)
    jackknife = [
        299 * (terms.mean() - spearmanr(np.delete(x, i), np.delete(y, i)).statistic) for i in range(30)
    ]
    assert (terms - terms.mean())[:30] == pytest.approx(jackknife, abs=0.03)


@pytest.mark.parametrize("size", [2, 3])
def test_variance_matches_the_sum_over_dependent_observations(size):
    rng = np.random.default_rng(0)
    images, people = rng.random((400, 30)).argsort()[:, :size], rng.integers(0, 6, 400)
    terms = rng.normal(rng.normal(size=30)[images].sum(axis=1) + 2 * rng.normal(size=6)[people])
    terms -= terms.mean()
    is_dependent = (images[:, None, :, None] == images[:, None]).any(axis=(2, 3)) | (
        people[:, None] == people
    )
    variance = CrossedCovariance(images, people, np.ones(400), terms[:, None]).compute_variance(0, np.ones(1))
    assert variance.items + variance.people == pytest.approx(
        terms @ is_dependent @ terms / (1 - is_dependent.mean())
    )


def test_a_perfect_model_ranks_first_and_ties_with_its_copy():
    models = {"true": EMBEDDINGS, "copy": 2 * EMBEDDINGS, "other": OTHER_EMBEDDINGS}
    result = compare(models, dissimilarities=DISTANCES)
    assert [c.verdict for c in result.records.list_contrasts(Reference.MODEL)] == [
        "undecided",
        "higher",
        "higher",
    ]
    assert get_values(result) == pytest.approx([1, np.nan, np.nan], nan_ok=True)
    disagreements = result.tables["similarity_disagreements"]
    assert set(disagreements["model"]) == {"other"}
    reference, people_choice, model_choice = disagreements.iloc[:, 1:].to_numpy(int).T
    other_distances = squareform(pdist(OTHER_EMBEDDINGS, "cosine"))
    assert all(DISTANCES[reference, people_choice] < DISTANCES[reference, model_choice])
    assert all(other_distances[reference, people_choice] > other_distances[reference, model_choice])


@pytest.mark.parametrize("columns", [["reference", "chosen", "other"], ["image_a", "image_b", "odd"]])
def test_the_largest_margin_of_votes_is_listed_first(columns):
    embeddings = np.array([[1, 0], [0, 1], [1, 0.1], [-1, 0.1]])
    table = pd.DataFrame([(0, 1, 2), (0, 2, 1), (0, 3, 2), (1, 2, 0)], columns=columns).assign(
        count=[4, 3, 2, 1]
    )
    rows = compare(embeddings, triplets=table).tables["similarity_disagreements"]
    assert rows.iloc[:, 1:].to_numpy(int).tolist() == [[0, 3, 2], [0, 1, 2]]


def test_one_participant_has_no_ceiling_and_one_triplet_no_interval():
    result = compare(triplets=make_triplets((0, 1, 2), participant="a", count=3))
    assert result.tables["similarity"][["low", "high", "people"]].isna().all(axis=None)
    assert "too few data" in result.report.answer[0]


@pytest.mark.parametrize("kind", ["triplets", "ratings"])
def test_people_are_compared_on_the_judgments_that_they_share(kind):
    """The model and both people agree on the shared rows, and one person contradicts it on the others."""
    if kind == "ratings":
        shared = PAIRS[:20].rename(columns={"rating": "dissimilarity"})
        unshared = PAIRS[20:].assign(dissimilarity=-PAIRS["rating"])
    else:
        rows = [
            (a, *sorted((b, c), key=DISTANCES[a].item)) for a, b, c in combinations(range(IMAGE_COUNT), 3)
        ]
        shared, unshared = make_triplets(*rows[::2]), make_triplets(*np.array(rows)[1::2][:, [0, 2, 1]])
    table = pd.concat([shared.assign(participant="a"), pd.concat([shared, unshared]).assign(participant="b")])
    result = compare(**{kind: table})
    assert get_values(result)[0] < 0.7
    assert result.records.list_contrasts(Reference.PEOPLE)[0].difference.value == pytest.approx(0)


def test_unusable_ratings_are_reported():
    rows = pd.DataFrame({"image_a": [0, 0], "image_b": [0, 1], "rating": 1.0, "participant": ["a", "b"]})
    result = compare(ratings=pd.concat([PAIRS.assign(participant="a"), rows]), scale="dissimilarity")
    assert get_values(result)[0] == pytest.approx(1)
    assert [notice.split()[0] for notice in result.notices] == ["Participants", "Ratings"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one of `dissimilarities`"),
        ({"dissimilarities": DISTANCES[1:]}, r"shape \(11, 12\)"),
        ({"dissimilarities": np.triu(DISTANCES)}, r"not symmetric at \[0, 1\]"),
        ({"dissimilarities": np.where(DISTANCES[2, 5] == DISTANCES, np.nan, DISTANCES)}, r"\[2, 5\] is nan"),
        ({"dissimilarities": 1 - DISTANCES}, "matrix of similarities"),
        ({"dissimilarities": 0 * DISTANCES}, "same value for every pair"),
        ({"dissimilarities": "matrix.csv"}, "array of numbers"),
        ({"ratings": PAIRS}, "--scale similarity"),
        (
            {"ratings": PAIRS.rename(columns={"rating": "similarity"}), "scale": "dissimilarity"},
            "contradicts",
        ),
        ({"ratings": PAIRS.assign(rating=np.nan), "scale": "similarity"}, "rating is empty"),
        ({"triplets": make_triplets()}, "no rows"),
        ({"triplets": make_triplets((0, 1, 12))}, "no image '12'"),
        ({"triplets": make_triplets((0, 1, 2), (0, 1, 0))}, "row .*repeats an image"),
        ({"triplets": make_triplets((0, 1, 2), count=-1)}, "count is -1"),
        ({"triplets": make_triplets((0, 1, 2), count=0)}, "no votes"),
        ({"triplets": make_triplets((0, 1, 2), participant="")}, "participant is empty"),
        ({"triplets": PAIRS[:1].assign(image_c=2, odd=3)}, "odd is '3'"),
        ({"dissimilarities": DISTANCES, "models": []}, "`models` is empty"),
        ({"dissimilarities": DISTANCES, "models": "resnet18"}, "images=None"),
        ({"dissimilarities": DISTANCES, "models": EMBEDDINGS * np.nan}, "NaN"),
        ({"dissimilarities": DISTANCES, "models": [EMBEDDINGS] * 2}, "named 'embeddings'"),
        ({"dissimilarities": DISTANCES, "models": {"a": EMBEDDINGS, "b": EMBEDDINGS[1:]}}, "'b' have shape"),
    ],
)
def test_invalid_input(arguments, message):
    with pytest.raises(dn.DissonanceError, match=message):
        compare(**arguments)


def test_arrays_need_an_unambiguous_file_order(tmp_path):
    with pytest.raises(dn.DissonanceError, match="ambiguous"):
        dn.compare_similarity(
            write_images(tmp_path / "images", "{}.png"), EMBEDDINGS, dissimilarities=DISTANCES
        )


def test_command_aligns_embeddings_with_the_judged_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "images")
    np.save("mine.npy", EMBEDDINGS)
    PAIRS[PAIRS["image_a"] > 1][::-1].to_csv("ratings.csv", index=False)
    arguments = "similarity ratings.csv --images images --model mine.npy --scale dissimilarity"
    assert CliRunner().invoke(app, arguments.split(), catch_exceptions=False).exit_code == 0
    (row,) = pd.read_csv("similarity/similarity.csv").to_dict("records")
    assert list(row)[:7] == ["model", "measure", "value", "low", "high", "baseline", "people"]
    assert (row["model"], row["measure"], row["value"]) == ("mine", "spearman", pytest.approx(1))
    assert "mine matches" in (tmp_path / "similarity/index.html").read_text("utf-8")
