"""Explicit dissonance (Zhang et al. 2019): the segments people need for recognition, by ordering."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.io.explanations import RANDOM
from dissonance.io.text import normalize_name
from dissonance.lenses.segments.analysis.inputs import SegmentSettings
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL, read_contrast, select_winners
from dissonance.stats.bootstrap import Estimate, ImageBootstrap, compute_influences
from dissonance.stats.inference import (
    SIGNIFICANCE_LEVEL,
    Verdict,
    adjust_holm,
    compute_percentile_interval,
    create_rng,
)
from dissonance.stats.power import compute_power_columns
from dissonance.stats.records import Interval, Records, Score

SEGMENTS_NEEDED = "segments_needed"
"""The measure of the reveal task's records. Their subject is an ordering, and their data set the observer."""
_PERMUTATION_COUNT = 200


@dataclass(frozen=True)
class ExplicitResult:
    simulated: bool
    n_people: int
    n_segments: int
    cells: pd.DataFrame
    """For each image and ordering: the number of people, their median and mean, and `recognised`."""
    difficulty: pd.DataFrame
    """For each image: its `difficulty`, and whether that exceeds `difficult_above`."""
    orderings: pd.DataFrame
    """Each ordering's mean of m(i, j), with its interval, over the images that all orderings have."""
    dissonance: pd.DataFrame
    """For each pair of orderings: their dissonance, its baseline (`floor`), and their signed difference."""
    curves: pd.DataFrame

    @cached_property
    def records(self) -> Records:
        """The segments needed under each ordering. The data set is "people"."""
        pairs = self.dissonance.rename(columns={"p_difference": "p_holm"})
        return read_ordering_records(self.orderings, pairs, "people")

    @property
    def quickest(self) -> str | None:
        """The ordering that needs significantly fewer segments than every other one."""
        leader = self.records.find_leader(Verdict.LOWER)
        is_first = leader and leader.item_count and leader.subject == self.orderings["ordering"].iloc[0]
        return leader.subject if leader and is_first else None

    @property
    def fewest_segments(self) -> str | None:
        """The ordering with the lowest mean, regardless of significance. None if several tie."""
        means = self.orderings["segments"]
        lowest = self.orderings.loc[np.isclose(means, means.min()), "ordering"]
        return lowest.item() if len(lowest) == 1 else None


def read_ordering_records(orderings: pd.DataFrame, pairs: pd.DataFrame, observer: str) -> Records:
    scores = (
        Score(
            measure=SEGMENTS_NEEDED,
            subject=row["ordering"],
            dataset=observer,
            estimate=Interval.from_row(row, "segments"),
            item_count=row["images"],
        )
        for row in orderings.to_dict("records")
    )
    contrasts = (read_contrast(row, SEGMENTS_NEEDED, observer) for row in pairs.to_dict("records"))
    return Records(tuple(scores), tuple(contrasts))


def count_needed(segments: pd.Series, n_segments: int) -> pd.Series:
    """Count the segments visible at the first correct guess. A failure counts as `n_segments`."""
    return segments.astype(float).fillna(n_segments)


def compute_medians(recognitions: pd.DataFrame, n_segments: int) -> pd.DataFrame:
    """Compute m(i, j), the median number of segments needed: images by orderings."""
    counts = count_needed(recognitions["segments"], n_segments)
    return counts.groupby([recognitions["image"], recognitions["ordering"]]).median().unstack()


def compute_difficulty(medians: pd.DataFrame) -> pd.Series:
    """Compute each image's minimum over all orderings but the random control."""
    orderings = [name for name in medians if normalize_name(str(name)) != RANDOM]
    return medians[orderings].min(axis=1).rename("difficulty")


def compute_dissonance_matrix(medians: pd.DataFrame, n_segments: int) -> pd.DataFrame:
    """Average |m(i, j) − m(i, k)| / `n_segments` over the images that both orderings have."""
    differences = pd.DataFrame({name: medians.sub(medians[name], axis=0).abs().mean() for name in medians})
    return differences.rename_axis(columns="ordering") / n_segments


def compute_permuted_difference(a: np.ndarray, b: np.ndarray, permutations: np.ndarray) -> float:
    """Average the absolute difference of two groups' medians over each row of `permutations`."""
    first, second = np.split(np.concatenate([a, b])[permutations], [len(a)], axis=1)
    return float(np.abs(np.median(first, axis=1) - np.median(second, axis=1)).mean())


