"""Generate labelled cause-effect pairs that resemble real measurements.

A pair is sampled in three steps: a cause, a noisy mechanism, and measurement error. The error is the same for
both variables, and many causes are themselves effects, so the marginals carry little information on the
label.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator
from scipy import special

from dissonance.lenses.causality.measures import LABELS, Pair

Sampler = Callable[[Generator, int], np.ndarray]
Curve = Callable[[Generator, np.ndarray], np.ndarray]


def generate_pairs(pair_count: int, rng: Generator) -> Iterator[Pair]:
    """Yield pairs of the three classes in turn. Half of class 0 is independent, half is confounded."""
    for index in range(pair_count):
        label = LABELS[index % 3]
        name = f"generated-{index + 1}"
        pair = _sample_pair(rng, name, causal=label != 0)
        while pair.find_defect():
            pair = _sample_pair(rng, name, causal=label != 0)
        yield pair.swap_variables() if label == -1 or (label == 0 and rng.random() < 0.5) else pair


def _sample_pair(rng: Generator, name: str, *, causal: bool) -> Pair:
    n = int(min(max(rng.lognormal(np.log(550), 1.05), 40), 8000))
    common_cause = _sample_cause(rng, n)
    if causal or rng.random() < 0.5:
        a, b, categorical = _sample_cause_and_effect(rng, common_cause)
        b = b if causal else rng.permutation(b)
    else:
        a, b = (_sample_effect(rng, common_cause, _sample_log_uniform(rng, 0.2, 1.2)) for _ in range(2))
        (a, first), (b, second) = _discretize_effect(rng, a), _discretize_effect(rng, b)
        categorical = (first, second)
    a, b = (
        v if is_code else _add_measurement_error(rng, v)
        for v, is_code in zip((a, b), categorical, strict=True)
    )
    return Pair(name, a, b, int(causal), categorical=categorical)


def _sample_cause_and_effect(
    rng: Generator, cause: np.ndarray
) -> tuple[np.ndarray, np.ndarray, tuple[bool, bool]]:
    n, noise = len(cause), min(rng.lognormal(np.log(0.75), 0.85), 3)
    if rng.random() < 0.04:
        groups = _sample_groups(rng, n, rng.integers(2, 13))
        effect, is_code = _discretize_effect(
            rng, _sample_effect(rng, _standardize(rng.normal(size=12)[groups]), noise)
        )
        return groups.astype(float), effect, (True, is_code)
    effect = _sample_effect(rng, cause, noise)
    if rng.random() < 0.15:  # A confounder, in addition to the direct effect.
        confounder = _sample_entry(rng, _ROOTS)(rng, n)
        cause, effect = (v + rng.normal(0, 0.25) * _standardize(confounder) for v in (cause, effect))
    elif rng.random() < 0.2:  # The cause is measured with error.
        cause = cause + rng.normal(0, _sample_log_uniform(rng, 0.02, 0.3), n)
    if rng.random() < 0.07:  # The effect depends on the logarithm of the cause.
        cause = _add_skew(rng, cause)
    effect, is_code = _discretize_effect(rng, effect)
    return cause, effect, (False, is_code)


def _sample_cause(rng: Generator, n: int) -> np.ndarray:
    root = _standardize(_sample_entry(rng, _ROOTS)(rng, n))
    return _sample_effect(rng, root, _sample_log_uniform(rng, 0.2, 1.5)) if rng.random() < 0.18 else root


def _sample_effect(rng: Generator, cause: np.ndarray, noise: float) -> np.ndarray:
    """Sample a function of `cause`, plus noise of about `noise` times its standard deviation."""
    n, x = len(cause), _scale_to_unit(cause)
    signal = _standardize(_sample_entry(rng, _CURVES)(rng, 1 - x if rng.random() < 0.2 else x))
    signal = -signal if rng.random() < 0.3 else signal
    if rng.random() < 0.12:  # Subpopulations, each with its own slope and intercept.
        groups = _sample_groups(rng, n, rng.integers(2, 5))
        signal = signal * rng.lognormal(0, 0.35, 4)[groups] + rng.normal(0, 0.5, 4)[groups]
    error, kind = _sample_noise(rng, x), rng.random()
    if kind < 0.27:  # A positive quantity with multiplicative noise.
        level = signal - signal.min() + _sample_log_uniform(rng, 0.05, 3)
        effect = level * np.exp(min(noise / level.mean(), 0.9) * error.clip(-4, 4))
    elif kind < 0.7:  # Heteroscedastic noise, which depends on the signal or the cause.
        modulator = (
            _scale_to_unit(signal) if kind < 0.47 else _scale_to_unit(_sample_smooth_curve(rng, x, 1.0))
        )
        spread = (modulator + _sample_log_uniform(rng, 0.05, 1)) ** rng.uniform(0.5, 1.2)
        effect = signal + noise * error * spread / spread.mean()
    else:
        effect = signal + noise * error
    effect, transform_draw = _standardize(effect), rng.random()
    if transform_draw < 0.12:
        return _add_skew(rng, effect)
    if transform_draw < 0.18:  # Saturation, as of a percentage.
        return _standardize(np.tanh(rng.uniform(0.4, 1) * effect + rng.normal(0, 0.6)))
    return _standardize(np.maximum(effect, rng.uniform(-1.8, -0.3))) if transform_draw < 0.23 else effect


def _sample_noise(rng: Generator, x: np.ndarray) -> np.ndarray:
    """Sample standardised noise, whose distribution may depend on the cause `x`."""
    n = len(x)
    error = _standardize(_sample_entry(rng, _NOISES)(rng, n))
    if rng.random() < 0.25:  # The distribution varies with `x`.
        other = _standardize(_sample_entry(rng, _NOISES)(rng, n))
        error = np.where(rng.random(n) < _scale_to_unit(_sample_smooth_curve(rng, x, 1.0)), other, error)
    if rng.random() < 0.3:  # Observations come in batches (a site, a day) that share a range and an offset.
        k = int(_sample_log_uniform(rng, 5, 60))
        batches = (_scale_to_unit(x + rng.normal(0, _sample_log_uniform(rng, 0.03, 0.4), n)) * k).astype(int)
        error = error + rng.normal(0, _sample_log_uniform(rng, 0.3, 1.2), k + 1)[batches]
    return _standardize(error)


def _discretize_effect(rng: Generator, effect: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return `effect` unchanged or as counts, binary values or categories; and whether it is categorical."""
    kind = rng.random()
    if kind < 0.03:
        return rng.poisson(_sample_log_uniform(rng, 2, 60) * _scale_to_unit(effect)).astype(float), False
    if kind < 0.05:
        return (effect > rng.normal(0, 0.5)).astype(float), False
    if kind < 0.07:
        k = rng.integers(3, 9)
        utility = np.outer(effect, rng.normal(0, 1.5, k)) + rng.gumbel(size=(len(effect), k))
        return utility.argmax(axis=1).astype(float), True
    return effect, False


