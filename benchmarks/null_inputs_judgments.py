"""Simulated null inputs for the judgments lens and the grid.

Each case takes a seed and returns, for each finding, whether the analysis claims it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import dissonance as dn
from dissonance.lenses.grid.analysis import classify, split_images
from dissonance.lenses.judgments.analysis.experiment import encode_experiment
from dissonance.lenses.judgments.analysis.groups import add_group_verdicts, analyse_groups
from dissonance.lenses.judgments.measures.bootstrap import TrialBootstrap
from dissonance.stats.inference import UNDECIDED

CLASSES = 3
RESAMPLES = 1000


def analyse_simulated_trials(p_correct: np.ndarray, n_models: int, rng: np.random.Generator) -> dn.Judgments:
    """`p_correct` is observers × items, models first, and NaN for unseen items. Errors are uniform."""
    observer, item = np.nonzero(~np.isnan(p_correct))
    error = np.where(
        rng.random(len(item)) < p_correct[observer, item], 0, rng.integers(1, CLASSES, len(item))
    )
    trials = {
        "observer": observer,
        "item": item,
        "response": (item + error) % CLASSES,
        "truth": item % CLASSES,
    }
    kind = np.where(observer < n_models, "model", "human")
    table, seed = pd.DataFrame(trials).assign(kind=kind), int(rng.integers(1 << 30))
    return dn.judgments(table, resamples=RESAMPLES, seed=seed, allow_other_answers=True)


def is_any_decided(verdicts: pd.Series) -> bool:
    return bool((verdicts != UNDECIDED).any())


def get_difference_claims(result: dn.Judgments) -> dict[str, bool]:
    """The findings that are false whenever all observers are alike."""
    return {
        "a model's consistency differs from people's": is_any_decided(result.models["gap_verdict"]),
        "one model errs more like people than another": is_any_decided(result.comparisons["verdict"]),
        "one model is more accurate than another": is_any_decided(result.comparisons["accuracy_verdict"]),
        "people differ in skill": bool(result.people["skill_differs"].any()),
        "a model leans towards a group": is_any_decided(result.leanings["verdict"]),
    }


def simulate_guessers(seed: int) -> dict[str, bool]:
    """Twelve people and three models guess on 48 items."""
    result = analyse_simulated_trials(np.full((15, 48), 1 / CLASSES), 3, np.random.default_rng(seed))
    return get_difference_claims(result) | {
        "consistency differs from chance": is_any_decided(result.models["kappa_verdict"])
    }


def simulate_equal_observers(seed: int) -> dict[str, bool]:
    """Six people of equal skill and three models that are each one more of them, on 120 unequal items."""
    rng = np.random.default_rng(seed)
    return get_difference_claims(
        analyse_simulated_trials(np.tile(expit(rng.normal(1, 1.5, 120)), (9, 1)), 3, rng)
    )


def simulate_sparse_design(seed: int, mean_log_odds: float) -> dict[str, bool]:
    """Sixty people of equal skill each see about 60 of 600 items. Three models, each one more, see all."""
    rng = np.random.default_rng(seed)
    p_correct = np.tile(expit(rng.normal(mean_log_odds, 2, 600)), (63, 1))
    p_correct[3:][rng.random((60, 600)) > 0.1] = np.nan
    return get_difference_claims(analyse_simulated_trials(p_correct, 3, rng))


def simulate_equal_groups(
    seed: int,
    sizes: Sequence[int],
    deviations: Sequence[float],
    mean_log_odds: float = 1,
    kind: str = "human",
) -> dict[str, bool]:
    """Groups of `sizes` choose the shape or the texture of 144 cue conflicts, each member on 48 to 144.

    Members' log-odds have the standard deviation in `deviations`. Groups with different deviations have equal
    expected accuracies only if `mean_log_odds=0`, and different κ. Each group also finds other items hard.
    With `kind="model"`, members see every item, and four people are added.
    """
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    skill = rng.normal(mean_log_odds, np.take(deviations, group))
    item_counts = rng.integers(48 if kind == "human" else 144, 145, len(group))
    if kind == "model":
        group, skill, item_counts = (
            np.r_[group, [-1] * 4],
            np.r_[skill, [1] * 4],
            np.r_[item_counts, [144] * 4],
        )
    observer, item = np.nonzero(np.arange(144) < item_counts[:, None])
    ease = rng.normal(0, 1.5, 144) + rng.normal(0, 0.5, (len(sizes) + 1, 144))
    is_right = rng.random(len(item)) < expit(skill[observer] + ease[group[observer], item])
    shape, texture = np.array([["cat", "dog"], ["dog", "cat"]])[:, item % 2]
    trials = pd.DataFrame(
        {
            "observer": observer,
            "kind": np.where(group[observer] < 0, "human", kind),
            "group": np.where(group[observer] < 0, "", group[observer].astype(str)),
            "item": [f"{s}{n // 6}-{t}{n % 6}.png" for s, t, n in zip(shape, texture, item, strict=True)],
            "response": np.where(is_right, shape, np.where(rng.random(len(item)) < 0.7, texture, "")),
            "truth": shape,
        }
    )
    experiment = encode_experiment("", trials.assign(condition="", set=""))
    is_person = (experiment.observers["kind"] == "human").to_numpy()
    tests = analyse_groups(experiment, TrialBootstrap(144, is_person, 300, seed, "")).comparisons
    add_group_verdicts(tests)
    return {
        f"groups differ in {measure}": is_any_decided(verdicts)
        for measure, verdicts in tests.groupby("measure")["verdict"]
        if measure != "kappa" or len({*deviations}) == 1
    }


def simulate_grid(seed: int, signal: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two representations that hold the class equally well, each with its own noise."""
    rng, classes = np.random.default_rng(seed), np.arange(180) % CLASSES
    images = pd.DataFrame({"id": np.arange(len(classes)).astype(str), "label": classes.astype(str)})
    images["role"] = split_images(images["label"], 3, None, seed)
    features = {name: rng.normal(size=(len(classes), 6)) + signal * np.eye(6)[classes] for name in "ab"}
    result = classify(images, features, seed)
    return result.accuracy, result.contrasts


