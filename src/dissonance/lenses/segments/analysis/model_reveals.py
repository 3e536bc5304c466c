"""The reveal task with models as observers: the segments that each needs under each ordering."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.lenses.segments.analysis.explicit import count_needed, read_ordering_records
from dissonance.lenses.segments.analysis.inputs import SegmentSettings
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL, select_winners
from dissonance.stats.accuracy import compute_wilson_interval
from dissonance.stats.bootstrap import ImageBootstrap
from dissonance.stats.inference import Verdict, adjust_holm
from dissonance.stats.power import compute_power_columns
from dissonance.stats.records import Records


@dataclass(frozen=True)
class ModelReveals:
    trials: pd.DataFrame
    """For each `observer`, `ordering` and `image`: the `segments` and `area` shown."""
    n_segments: int
    cells: pd.DataFrame
    """The mean segments needed by observer and ordering. `own` marks a model under its own ordering."""
    pairs: pd.DataFrame
    """For each observer and pair of orderings: their dissonance, signed difference, and the `quicker`."""
    curves: pd.DataFrame
    pending_orderings: Mapping[str, list[str]] = field(default_factory=dict)
    """By model, the orderings that it has not finished. They have no trials."""

    @cached_property
    def records(self) -> Records:
        """The segments needed under each ordering but the observer's own. The data set is the observer."""
        pairs = self.pairs[~self.pairs["own"]]
        by_observer = (
            read_ordering_records(cells, pairs[pairs["observer"] == observer], str(observer))
            for observer, cells in self.cells[~self.cells["own"]].groupby("observer")
        )
        return sum(by_observer, Records())

    def find_quickest(self, observer: str) -> str | None:
        """Find the ordering that is significantly quicker than every other, excluding the observer's own."""
        leader = self.records.select(dataset=observer).find_leader(Verdict.LOWER)
        return leader.subject if leader else None


def analyse_model_reveals(trials: pd.DataFrame, n_segments: int, settings: SegmentSettings) -> ModelReveals:
    """Analyse each observer separately, resampling images only."""
    cells, pairs, curves = [], [], []
    for name, rows in trials.assign(needed=count_needed(trials["segments"], n_segments)).groupby("observer"):
        observer = str(name)
        counts = _select_shared_images(rows.pivot(index="image", columns="ordering", values="needed"))
        areas = rows[rows["image"].isin(counts.index)].groupby("ordering")["area"].mean()
        bootstrap = settings.create_bootstrap(() for _ in counts.index)
        for ordering in counts:
            cell = {"observer": observer, "ordering": ordering, "own": ordering == observer}
            segments = counts[ordering].to_numpy()
            cells.append(
                cell
                | {"images": len(segments), "recognised": int((segments < n_segments).sum())}
                | bootstrap.estimate_mean(segments).to_row("segments", 1, n_segments)
                | {"area": areas[ordering]}
            )
            curves.append(pd.DataFrame(cell | _compute_curve(segments, n_segments)))
        pairs += [
            {"observer": observer, "a": a, "b": b, "own": observer in (a, b)}
            | _test_differences((counts[a] - counts[b]).to_numpy(), n_segments, bootstrap)
            for a, b in combinations(counts, 2)
        ]
    return ModelReveals(
        trials, n_segments, pd.DataFrame(cells), _correct_pairs(pairs), pd.concat(curves, ignore_index=True)
    )


def _select_shared_images(counts: pd.DataFrame) -> pd.DataFrame:
    """Keep the images that all orderings have, dropping the smallest orderings until there is one."""
    while counts.dropna().empty:
        counts = counts.drop(columns=counts.count().idxmin())
    return counts.dropna()


def _compute_curve(segments: np.ndarray, n_segments: int) -> dict[str, object]:
    steps = np.arange(1, n_segments)
    recognised = (segments <= steps[:, None]).sum(axis=1)
    low, high = compute_wilson_interval(recognised, np.array(len(segments)))
    return {"segments": steps, "share": recognised / len(segments), "share_low": low, "share_high": high}


def _test_differences(
    differences: np.ndarray, n_segments: int, bootstrap: ImageBootstrap
) -> dict[str, object]:
    difference = bootstrap.estimate_mean(differences)
    # Constant gaps have no standard error, so they get the sign test.
    sign_test_p = 0.5 ** (len(differences) - 1) if differences[0] else 1.0
    return {
        "images": len(differences),
        "a_sooner": int((differences < 0).sum()),
        "b_sooner": int((differences > 0).sum()),
        **bootstrap.estimate_mean(np.abs(differences) / n_segments).to_row("dissonance", 0, 1),
        **difference.to_row("difference", -n_segments, n_segments),
        "p": difference.p if np.ptp(differences) else sign_test_p,
        "variances": [difference.variances],
    }


def _correct_pairs(rows: list[dict[str, object]]) -> pd.DataFrame:
    """Correct as one family over all observers. A model's own ordering is fitted to it, so is not tested."""
    if not rows:
        return pd.DataFrame(columns=["observer", "a", "b", "own", "quicker"]).astype({"own": bool})
    pairs = pd.DataFrame(rows)
    pairs["p"] = pairs["p"].mask(pairs["own"])
    pairs["p_holm"] = adjust_holm(pairs["p"].to_numpy())
    pairs["quicker"] = select_winners(pairs, pairs["difference"] < 0, pairs["p_holm"]).mask(pairs["own"])
    return pairs.join(compute_power_columns(pairs.pop("variances"), pairs["quicker"] == CANNOT_TELL))
