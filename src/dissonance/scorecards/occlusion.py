"""Recognition of manipulated images. Every model answers through the same head on its embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dissonance import inference
from dissonance.inference.thumbnails import compute_thumbnails
from dissonance.lenses.judgments.analysis.conditions import score_conditions
from dissonance.report.results import Reportable
from dissonance.scorecards.outputs import Answers, Outputs
from dissonance.scorecards.protocol import Analysis, EmbeddingDataset, PreparedModel, RunOptions
from dissonance.stats.influence import linearize_kappa, linearize_mean
from dissonance.stats.ranks import PairedSample
from dissonance.stats.records import Records

if TYPE_CHECKING:
    from dissonance.inference.cache import CountProgress
    from dissonance.report.document import Report

FOLD_COUNT = 5
CONTROL = "control"
_THUMBNAIL_SIZE = (28, 28)
_OCCLUDERS = {"blobs": "blobs", "deletion": "deletion", "partial_viewing": "occluder"}
"""Each occluder's directory, by its name in the trials."""
CONDITIONS = pd.DataFrame(
    [
        (CONTROL, "control", "none", "none"),
        *(
            (
                f"occlusion_{size}_{name}_{level}",
                f"occlusion/{size}/{directory}/{level}",
                f"{name}, {size}".replace("_", " "),
                level,
            )
            for size in ("few_large", "many_small")
            for name, directory in _OCCLUDERS.items()
            for level in ("low", "high")
        ),
        *((f"clutter_{level}", f"clutter/{level}_clutter", "clutter", level) for level in ("light", "heavy")),
        *(
            (f"scrambling_{level}", f"phase_scrambling/{level}", "phase scrambling", level)
            for level in ("highpass", "lowpass")
        ),
    ],
    columns=["condition", "directory", "manipulation", "level"],
)
_OBJECT_PATTERN = (
    r"(?P<object>(?P<truth>banana|bird|building|bus|cat|firehydrant|person|tree)(?P<number>\d+))$"
)


@dataclass(frozen=True, eq=False)
class OcclusionData:
    trials: pd.DataFrame
    """People's `observer`, `item` and `correct`."""
    items: pd.DataFrame
    """The `path`, `condition`, `object`, `truth` and `fold`, indexed by item."""

    @property
    def images(self) -> list[inference.LazyImage]:
        return [inference.LazyImage.from_file(path) for path in self.items["path"]]

    def classify_embeddings(self, embeddings: np.ndarray) -> Answers:
        """Classify each item by a head that is fitted to the control images of the other folds."""
        from dissonance.models.heads import predict_held_out  # Deferred, since it imports torch.

        truth, folds, conditions = (self.items[name].to_numpy() for name in ("truth", "fold", "condition"))
        predictions = predict_held_out(embeddings, truth, folds, conditions == CONTROL)
        return dict(zip(self.items.index, predictions.tolist(), strict=True))

    @cached_property
    def pixel_answers(self) -> Answers:
        return self.classify_embeddings(compute_thumbnails(self.images, _THUMBNAIL_SIZE) / 255)


@dataclass(frozen=True, repr=False, eq=False)
class OcclusionResult(Reportable):
    scores: Records
    accuracies: pd.DataFrame
    """By `observer`, `manipulation` and `level`."""
    credit: str
    notices: Sequence[str]

    @property
    def records(self) -> Records:
        return self.scores

    def _build_report(self) -> "Report":
        from dissonance.scorecards.report.occlusion import build_report

        return build_report(self.scores, self.accuracies, self.credit, self.notices)


@dataclass(frozen=True, kw_only=True)
class OcclusionDataset(EmbeddingDataset[OcclusionData, Answers]):
    output_field = "answers"
    item_noun = "object"

    def load(self, directory: Path, outputs: Outputs) -> OcclusionData:
        root, paths = directory / self.publication.repository, self.list_paths(directory)
        images = [path for path in paths if path.suffix == ".png"]
        conditions = dict(zip(CONDITIONS["directory"], CONDITIONS["condition"], strict=True))
        items = pd.Series([path.stem for path in images]).str.extract(_OBJECT_PATTERN)
        items = items.assign(
            path=pd.Series(images),
            condition=[conditions[path.parent.relative_to(root / "stimuli").as_posix()] for path in images],
            fold=items["number"].astype(int) % FOLD_COUNT,
        )
        # The column `file` matches few stimuli, and `prediction` is sometimes a key. `acc` is reliable.
        rows = pd.read_csv(root / "data/human_data.csv", usecols=["subj", "task", "image", "acc"])
        trials = pd.DataFrame(
            {"observer": rows["subj"], "item": rows["task"] + "/" + rows["image"], "correct": rows["acc"]}
        )
        return OcclusionData(
            trials, items.set_index((items["condition"] + "/" + items["object"]).rename("item"))
        )

    def infer(
        self, data: OcclusionData, prepared: PreparedModel, options: RunOptions, progress: "CountProgress"
    ) -> tuple[Answers, list[str]]:
        embeddings, notices = self.embed_images(data.images, prepared, options, progress)
        return data.classify_embeddings(embeddings), notices

    def analyse(
        self,
        data: OcclusionData,
        outputs: Mapping[str, Answers],
        options: RunOptions,
        notices: Sequence[str] = (),
    ) -> Analysis:
        baselines = {"a head on pixels": data.pixel_answers}
        records, accuracies = score_conditions(data.trials, data.items, outputs, baselines)
        accuracies = CONDITIONS.drop(columns="directory").merge(accuracies)
        result = OcclusionResult(records, accuracies, self.credit, notices)
        values = {name: self.encode_output(data, answers) for name, answers in outputs.items()}
        return Analysis(result, self.relabel_records(records, {n: n for n in outputs}), item_values=values)

    def encode_output(self, data: OcclusionData, output: Answers) -> np.ndarray:
        """Whether each answer is correct."""
        return data.items.index.map(output) == data.items["truth"].to_numpy()

    def build_samples(
        self, data: OcclusionData, item_values: Mapping[str, np.ndarray]
    ) -> dict[str, PairedSample]:
        cells = data.trials.groupby(["item", "observer"], as_index=False)["correct"].mean()
        cells = cells[cells["item"].isin(data.items.index)].dropna()
        indices, people = data.items.index.get_indexer(cells["item"]), pd.factorize(cells["observer"])[0]
        objects, conditions = (pd.factorize(data.items[name])[0] for name in ("object", "condition"))
        marks = {name: values.astype(float) for name, values in item_values.items()}
        accuracies = {name: linearize_mean(mark) for name, mark in marks.items()}
        kappas = {
            name: linearize_kappa(
                mark[indices], cells["correct"].to_numpy(float), conditions[indices], pool=True
            )
            for name, mark in marks.items()
        }
        return {
            "accuracy": PairedSample(
                objects[:, None], np.zeros_like(objects), np.ones(len(objects)), accuracies, is_binary=False
            ),
            "kappa": PairedSample(
                objects[indices, None], people, np.ones(len(indices)), kappas, is_binary=False
            ),
        }