def estimate_recognition_curve(
    final_counts: np.ndarray, is_recognised: np.ndarray, weights: np.ndarray, max_count: int
) -> np.ndarray:
    """Estimate the Kaplan-Meier share recognised by 1 to `max_count` segments, for each row of `weights`.

    A trial ends with `final_counts` segments visible, and is censored unless `is_recognised`.
    """
    steps = np.arange(1, max_count + 1)
    at_risk = weights @ (final_counts[:, None] >= steps)
    events = weights @ ((final_counts[:, None] == steps) & is_recognised[:, None])
    return 1 - np.cumprod(1 - events / np.maximum(at_risk, 1e-12), axis=1)


def analyse_recognitions(
    recognitions: pd.DataFrame, labels: Mapping[str, str], n_segments: int, settings: SegmentSettings
) -> ExplicitResult:
    trials = recognitions.assign(needed=count_needed(recognitions["segments"], n_segments))
    medians = _MedianEstimator(trials, n_segments, settings)
    difficulty = compute_difficulty(medians.table).dropna()
    is_difficult = difficulty > settings.difficult_above
    pairs = pd.DataFrame([medians.compare_orderings(a, b) for a, b in combinations(medians.table, 2)])
    return ExplicitResult(
        simulated=bool(trials["simulated"].any()),
        n_people=trials["participant"].nunique(),
        n_segments=n_segments,
        cells=_aggregate_cells(trials, labels, n_segments, is_difficult),
        difficulty=difficulty.reset_index().assign(difficult=is_difficult.to_numpy()),
        orderings=medians.summarise_orderings(),
        dissonance=_correct_pairs(pairs) if len(pairs) else pairs,
        curves=_build_curve_table(trials, n_segments, medians.bootstrap),
    )


class _MedianEstimator:
    """Estimates means of m(i, j), resampled over images and people."""

    def __init__(self, trials: pd.DataFrame, n_segments: int, settings: SegmentSettings) -> None:
        self.table = compute_medians(trials, n_segments)
        self._n_segments, self._seed = n_segments, settings.seed
        self._image = self.table.index.get_indexer(trials["image"])
        self._ordering, self._needed = trials["ordering"].to_numpy(), trials["needed"].to_numpy()
        self._groups = trials.groupby(["image", "ordering"]).indices
        self._jackknife = np.zeros(len(trials))
        for rows in self._groups.values():
            self._jackknife[rows] = _compute_jackknife_medians(self._needed[rows])
        people = list(trials["participant"])
        self.bootstrap = ImageBootstrap(
            len(self.table), self._image, people, settings.resamples, settings.seed
        )

    def summarise_orderings(self) -> pd.DataFrame:
        medians, n = self.table, self._n_segments
        shared = medians.where(medians.notna().all(axis=1), axis=0)
        rows = [
            {"ordering": name, "images": shared[name].count(), "recognised": (medians[name] < n).sum()}
            | self._estimate_mean(shared[name].to_numpy(), self._jackknife, [name]).to_row("segments", 1, n)
            for name in medians
        ]
        return pd.DataFrame(rows).sort_values("segments", ignore_index=True)

    def compare_orderings(self, a: str, b: str) -> dict[str, object]:
        first, second, n = self.table[a].to_numpy(), self.table[b].to_numpy(), self._n_segments
        differences = first - second
        jackknife = np.where(
            self._ordering == a, self._jackknife - second[self._image], first[self._image] - self._jackknife
        )
        signed = self._estimate_mean(differences, jackknife, [a, b])
        absolute = self._estimate_mean(np.abs(differences) / n, np.abs(jackknife) / n, [a, b])
        baseline = self.bootstrap.estimate_mean(self._compute_permuted_differences(a, b) / n)
        excess = absolute - baseline
        return {
            "a": a,
            "b": b,
            "images": absolute.n_items,
            **absolute.to_row("dissonance", 0, 1),
            "floor": baseline.value,
            **excess.to_row("excess", -baseline.value, 1 - baseline.value),
            "p_excess": excess.p,
            **signed.to_row("difference", -n, n),
            "p_difference": signed.p,
            "variances": [signed.variances],
            "excess_variances": [excess.variances],
        }

    def _estimate_mean(self, values: np.ndarray, jackknife: np.ndarray, orderings: list[str]) -> Estimate:
        """`jackknife` has, for each trial, the value of its image without that trial."""
        influence = np.full(len(jackknife), np.nan)
        for (_, ordering), rows in self._groups.items():
            if ordering in orderings:
                influence[rows] = compute_influences(jackknife[rows])
        return self.bootstrap.estimate_mean(values, influence)

    def _compute_permuted_differences(self, a: str, b: str) -> np.ndarray:
        differences = np.full(len(self.table), np.nan)
        for index, image in enumerate(self.table.index):
            if (image, a) in self._groups and (image, b) in self._groups:
                first, second = (self._needed[self._groups[image, name]] for name in (a, b))
                draws = create_rng(self._seed, "floor").random((_PERMUTATION_COUNT, len(first) + len(second)))
                differences[index] = compute_permuted_difference(first, second, draws.argsort(axis=1))
        return differences


