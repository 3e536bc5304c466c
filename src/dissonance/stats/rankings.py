"""Compare and aggregate partial rankings. A ranking lists items, best first."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral, Real
from typing import Literal

import numpy as np

from dissonance.errors import DissonanceError, format_list


def rbo(a: Sequence[Hashable], b: Sequence[Hashable], p: float = 0.9) -> float:
    """Extrapolated rank-biased overlap: how alike two rankings are, with most weight on their tops.

    Parameters
    ----------
    a, b : sequence
        Items, best first, each at most once. The two may differ in length and in their items.
    p : float, default 0.9
        The persistence, between 0 and 1. The lower it is, the more the first places count.

    Returns
    -------
    float
        From 0, with no item in common, to 1, where one ranking begins with the other.

    References
    ----------
    Webber, Moffat and Zobel (2010). A similarity measure for indefinite rankings. Equation 32.

    Examples
    --------
    >>> round(dn.rbo([3, 0, 7], [0, 3, 7]), 2)
    0.9
    """
    if not (isinstance(p, Real) and 0 < float(p) < 1):
        raise DissonanceError(f"p must lie between 0 and 1, not {p!r}.")
    try:
        has_duplicates = len(set(a)) < len(a) or len(set(b)) < len(b)
    except TypeError:
        raise DissonanceError(
            f"a={a!r:.40} and b={b!r:.40} must be lists of items, such as [3, 0, 7]."
        ) from None
    if has_duplicates:
        raise DissonanceError(
            f"{'a' if len(set(a)) < len(a) else 'b'} lists an item twice; expected distinct items."
        )
    short, long = sorted((len(a), len(b)))
    if not short:
        return float(not long)
    positions = {item: depth for depth, item in enumerate(a)}
    match_depths = [max(depth, positions[item]) for depth, item in enumerate(b) if item in positions]
    return _extrapolate(np.bincount(np.array(match_depths, int), minlength=long).cumsum(), short, p)


def compute_inclusion_probabilities(weights: np.ndarray) -> np.ndarray:
    """Row d has each item's chance of being among the first d + 1 drawn in proportion to `weights`.

    This is Rosén's (1997) approximation for draws without replacement, which is exact for equal weights.
    """
    times = np.geomspace(0.5 / weights.sum(), 25 / weights.min(), 400)
    drawn = -np.expm1(-np.outer(times, weights))
    depths = np.arange(1, len(weights) + 1)
    return np.column_stack([np.interp(depths, drawn.sum(axis=1), item) for item in drawn.T])


def compute_chance_rbo(length_a: int, length_b: int, inclusion: np.ndarray, p: float = 0.9) -> float:
    """The expected `rbo` of two lists drawn at random, given their `compute_inclusion_probabilities`."""
    short, long = sorted((length_a, length_b))
    overlap = (inclusion[:long] * inclusion[np.minimum(np.arange(long), short - 1)]).sum(axis=1)
    return _extrapolate(overlap, short, p)


def plackett_luce(
    rankings: Iterable[Sequence[int]],
    n_items: int,
    unranked: Literal["below", "absent"] = "below",
    prior: float = 0.1,
) -> np.ndarray:
    """Combine partial rankings into one worth for each item, by the Plackett-Luce model.

    Each place in a ranking is a choice among the items not yet placed.

    Parameters
    ----------
    rankings : iterable of sequences of int
        Each lists some of the items, best first.
    n_items : int
        The items are numbered from 0 to `n_items` − 1.
    unranked : {"below", "absent"}, default "below"
        Whether the items that a ranking leaves out lost every choice, as in clicks, or took no part,
        as in races.
    prior : float, default 0.1
        The fit maximises the log-likelihood minus `prior` × Σθ². With 0 it is the plain
        maximum-likelihood estimate, which does not exist for all data.

    Returns
    -------
    numpy.ndarray
        Each item's log-worth θ. They sum to zero, and their softmax is each item's chance of coming first.

    References
    ----------
    Plackett (1975). The analysis of permutations. Luce (1959). Individual Choice Behavior.

    Examples
    --------
    >>> worths = dn.plackett_luce([[2, 0], [2, 1, 0], [0]], n_items=4)
    >>> int(worths.argmin())
    3
    """
    if unranked not in ("below", "absent"):
        raise DissonanceError(f'unranked must be "below" or "absent", not {unranked!r}.')
    if not (isinstance(prior, Real) and 0 <= float(prior) < np.inf):
        raise DissonanceError(f"prior must be a number from 0, not {prior!r}.")
    if not isinstance(n_items, Integral) or n_items < 1:
        raise DissonanceError(f"n_items must be an integer from 1, not {n_items!r}.")
    if not isinstance(rankings, Iterable):
        raise DissonanceError(f"rankings must be a list of rankings, not {rankings!r:.60}.")
    winners, availability = _encode_choices(rankings, n_items, unranked)
    if not prior:
        _require_finite_estimate(winners, availability)
    wins = np.bincount(winners, minlength=n_items)

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
        worths = np.exp(theta - theta.max())
        totals = availability @ worths
        loss = (np.log(totals) + theta.max()).sum() - wins @ theta + prior * theta @ theta
        return loss, availability * worths / totals[:, None]

    theta = np.zeros(n_items)
    loss, shares = evaluate(theta)
    for _ in range(200):  # Newton's method; the loss is convex.
        expected = shares.sum(axis=0)
        # The constant constrains the sum of θ, which the likelihood does not identify.
        hessian = np.diag(expected + 2 * prior) - shares.T @ shares + 1 / n_items
        step = np.linalg.solve(hessian, wins - expected - 2 * prior * theta)
        if np.abs(step).max() < 1e-6:
            return np.round(theta + step, 9)  # Rounding makes items with identical data exactly tied.
        step /= max(1, np.abs(step).max() / 5)
        new_loss, shares = evaluate(theta + step)
        while new_loss > loss + 1e-9 * abs(loss):
            step /= 2
            new_loss, shares = evaluate(theta + step)
        theta, loss = theta + step, new_loss
    raise DissonanceError(f"The Plackett-Luce fit did not converge with prior={prior}. Use a larger prior.")


def reveal_order(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Items from the highest value down, with ties shuffled."""
    return np.lexsort((rng.random(np.shape(values)), -np.asarray(values)))