def _add_measurement_error(rng: Generator, values: np.ndarray) -> np.ndarray:
    """Standardise `values`, then add outliers and round, each at random."""
    values = _standardize(values)
    if rng.random() < 0.08:
        outliers = rng.integers(len(values), size=1 + int(len(values) * rng.uniform(0, 0.015)))
        values[outliers] += rng.normal(0, 2.5, len(outliers))
    return (
        np.rint(values * _sample_log_uniform(rng, 1.2, 12) + rng.random()) if rng.random() < 0.2 else values
    )


def _sample_entry(rng: Generator, table: list[tuple[float, Callable]]) -> Callable:
    """Sample an entry of `table`, whose weights sum to 100."""
    remainder = rng.random() * 100
    for share, entry in table:
        remainder -= share
        if remainder < 0:
            return entry
    return table[-1][1]


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _standardize(values: np.ndarray) -> np.ndarray:
    centred = values - values.sum() / len(values)
    return centred / ((centred @ centred / len(values)) ** 0.5 + 1e-12)


def _scale_to_unit(values: np.ndarray) -> np.ndarray:
    shifted = values - values.min()
    return shifted / (shifted.max() + 1e-12)


def _add_skew(rng: Generator, values: np.ndarray) -> np.ndarray:
    return _standardize(np.exp(rng.uniform(0.2, 1.1) * values.clip(-4, 4)))


def _sample_groups(rng: Generator, n: int, k: int | np.integer) -> np.ndarray:
    edges = rng.gamma(2, size=k).cumsum()
    return edges.searchsorted(rng.random(n) * edges[-1])


def _sample_mixture(rng: Generator, n: int) -> np.ndarray:
    groups = _sample_groups(rng, n, rng.integers(2, 6))
    return rng.normal(0, 1.6, 5)[groups] + rng.lognormal(-0.2, 0.45, 5)[groups] * rng.normal(size=n)


