"""Correlate the known models' scores with their ImageNet accuracy, within and across families."""

import numpy as np
import pandas as pd
from scipy import special

from dissonance.scorecards.reference import tabulate_models
from dissonance.stats.consistency import compute_pearson_p
from dissonance.stats.inference import adjust_holm, assign_verdicts

WITHIN, ACROSS = "within families", "across families"
_MIN_DEGREES_OF_FREEDOM = 2
"""Fisher's interval for r needs this many."""


def add_model_columns(scores: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of `scores` whose model has an `imagenet_accuracy`, and add that and its `family`."""
    return scores.merge(tabulate_models()[["model", "family", "imagenet_accuracy"]].dropna())


def correlate_with_accuracy(scores: pd.DataFrame) -> pd.DataFrame:
    """Test Pearson's r of the deviations from each family's means, and of those means.

    A family's models are not independent, so `r_overall`, over all models, has no test.
    """
    rows = []
    for key, models in add_model_columns(scores).groupby(["dataset", "measure"], sort=False):
        points = models.set_index("family")[["imagenet_accuracy", "value"]]
        families = points.groupby("family")
        for scope, sample, degrees_of_freedom in (
            (WITHIN, points - families.transform("mean"), len(points) - families.ngroups - 1),
            (ACROSS, families.mean(), families.ngroups - 2),
        ):
            if degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM:
                r, overall = (np.corrcoef(table.T)[0, 1] for table in (sample, points))
                margin = special.ndtri(0.975) / np.sqrt(degrees_of_freedom - 1)
                limits = np.tanh(np.arctanh(r) + np.array([-margin, margin]))
                p = float(compute_pearson_p(r, np.array(degrees_of_freedom)))
                rows.append((*key, scope, len(points), families.ngroups, overall, r, *limits, p))
    columns = ["dataset", "measure", "scope", "models", "families", "r_overall", "r", "r_low", "r_high", "p"]
    table = pd.DataFrame(rows, columns=columns)
    corrected = adjust_holm(table["p"].to_numpy())
    return table.assign(p_holm=corrected, verdict=assign_verdicts(table["r"].to_numpy(), corrected))