def simulate_equal_representations(seed: int) -> dict[str, bool]:
    _, contrasts = simulate_grid(seed, signal=2)
    return {
        "representation matters": is_any_decided(
            contrasts["verdict"][contrasts["varies"] == "representation"]
        )
    }


def simulate_noise_features(seed: int) -> dict[str, bool]:
    accuracy, contrasts = simulate_grid(seed, signal=0)
    matters = {
        f"{varies} matters": is_any_decided(rows) for varies, rows in contrasts.groupby("varies")["verdict"]
    }
    return matters | {"a machine beats chance": bool(accuracy["above_chance"].any())}


CASES: dict[str, Callable[[int], dict[str, bool]]] = {
    "judgments: guessers": simulate_guessers,
    "judgments: equal people, and models that are more of them": simulate_equal_observers,
    "judgments: a sparse design, people 95% right": partial(simulate_sparse_design, mean_log_odds=4.4),
    "judgments: a sparse design, people 50% right": partial(simulate_sparse_design, mean_log_odds=0),
    "judgments: groups of 3 and 20, the small one more varied": partial(
        simulate_equal_groups, sizes=[3, 20], deviations=[1.5, 0.3], mean_log_odds=0
    ),
    "judgments: groups of 3 and 20 near the ceiling": partial(
        simulate_equal_groups, sizes=[3, 20], deviations=[1, 1], mean_log_odds=3.5
    ),
    "judgments: groups of 2, 12 and 12": partial(
        simulate_equal_groups, sizes=[2, 12, 12], deviations=[0.5] * 3
    ),
    "judgments: 3 and 5 seeds of one recipe": partial(
        simulate_equal_groups, sizes=[3, 5], deviations=[0.5] * 2, kind="model"
    ),
    "grid: equal representations": simulate_equal_representations,
    "grid: features that are noise": simulate_noise_features,
}