def _sample_levels(rng: Generator, n: int) -> np.ndarray:
    """Sample discrete levels of an experimental factor, evenly spaced or not."""
    k = int(_sample_log_uniform(rng, 2, 30))
    chosen = rng.integers(k, size=n) if rng.random() < 0.5 else _sample_groups(rng, n, k)
    return (np.arange(k, dtype=float) if rng.random() < 0.6 else rng.exponential(size=k).cumsum())[chosen]


def _sample_truncated_normal(rng: Generator, n: int) -> np.ndarray:
    return special.ndtri(rng.uniform(rng.uniform(0.01, 0.4), rng.uniform(0.85, 1), n))


def _sample_random_walk(rng: Generator, n: int) -> np.ndarray:
    return _standardize(rng.normal(size=n).cumsum()) + rng.normal(0, _sample_log_uniform(rng, 0.1, 1), n)


def _sample_smooth_curve(rng: Generator, x: np.ndarray, cycles: float) -> np.ndarray:
    """Evaluate at `x` a random sum of sinusoids of up to `cycles` cycles."""
    knots = np.linspace(0, 1, 48)
    phases = np.outer(knots, rng.uniform(0.1, cycles, 4)) + rng.random(4)
    return np.interp(x, knots, np.sin(2 * np.pi * phases) @ rng.normal(size=4))


def _sample_monotone_curve(rng: Generator, x: np.ndarray) -> np.ndarray:
    knots = np.linspace(0, 1, 48)
    return np.interp(x, knots, np.exp(0.7 * _sample_smooth_curve(rng, knots, 1.5)).cumsum())


def _subtract_threshold(rng: Generator, x: np.ndarray) -> np.ndarray:
    """Subtract a random threshold that lies within the range of `x`."""
    return x - x[:3].mean()


_ROOTS: list[tuple[float, Sampler]] = [
    (14, lambda rng, n: rng.normal(size=n)),
    (7, _sample_truncated_normal),
    (16, lambda rng, n: rng.random(n)),
    (8, lambda rng, n: rng.lognormal(0, rng.uniform(0.2, 1.2), n)),
    (8, lambda rng, n: rng.gamma(_sample_log_uniform(rng, 0.6, 8), size=n)),
    (13, lambda rng, n: rng.beta(_sample_log_uniform(rng, 0.7, 4), _sample_log_uniform(rng, 0.9, 6), n)),
    (2, lambda rng, n: rng.standard_t(rng.uniform(3, 8), n)),
    (18, _sample_mixture),
    (6, _sample_levels),
    (4, lambda rng, n: np.sin(2 * np.pi * rng.random(n)) + rng.normal(0, rng.uniform(0.1, 0.6), n)),
    (4, _sample_random_walk),
]

_CURVES: list[tuple[float, Curve]] = [
    (26, lambda rng, u: u),
    (13, lambda rng, u: u ** _sample_log_uniform(rng, 0.35, 3)),
    (7, lambda rng, u: np.log(u + _sample_log_uniform(rng, 0.01, 0.5))),
    (7, lambda rng, u: u / (u + _sample_log_uniform(rng, 0.03, 0.8))),
    (8, lambda rng, u: np.exp(rng.uniform(-6, 4) * u)),
    (8, lambda rng, u: np.tanh(_sample_log_uniform(rng, 2, 12) * _subtract_threshold(rng, u))),
    (
        5,
        lambda rng, u: np.logaddexp(
            0, rng.uniform(8, 40) * rng.choice((-1, 1)) * _subtract_threshold(rng, u)
        ),
    ),
    (4, lambda rng, u: _subtract_threshold(rng, u) ** 2),
    (4, lambda rng, u: np.exp(-((_subtract_threshold(rng, u) / rng.uniform(0.12, 0.5)) ** 2))),
    (3, lambda rng, u: np.sin(2 * np.pi * (_sample_log_uniform(rng, 0.6, 3) * u + rng.random()))),
    (7, lambda rng, u: _sample_smooth_curve(rng, u, 1.6)),
    (8, _sample_monotone_curve),
]

_NOISES: list[tuple[float, Sampler]] = [
    (48, lambda rng, n: rng.normal(size=n)),
    (14, lambda rng, n: rng.standard_t(rng.uniform(2.5, 8), n)),
    (17, lambda rng, n: rng.gamma(_sample_log_uniform(rng, 1, 10), size=n)),
    (5, lambda rng, n: -rng.gamma(_sample_log_uniform(rng, 1, 10), size=n)),
    (6, lambda rng, n: rng.beta(_sample_log_uniform(rng, 1, 4), _sample_log_uniform(rng, 1, 4), n)),
    (7, _sample_mixture),
    (3, _sample_random_walk),
]