def _extrapolate(overlap: np.ndarray, short: int, p: float) -> float:
    depths = np.arange(1, len(overlap) + 1)
    agreement = (overlap + overlap[short - 1] * np.maximum(depths - short, 0) / short) / depths
    return float((1 - p) * agreement @ p ** (depths - 1.0) + agreement[-1] * p ** len(overlap))


def _encode_choices(
    rankings: Iterable[Sequence[int]], n_items: int, unranked: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index chosen at each step of `rankings`, and a mask of the items available."""
    winners = [np.empty(0, int)]
    availability: list[np.ndarray] = [np.empty((0, n_items))]
    for number, listed in enumerate(rankings, 1):
        try:
            ranking = np.asarray(listed)
        except ValueError:  # A ragged list, which the next check rejects.
            ranking = np.array(listed, object)
        if not ranking.size:
            continue
        if (
            ranking.ndim != 1
            or ranking.dtype.kind not in "iu"
            or ranking.min() < 0
            or ranking.max() >= n_items
        ):
            raise DissonanceError(f"Ranking {number} must list whole numbers from 0 to {n_items - 1}.")
        steps = np.arange(len(ranking))
        positions = np.full(n_items, n_items if unranked == "below" else -1)
        positions[ranking] = steps
        if (positions[ranking] != steps).any():
            raise DissonanceError(f"Ranking {number} lists an item twice.")
        winners.append(ranking.astype(int))
        availability.append(positions >= steps[:, None])
    return np.concatenate(winners), np.concatenate(availability)


def _require_finite_estimate(winners: np.ndarray, availability: np.ndarray) -> None:
    """Without a prior, a chain of wins must lead from every item to every other (Hunter 2004)."""
    from scipy.sparse.csgraph import connected_components

    beats = np.zeros((availability.shape[1],) * 2)
    np.add.at(beats, winners, availability)
    count, group = connected_components(beats, connection="strong")
    if count > 1:
        disconnected = np.flatnonzero(group != np.bincount(group).argmax())
        raise DissonanceError(
            f"With prior=0 there is no finite answer: items {format_list(disconnected)} only ever win, "
            "only ever lose, or never meet the rest. Leave them out, or use a prior above 0."
        )
