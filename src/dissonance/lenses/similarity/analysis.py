"""Score embeddings against people's judgments, and find where they differ."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.linalg import orthogonal_procrustes
from scipy.stats import rankdata

from dissonance.lenses.similarity.measures import Ratings, Triplets, compute_cosine_distances, compute_map
from dissonance.stats.bootstrap import VarianceComponents
from dissonance.stats.crossed import CrossedCovariance
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Interval, Records, Reference, Score
from dissonance.stats.t_tests import build_contrasts, compute_t_interval

MAX_IMAGES_SHOWN, MAX_DISAGREEMENTS = 300, 6


class Analysis(NamedTuple):
    records: Records
    upper_ceiling: float
    judgments: Ratings | Triplets
    embeddings: Mapping[str, np.ndarray]


class View(NamedTuple):
    """The percentile of each pair's dissimilarity, and each image's coordinates on a map."""

    matrix: np.ndarray
    points: np.ndarray
    disagreements: Sequence[Sequence[int]] = ()
    """For a model, the indices of a reference, people's choice and its own choice."""


def analyse_similarity(
    judgments: Ratings | Triplets, embeddings: Mapping[str, np.ndarray], pixels: np.ndarray | None
) -> Analysis:
    """Score and test `embeddings`, with `pixels` as the baseline."""
    chance, upper, mask, people = judgments.chance, np.nan, judgments.ceiling_mask, judgments.people
    statistics: dict[object, tuple[float, np.ndarray]] = {Reference.CHANCE: (chance, np.zeros(len(mask)))}
    if mask.any():
        (lower, terms), upper = judgments.compute_ceilings()
        # A person counts twice: once held out, and once among the others.
        terms += (np.bincount(people, terms) / np.bincount(people))[people]
        statistics[Reference.PEOPLE] = lower, terms
    if pixels is not None:
        statistics[Reference.BASELINE] = judgments.score_distances(compute_cosine_distances(pixels))
    # Each model is scored on all judgments and, for the test against people, on those of the ceiling.
    is_masked = mask.any() and not mask.all()
    for name, vectors in embeddings.items():
        statistics[name, False] = judgments.score_distances(distances := compute_cosine_distances(vectors))
        if is_masked:
            statistics[name, True] = judgments.score_distances(distances, mask)
    values, all_terms = zip(*statistics.values(), strict=True)
    covariance = CrossedCovariance(judgments.images, people, judgments.weights, np.column_stack(all_terms))

    def compute_variance(key: object, subtracted_key: object = None) -> VarianceComponents:
        coefficients = np.array([(k == key) - (k == subtracted_key) for k in statistics])
        return covariance.compute_variance(float(coefficients @ values), coefficients)

    def compute_interval(key: object) -> Interval:
        minimum = -1 if isinstance(judgments, Ratings) else 0
        return compute_t_interval(compute_variance(key), minimum, 1) if key in statistics else Interval()

    pairs = {(a, b): compute_variance((a, False), (b, False)) for a, b in combinations(embeddings, 2)}
    tests = build_contrasts(judgments.measure, Reference.MODEL, pairs)
    for kind in (kind for kind in Reference if kind in statistics):
        uses_mask = is_masked and kind is Reference.PEOPLE
        pairs = {(name, ""): compute_variance((name, uses_mask), kind) for name in embeddings}
        tests += build_contrasts(judgments.measure, kind, pairs)
    # Pixel distance can be below chance, and exceeding it then shows nothing.
    higher = {(test.kind, test.subject) for test in tests if test.verdict is Verdict.HIGHER}
    unsupported = {
        (Reference.BASELINE, n) for n in embeddings if (Reference.CHANCE, n) not in higher
    } & higher
    tests = [
        replace(t, verdict=Verdict.UNDECIDED) if (t.kind, t.subject) in unsupported else t for t in tests
    ]
    create_score = partial(
        Score,
        measure=judgments.measure,
        item_count=int(judgments.images.max()) + 1,
        chance=chance,
        baseline=compute_interval(Reference.BASELINE).value,
        baseline_name="pixel distance",
        people=compute_interval(Reference.PEOPLE),
    )
    scores = [create_score(subject=name, estimate=compute_interval((name, False))) for name in embeddings]
    return Analysis(Records.from_iterable([*scores, *tests]), upper, judgments, embeddings)


def compute_views(analysis: Analysis) -> tuple[np.ndarray, View, dict[str, View]]:
    """Return the most judged images in the order of people's clusters, and people's and each model's view."""
    judgments, counts = analysis.judgments, np.bincount(analysis.judgments.images.ravel())
    # Whole rows are selected, so that sparse data leave some judged pairs.
    rows = np.argsort(-counts[judgments.images].sum(axis=1), kind="stable")
    image_indices = pd.unique(judgments.images[rows].ravel())[:MAX_IMAGES_SHOWN]
    matrix = _rank_pairs(judgments.compute_matrix(len(counts))[np.ix_(image_indices, image_indices)])
    order = leaves_list(linkage(points := compute_map(matrix, 6), "average", optimal_ordering=True))
    image_indices = image_indices[order]
    people, models = View(matrix[np.ix_(order, order)], points[order, :2]), {}
    for name, vectors in analysis.embeddings.items():
        distances = compute_cosine_distances(vectors)
        points = compute_map(matrix := _rank_pairs(distances[np.ix_(image_indices, image_indices)]), 2)
        if isinstance(judgments, Triplets):
            triplets = judgments.find_disagreements(distances)
        else:
            triplets = image_indices[_find_rank_disagreements(people.matrix, matrix)]
        rotation, _ = orthogonal_procrustes(points, people.points)
        models[name] = View(matrix, points @ rotation, triplets[:MAX_DISAGREEMENTS].tolist())
    return image_indices, people, models


def _rank_pairs(matrix: np.ndarray) -> np.ndarray:
    matrix = np.where(np.eye(len(matrix)), np.nan, matrix)
    ranks = rankdata(matrix, nan_policy="omit").reshape(matrix.shape) / np.isfinite(matrix).sum()
    return np.where(np.eye(len(matrix)), 0, 100 * ranks)


def _find_rank_disagreements(people: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Rows of `View.disagreements` without a repeated image, by the smaller of the two margins in rank."""
    candidates = []
    for reference, (people_row, model_row) in enumerate(zip(people, model, strict=True)):
        margins = np.nan_to_num(np.minimum(people_row - people_row[:, None], model_row[:, None] - model_row))
        candidates.append((margins.max(), (reference, *divmod(int(margins.argmax()), len(margins)))))
    indices: list[int] = []
    for margin, triplet in sorted(candidates, reverse=True):
        if margin > 0 and {*triplet}.isdisjoint(indices):
            indices += triplet
    return np.array(indices, int).reshape(-1, 3)
