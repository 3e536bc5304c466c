"""Classify the same items with each representation, from all examples and from a few, and compare."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.lenses.grid.measures import (
    choose_k,
    choose_majority,
    compute_tsne,
    find_nearest,
    predict_with_redraws,
)
from dissonance.lenses.grid.read import EXAMPLE, ITEM, KNOWN
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.accuracy import (
    compute_binomial_p,
    compute_chance_variance,
    compute_difference_variance,
    compute_mcnemar_p,
    compute_paired_t_p,
    compute_wilson_interval,
    estimate_paired_difference,
)
from dissonance.stats.bootstrap import VarianceComponents
from dissonance.stats.inference import (
    SIGNIFICANCE_LEVEL,
    Verdict,
    adjust_holm,
    assign_verdicts,
    compute_percentile_interval,
    create_rng,
)
from dissonance.stats.power import PowerEstimate, compute_power_columns
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

MAX_MAPPED = 1200
MAX_ITEMS_SHOWN = 120
NEIGHBOURS_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Classification:
    """The machines' predictions and tests. `KnowledgeGrid` describes the tables."""

    accuracy: pd.DataFrame
    contrasts: pd.DataFrame
    trials: pd.DataFrame
    neighbours: pd.DataFrame

    @cached_property
    def records(self) -> Records:
        """Each machine's accuracy and test against chance, and the tests between machines."""
        records: list[Score | Contrast] = []
        for row in self.accuracy.to_dict("records"):
            labels = {"measure": "accuracy", "subject": row["machine"]}
            estimate, power = Interval.from_row(row, "accuracy"), PowerEstimate.from_row(row, "chance_")
            verdict = Verdict.HIGHER if row["above_chance"] else Verdict.UNDECIDED
            records += [
                Score(**labels, estimate=estimate, item_count=row["items"], chance=row["chance"]),
                Contrast(
                    **labels, kind=Reference.CHANCE, verdict=verdict, p_holm=row["chance_p_holm"], power=power
                ),
            ]
        records += [
            Contrast(
                measure="accuracy",
                subject=row["machine_a"],
                kind=Reference.MODEL,
                reference=row["machine_b"],
                verdict=Verdict(row["verdict"]),
                difference=Interval.from_row(row, "difference"),
                p=row["p"],
                p_holm=row["p_holm"],
                power=PowerEstimate.from_row(row),
            )
            for row in self.contrasts.to_dict("records")
        ]
        return Records.from_iterable(records)


@dataclass(frozen=True, eq=False, repr=False)
class Grid(Classification):
    images: pd.DataFrame
    map: pd.DataFrame


@dataclass(frozen=True, eq=False)
class _Machine:
    """One cell of the grid, and its rows in the tables."""

    name: str
    representation: str
    knowledge: str
    is_correct: np.ndarray
    """For each item, 1 or 0."""
    redrawn_accuracy: np.ndarray
    """Each item's accuracy over redraws of the examples."""
    accuracy: pd.DataFrame
    trials: pd.DataFrame
    neighbours: pd.DataFrame


