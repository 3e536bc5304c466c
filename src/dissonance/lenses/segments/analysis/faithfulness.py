"""Deletion and insertion (Petsiuk et al. 2018): orders of a grid's cells, and tests of their curves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.io.images import Fill, Size, resize_labels
from dissonance.io.segmentation import pool_map
from dissonance.lenses.segments.analysis.inputs import SegmentSettings
from dissonance.lenses.segments.analysis.verdicts import compute_checked_p, read_contrast
from dissonance.stats.inference import SIGNIFICANCE_LEVEL, adjust_holm, create_rng
from dissonance.stats.power import compute_power_columns
from dissonance.stats.records import Interval, Records, Reference, Score

INSERTION, DELETION = "insertion", "deletion"
GRID_SIDE, STEP_COUNT, RANDOM_ORDER_COUNT = 8, 16, 4
BASELINE = ""
"""The explainer name of the random orders. Real names are not empty."""
SHUFFLED = {INSERTION: "shuffled insertion", DELETION: "shuffled deletion"}
"""Each measure for the explainer's order of another image. Random orders scatter the cells, so any smooth or
central map can differ from them; a test against them must also hold against this control."""
CURVE_COLUMNS = ["explainer", "measure", "image", "step", "share", "probability"]


@dataclass(frozen=True)
class FaithfulnessProtocol:
    model: str
    model_notices: tuple[str, ...]
    fill: Fill
    grid_side: int
    step_count: int
    settings: SegmentSettings


@dataclass(frozen=True, eq=False)
class FaithfulnessResult:
    protocol: FaithfulnessProtocol
    curves: pd.DataFrame
    """`CURVE_COLUMNS`. `share` is the fraction of pixels that are inserted or deleted."""
    scores: pd.DataFrame
    """By explainer, measure and image: the area `value`, the `baseline` and the `shuffled` control."""
    summary: pd.DataFrame
    comparisons: pd.DataFrame
    """Tests of `a` minus `b`, which is `BASELINE` or another explainer."""

    @property
    def image_count(self) -> int:
        return self.scores["image"].nunique()

    @cached_property
    def records(self) -> Records:
        scores = (
            Score(
                measure=row["measure"],
                subject=row["explainer"],
                estimate=Interval(row["value"], row["low"], row["high"]),
                item_count=self.image_count,
                chance=row["baseline"],
            )
            for row in self.summary.to_dict("records")
        )
        contrasts = (
            read_contrast(row, row["measure"], "", Reference.MODEL if row["b"] else Reference.CHANCE)
            for row in self.comparisons.to_dict("records")
        )
        return Records(tuple(scores), tuple(contrasts))


def create_cells(size: Size, grid_side: int = GRID_SIDE) -> np.ndarray:
    """Number the cells of a grid over `size` pixels, row by row. A cell has at least one pixel."""
    rows, columns = (min(grid_side, side) for side in size)
    return resize_labels(np.arange(rows * columns).reshape(rows, columns), size)


def pool_on_cells(pixels: np.ndarray, size: Size, grid_side: int = GRID_SIDE) -> np.ndarray:
    """Compute a map's relative mean in each cell, rounded so that cells of a constant region are tied."""
    cells = create_cells(size, grid_side)
    means = pool_map(pixels, cells) / np.bincount(cells.ravel())
    return np.round(means / (np.abs(means).max() or 1), 9)


def create_orders(values: Mapping[str, np.ndarray], seed: int, image: str) -> list[tuple[str, np.ndarray]]:
    """Order the cells by each explainer's `values`, highest first with random ties; add random orders."""
    rng, cell_count = create_rng(seed, "faithfulness", image), len(next(iter(values.values())))
    tie_breaker = rng.permutation(cell_count)
    orders = [(name, np.lexsort([tie_breaker, -means])) for name, means in values.items()]
    return orders + [(BASELINE, rng.permutation(cell_count)) for _ in range(RANDOM_ORDER_COUNT)]


def pair_images(images: Sequence[str], seed: int) -> dict[str, str]:
    """Map each image to the next in a random cycle."""
    cycle = create_rng(seed, "faithfulness").permutation(sorted(images)).tolist()
    return dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))


def list_visible_counts(cell_count: int, step_count: int) -> np.ndarray:
    """The visible cells at each step. The counts are symmetric, so deletion is insertion in reverse order."""
    counts = np.arange(step_count // 2 + 1) * cell_count // step_count
    return np.union1d(counts, cell_count - counts)


def analyse_curves(curves: pd.DataFrame, protocol: FaithfulnessProtocol) -> FaithfulnessResult:
    """`curves` has `CURVE_COLUMNS`, and `order` to distinguish the random orders."""
    keys = ["explainer", "measure", "image"]
    by_order = curves.groupby([*keys, "order"])
    trapezoids = by_order["share"].diff() * (curves["probability"] + by_order["probability"].shift()) / 2
    areas = trapezoids.groupby([curves[key] for key in (*keys, "order")]).sum().groupby(keys).mean()
    explainers = [name for name in areas.index.unique("explainer") if name != BASELINE]
    scores = areas.drop(BASELINE).drop([*SHUFFLED.values()], level="measure").rename("value").reset_index()
    scores = scores.join(areas[BASELINE].rename("baseline"), on=["measure", "image"])
    shuffled_keys = pd.MultiIndex.from_frame(scores[keys].replace({"measure": SHUFFLED}))
    scores["shuffled"] = areas[shuffled_keys].to_numpy()
    bootstrap = protocol.settings.create_bootstrap(() for _ in areas.index.unique("image"))
    rows, tests = [], []
    for measure in (INSERTION, DELETION):
        means = {
            name: bootstrap.estimate_mean(areas[name, measure].to_numpy()) for name in (BASELINE, *explainers)
        }
        rows += [
            (name, measure, *means[name].to_row("value", 0).values(), means[BASELINE].value)
            for name in explainers
        ]
        for a, b in _iterate_pairs(explainers):
            difference = means[a] - means[b]
            test = {"measure": measure, "a": a, "b": b} | difference.to_row("difference")
            control = bootstrap.estimate_mean(areas[a, SHUFFLED[measure]].to_numpy())
            checks = [means[a] - control] if b == BASELINE else []
            variances = [estimate.variances for estimate in (difference, *checks)]
            tests.append(test | {"p": compute_checked_p(difference, checks), "variances": variances})
    summary = pd.DataFrame(rows, columns=["explainer", "measure", "value", "low", "high", "baseline"])
    curves = curves[curves["measure"].isin([INSERTION, DELETION])]
    mean_curves = curves.groupby([*keys, "step"], as_index=False)[["share", "probability"]].mean()
    return FaithfulnessResult(protocol, mean_curves, scores, summary, _correct_tests(pd.DataFrame(tests)))


def _iterate_pairs(explainers: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield from ((name, BASELINE) for name in explainers)
    yield from combinations(explainers, 2)


def _correct_tests(tests: pd.DataFrame) -> pd.DataFrame:
    """The tests against the baseline are one Holm family, and those between explainers another."""
    families = tests["b"] == BASELINE
    tests = tests.assign(p_holm=tests["p"].groupby(families).transform(adjust_holm))
    is_undecided = ~(tests["p_holm"] < SIGNIFICANCE_LEVEL)
    variances = tests.pop("variances").groupby(families)
    return tests.join(
        pd.concat(compute_power_columns(family, is_undecided[family.index]) for _, family in variances)
    )
