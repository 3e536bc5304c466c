"""Classify by Euclidean nearest neighbours, and map a representation with t-SNE."""

import numpy as np

K_CHOICES = (1, 3, 5, 9, 15, 25, 41, 65)
MAX_HELD_OUT = 2000
"""The maximum number of leave-one-out folds for choosing k."""
REDRAWS = 100
NEAR_DUPLICATE_CORRELATION = 0.98
_BLOCK_SIZE = 512


def find_near_duplicates(thumbnails: np.ndarray) -> np.ndarray:
    """Whether each RGB thumbnail's grey values correlate with those of a previous one, above the limit."""
    vectors = thumbnails.mean(axis=-1, dtype=np.float32).reshape(len(thumbnails), -1)
    vectors -= vectors.mean(axis=1, keepdims=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)  # A uniform image matches none.
    maxima = [
        np.tril(vectors[start : start + _BLOCK_SIZE] @ vectors[: start + _BLOCK_SIZE].T, start - 1).max(
            axis=1
        )
        for start in range(0, len(vectors), _BLOCK_SIZE)
    ]
    return np.concatenate(maxima) > NEAR_DUPLICATE_CORRELATION


def find_nearest(queries: np.ndarray, example_features: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and indices of each query's `k` nearest rows of `example_features`."""
    from sklearn.neighbors import NearestNeighbors

    return (
        NearestNeighbors(n_neighbors=min(k, len(example_features)), algorithm="brute")
        .fit(example_features)
        .kneighbors(queries)
    )


def choose_majority(classes: np.ndarray) -> np.ndarray:
    """Return the mode of each row of `classes`. Ties go to the first column, the nearest neighbour."""
    vote_counts = (classes[:, :, None] == classes[:, None, :]).sum(axis=2)
    return classes[np.arange(len(classes)), vote_counts.argmax(axis=1)]


def choose_k(example_features: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> int:
    """Choose the smallest k with the best leave-one-out accuracy."""
    held_out = rng.permutation(len(example_features))[:MAX_HELD_OUT]
    _, rows = find_nearest(example_features[held_out], example_features, K_CHOICES[-1] + 1)
    # With duplicate rows, an example need not be its own first neighbour.
    self_last = (rows == held_out[:, None]).argsort(axis=1, kind="stable")
    neighbour_classes = classes[np.take_along_axis(rows, self_last, axis=1)[:, :-1]]
    return max(
        K_CHOICES, key=lambda k: (choose_majority(neighbour_classes[:, :k]) == classes[held_out]).sum()
    )


def predict_with_redraws(
    queries: np.ndarray,
    example_features: np.ndarray,
    classes: np.ndarray,
    examples: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Predict by 1-NN, (draws, queries), from random draws with the class counts of `examples`."""
    labels, sizes = np.unique(examples, return_counts=True)
    members = [np.flatnonzero(classes == label) for label in labels]
    answers = np.empty((REDRAWS, len(queries)), int)
    for draw in range(REDRAWS):
        rows = np.concatenate(
            [rng.choice(pool, n, replace=False) for pool, n in zip(members, sizes, strict=True)]
        )
        answers[draw] = classes[rows][find_nearest(queries, example_features[rows], 1)[1][:, 0]]
    return answers


def compute_tsne(points: np.ndarray, seed: int) -> np.ndarray:
    """Embed `points` in the unit square, with one scale for both axes."""
    from sklearn.manifold import TSNE

    if not np.ptp(points, axis=0).any():
        return np.full((len(points), 2), 0.5)
    points = np.pad(points, ((0, 0), (0, int(points.shape[1] == 1))))
    perplexity = min(30, max((len(points) - 1) / 3, 1))
    coordinates = TSNE(perplexity=perplexity, max_iter=600, random_state=seed % 2**32).fit_transform(points)
    centre = (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
    return 0.5 + (coordinates - centre) / np.ptp(coordinates, axis=0).max()