def split_images(labels: pd.Series, examples: int, items: int | None, seed: int) -> pd.Series:
    """Assign each image a role, with equal counts of items and of examples in every class."""
    sizes = labels.value_counts()
    items = items or max(min(20, (sizes.min() - examples) // 2), 1)
    required_count = items + examples + 1
    if len(small_classes := sizes[sizes < required_count]):
        raise DissonanceError(
            f"Each class needs at least {required_count} images ({items} to classify, {examples} as "
            "examples, and one more), but "
            f"{format_list(f'{name!r} has {size}' for name, size in small_classes.items())}."
        )
    shuffled = labels.iloc[create_rng(seed, "split").permutation(len(labels))]
    rank = shuffled.groupby(shuffled).cumcount().reindex(labels.index)
    return pd.Series(np.select([rank < items, rank < items + examples], [ITEM, EXAMPLE], KNOWN), labels.index)


def compute_grid(
    images: pd.DataFrame,
    features: dict[str, np.ndarray],
    create_thumbnail: Callable[[int], str],
    seed: int,
    progress: Progress = ignore_progress,
) -> Grid:
    """Classify and map `images` (id, label, role). `features` and `create_thumbnail` use its row indices."""
    images = images[["id", "label", "role"]].reset_index(drop=True)
    progress("Neighbours and maps", 0, len(features))
    classified = classify(images, features, seed)
    neighbours, items = classified.neighbours, images.index[images["role"] == ITEM]
    visible_items = np.sort(create_rng(seed, "shown").permutation(items)[:MAX_ITEMS_SHOWN])
    has_thumbnail = images["id"].isin(
        neighbours.loc[neighbours["item"].isin(images["id"][visible_items]), "neighbour"]
    )
    has_thumbnail[visible_items] = True
    shuffled = create_rng(seed, "mapped").permutation(len(images))
    thumbnails_first = shuffled[np.argsort(~has_thumbnail.to_numpy()[shuffled], kind="stable")]
    mapped, maps = np.sort(thumbnails_first[: max(MAX_MAPPED, has_thumbnail.sum())]), []
    for done, (name, points) in enumerate(features.items(), 1):
        x, y = compute_tsne(points[mapped], seed).T.astype(float).round(4)
        maps.append(images.iloc[mapped].assign(representation=name, x=x, y=y))
        progress("Neighbours and maps", done, len(features))
    thumbnails = [create_thumbnail(row) if is_shown else "" for row, is_shown in enumerate(has_thumbnail)]
    return Grid(
        **vars(classified),
        images=images.assign(thumbnail=thumbnails),
        map=pd.concat(maps, ignore_index=True)[["representation", "id", "label", "role", "x", "y"]],
    )


def classify(images: pd.DataFrame, features: dict[str, np.ndarray], seed: int) -> Classification:
    """Evaluate two machines for each representation: one with all examples, and one with a few."""
    if non_finite := [name for name, points in features.items() if not np.isfinite(points).all()]:
        raise DissonanceError(f"{format_list(non_finite)} gave a feature that is not a finite number.")
    machines = [
        _evaluate_machine(name, points, images, seed, is_few_shot=is_few_shot)
        for name, points in features.items()
        for is_few_shot in (False, True)
    ]
    accuracy = pd.concat([machine.accuracy for machine in machines], ignore_index=True)
    return Classification(
        *add_verdicts(accuracy, _compare_machines(machines)),
        trials=pd.concat([machine.trials for machine in machines], ignore_index=True),
        neighbours=pd.concat([machine.neighbours for machine in machines], ignore_index=True),
    )


def add_verdicts(accuracy: pd.DataFrame, contrasts: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add the Holm-corrected tests against chance to `accuracy`, and verdicts to `contrasts`."""
    items, chance = accuracy["items"].to_numpy(), accuracy["chance"].to_numpy()
    p = adjust_holm(compute_binomial_p(np.rint(accuracy["accuracy"].to_numpy() * items), items, chance))
    accuracy = accuracy.assign(chance_p_holm=p, above_chance=p < SIGNIFICANCE_LEVEL)
    variances = [
        [compute_chance_variance(row.accuracy, row.items, row.chance)] for row in accuracy.itertuples()
    ]
    power_columns = compute_power_columns(pd.Series(variances), ~accuracy["above_chance"]).add_prefix(
        "chance_"
    )
    return (
        accuracy.assign(**power_columns),
        contrasts.assign(
            verdict=assign_verdicts(contrasts["difference"].to_numpy(), contrasts["p_holm"].to_numpy())
        ),
    )


def _evaluate_machine(
    name: str, points: np.ndarray, images: pd.DataFrame, seed: int, *, is_few_shot: bool
) -> _Machine:
    classes, labels = pd.factorize(images["label"], sort=True)
    ids, role = images["id"].to_numpy(), images["role"].to_numpy()
    items, all_examples = np.flatnonzero(role == ITEM), np.flatnonzero(role != ITEM)
    example_rows = np.flatnonzero(role == EXAMPLE) if is_few_shot else all_examples
    knowledge = str(len(example_rows)) if is_few_shot else "all"
    k = 1 if is_few_shot else choose_k(points[example_rows], classes[example_rows], create_rng(seed, "k"))
    distances, rows = find_nearest(
        points[items], points[example_rows], 1 if is_few_shot else max(k, NEIGHBOURS_SHOWN)
    )
    answers = choose_majority(classes[example_rows][rows[:, :k]])
    is_correct = redrawn_accuracy = (answers == classes[items]).astype(float)
    low, high = compute_wilson_interval(is_correct.sum(), np.array(len(is_correct)))
    cell = {"machine": f"{name}-{knowledge}", "representation": name, "knowledge": knowledge}
    score: dict[str, object] = {
        "examples": len(example_rows),
        "k": k,
        "items": len(items),
        "accuracy": is_correct.mean(),
        "accuracy_low": float(low),
        "accuracy_high": float(high),
        "balanced_accuracy": pd.Series(is_correct).groupby(classes[items]).mean().mean(),
        "chance": np.bincount(classes[items]).max() / len(items),
    }
    if is_few_shot:
        pool = points[all_examples], classes[all_examples]
        redrawn = (
            predict_with_redraws(points[items], *pool, classes[example_rows], create_rng(seed, "redraw"))
            == classes[items]
        )
        redrawn_accuracy = redrawn.mean(axis=0)
        low, high = compute_percentile_interval(redrawn.mean(axis=1))
        score |= {"redrawn": redrawn.mean(), "redrawn_low": float(low), "redrawn_high": float(high)}
    trials = {"observer": cell["machine"], "item": ids[items], "response": labels[answers]}
    trials |= {"truth": labels[classes[items]], "kind": "model"}
    neighbour_rows = example_rows[rows[:, :NEIGHBOURS_SHOWN]]
    neighbours = {
        "item": ids[items].repeat(neighbour_rows.shape[1]),
        "rank": np.indices(neighbour_rows.shape)[1].ravel() + 1,
    }
    neighbours |= {"neighbour": ids[neighbour_rows.ravel()], "label": labels[classes[neighbour_rows.ravel()]]}
    neighbours |= {"distance": distances[:, :NEIGHBOURS_SHOWN].ravel().astype(float)}
    tables = pd.DataFrame([cell | score]), pd.DataFrame(trials), pd.DataFrame(cell | neighbours)
    return _Machine(cell["machine"], name, knowledge, is_correct, redrawn_accuracy, *tables)


def _compare_machines(machines: list[_Machine]) -> pd.DataFrame:
    """Test pairs along rows and columns. A difference must also hold over redraws of the few examples."""
    pairs = list(combinations(machines, 2))
    pairs_by_factor = {
        "knowledge": [(a, b) for a, b in pairs if a.representation == b.representation],
        "representation": sorted(
            ((a, b) for a, b in pairs if a.knowledge == b.knowledge),
            key=lambda pair: pair[0].knowledge != "all",
        ),
    }
    table = pd.DataFrame(
        {"varies": factor} | _test_pair(a, b) for factor, pairs in pairs_by_factor.items() for a, b in pairs
    )
    table["p_holm"] = adjust_holm(np.maximum(table["p"], table["redrawn_p"]).to_numpy())
    return table.join(compute_power_columns(table.pop("variances"), table["p_holm"] >= SIGNIFICANCE_LEVEL))


def _test_pair(a: _Machine, b: _Machine) -> dict[str, object]:
    differences, redrawn = a.is_correct - b.is_correct, a.redrawn_accuracy - b.redrawn_accuracy
    difference, low, high = estimate_paired_difference(differences)
    variances = [compute_difference_variance(differences)]
    if variance := redrawn.var(ddof=1) / len(redrawn):
        variances.append(VarianceComponents(redrawn.mean(), variance, 0, len(redrawn), 0))
    return {
        "machine_a": a.name,
        "machine_b": b.name,
        "difference": difference,
        "difference_low": low,
        "difference_high": high,
        "p": compute_mcnemar_p(differences),
        "redrawn_difference": redrawn.mean(),
        "redrawn_p": compute_paired_t_p(redrawn) if redrawn.mean() * difference > 0 else 1.0,
        "variances": variances,
    }