def _compute_jackknife_medians(counts: np.ndarray) -> np.ndarray:
    others = np.broadcast_to(counts, (len(counts),) * 2)[~np.eye(len(counts), dtype=bool)]
    return np.median(others.reshape(len(counts), -1), axis=1) if len(counts) > 1 else counts


def _correct_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    pairs[["p_excess", "p_difference"]] = pairs[["p_excess", "p_difference"]].apply(adjust_holm)
    pairs["quicker"] = select_winners(pairs, pairs["difference"] < 0, pairs["p_difference"])
    has_excess = pairs["excess"] > 0
    pairs["above_baseline"] = (pairs["p_excess"] < SIGNIFICANCE_LEVEL) & has_excess
    signed = compute_power_columns(pairs.pop("variances"), pairs["quicker"] == CANNOT_TELL)
    excess = compute_power_columns(pairs.pop("excess_variances"), ~pairs["above_baseline"] & has_excess)
    return pairs.join(signed).join(excess.add_prefix("excess_"))


def _aggregate_cells(
    trials: pd.DataFrame, labels: Mapping[str, str], n_segments: int, is_difficult: pd.Series
) -> pd.DataFrame:
    is_recognised = trials["needed"] < n_segments
    trials = trials.assign(
        uncovered=trials["needed"].where(is_recognised), seconds=trials["seconds"].where(is_recognised)
    )
    cells = trials.groupby(["image", "ordering"], as_index=False).agg(
        people=("needed", "size"),
        median=("needed", "median"),
        mean=("needed", "mean"),
        uncovered=("uncovered", "mean"),
        seconds=("seconds", "mean"),
        rating=("rating", "median"),
    )
    ratings = trials.groupby(["image", "ordering"])["rating"].value_counts(normalize=True).astype(float)
    entropy = (ratings * np.log2(1 / ratings)).groupby(["image", "ordering"]).sum().rename("rating_entropy")
    return (
        cells.join(entropy, on=["image", "ordering"])
        .astype({"rating": float})
        .assign(
            label=cells["image"].map(labels),
            recognised=cells["median"] < n_segments,
            split=cells["image"].map(is_difficult.map({False: "easy", True: "difficult"})),
        )
    )


def _build_curve_table(trials: pd.DataFrame, n_segments: int, bootstrap: ImageBootstrap) -> pd.DataFrame:
    """Censor a failure at its `shown` count, or at the maximum over all trials if that is missing."""
    is_recognised = (trials["needed"] < n_segments).to_numpy()
    counts = trials["needed"].where(is_recognised, trials["shown"].astype(float).clip(upper=n_segments - 1))
    max_count = int(counts.max()) if counts.max() >= 1 else n_segments - 1
    counts = counts.fillna(max_count).to_numpy()
    groups = trials.groupby("ordering").indices

    def estimate_curves(weights: np.ndarray) -> np.ndarray:
        curves = [
            estimate_recognition_curve(counts[rows], is_recognised[rows], weights[:, rows], max_count)
            for rows in groups.values()
        ]
        return np.hstack(curves)

    batches = (slice(start, start + 100) for start in range(0, bootstrap.resamples, 100))
    low, high = compute_percentile_interval(
        np.vstack([estimate_curves(bootstrap.compute_cell_weights(batch)) for batch in batches])
    )
    index = pd.MultiIndex.from_product(
        [list(groups), range(1, max_count + 1)], names=["ordering", "segments"]
    )
    return index.to_frame(index=False).assign(
        share=estimate_curves(np.ones((1, len(trials))))[0], share_low=low, share_high=high
    )
