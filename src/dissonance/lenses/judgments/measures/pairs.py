"""The table of every pair of observers."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd
from scipy.sparse import hstack

from dissonance.lenses.judgments.measures.answers import (
    Answers,
    Mistakes,
    compute_kappa,
    compute_residuals,
    densify_if_filled,
    multiply_to_dense,
)
from dissonance.stats import consistency
from dissonance.stats.clusters import adjust_p_value
from dissonance.stats.inference import compute_ratio

_PAIRS_PER_BATCH = 1000


@dataclass
class _ConditionSums:
    """Sums over conditions, with pairs along the last axis."""

    items: np.ndarray
    conditions: np.ndarray
    conditions_with_kappa: np.ndarray
    kappa: np.ndarray
    squared_margins: np.ndarray
    """The squared distances from κ to its lower and upper limits."""
    bounds: np.ndarray
    moments: np.ndarray


def build_pair_table(answers: Answers, mistakes: Mistakes, resamples: int, seed: int) -> pd.DataFrame:
    """Every measure for each pair of observers who share enough stimuli; `a` and `b` are their rows.

    κ and its bounds are means over conditions, whose squared margins are added (Zou and Donner 2008). r is
    computed after subtracting each condition's mean.
    """
    errors = [densify_if_filled([matrix], matrix.nnz)[0] for matrix in (mistakes.by_answer, mistakes.any)]
    parts = []
    for rows in answers.split_blocks():
        indices, sums = _sum_conditions(answers, rows, resamples, seed)
        first, second = np.divmod(indices, len(answers) - rows.start)
        kappa, r = (
            compute_ratio(sums.kappa, sums.conditions_with_kappa),
            consistency.compute_pearson_r(sums.moments),
        )
        design_effects = _compute_design_effects(answers, first + rows.start, second + rows.start)
        below, above = compute_ratio(
            np.sqrt(sums.squared_margins * design_effects), sums.conditions_with_kappa
        )
        p_values = consistency.compute_pearson_p(r, np.rint(sums.items) - sums.conditions - 1)
        minimum, maximum = compute_ratio(sums.bounds, sums.conditions_with_kappa)
        same, both = (
            multiply_to_dense(matrix[rows], matrix[rows.start :]).ravel()[indices] for matrix in errors
        )
        columns = {
            "a": (first + rows.start).astype(np.int32),
            "b": (second + rows.start).astype(np.int32),
            "kappa": kappa,
            "kappa_low": np.maximum(kappa - below, -1),
            "kappa_high": np.minimum(kappa + above, 1),
            "kappa_min": minimum,
            "kappa_max": maximum,
            "r": r,
            "p": p_values if answers.clusters is None else adjust_p_value(p_values, design_effects),
            "same_wrong": compute_ratio(same, both),
            "items": np.rint(sums.items).astype(np.int32),
        }
        part = pd.DataFrame(columns)  # In single precision, since there may be millions of rows.
        parts.append(part.astype(dict.fromkeys(part.select_dtypes(float), np.float32)))
    return pd.concat(parts, ignore_index=True)


def _compute_design_effects(answers: Answers, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The design effect of each pair's κ, summed over conditions."""
    design_effects = np.ones(len(first))
    if answers.clusters is not None:
        conditions = answers.by_condition.values()
        ordered = answers.select_stimuli(np.argsort(answers.condition, kind="stable"))
        for start in range(0, len(first), _PAIRS_PER_BATCH):
            batch = slice(start, start + _PAIRS_PER_BATCH)
            residuals = [
                compute_residuals(c.compute_cells(first[batch], second[batch]), compute_kappa)
                for c in conditions
            ]
            design_effects[batch] = ordered.compute_design_effects(hstack(residuals, "csr"))
    return design_effects


def _sum_conditions(
    answers: Answers, rows: slice, resamples: int, seed: int
) -> tuple[np.ndarray, _ConditionSums]:
    """Return the flat indices of the compared pairs in `rows` × later observers, and their sums."""
    width = len(answers) - rows.start
    n = (rows.stop - rows.start) * width
    sums = _ConditionSums(
        items=np.zeros(n),
        conditions=np.zeros(n),
        conditions_with_kappa=np.zeros(n),
        kappa=np.zeros(n),
        squared_margins=np.zeros((2, n)),
        bounds=np.zeros((2, n)),
        moments=np.zeros((3, n)),
    )
    for condition_answers in answers.by_condition.values():
        first, second, tables = condition_answers.count_tables(rows)
        indices = (first - rows.start) * width + second - rows.start
        kappa = consistency.compute_kappa(tables)
        limits = np.array(consistency.compute_kappa_interval(tables, resamples, seed))
        sums.items[indices] += tables.sum(axis=0)
        sums.conditions[indices] += 1
        sums.conditions_with_kappa[indices] += ~np.isnan(kappa)
        sums.kappa[indices] += np.nan_to_num(kappa)
        sums.squared_margins[:, indices] += np.nan_to_num((limits - kappa) ** 2)
        sums.bounds[:, indices] += np.nan_to_num(consistency.compute_kappa_bounds(tables))
        sums.moments[:, indices] += consistency.compute_moments(tables)
    indices = np.flatnonzero(sums.items)
    return indices, _ConditionSums(*(getattr(sums, field.name)[..., indices] for field in fields(sums)))
