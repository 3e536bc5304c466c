"""Data sets of classification trials, which the judgments lens analyses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dissonance import inference
from dissonance.lenses.judgments.analysis.experiment import find_clusters, parse_cues
from dissonance.lenses.judgments.api import score_answers
from dissonance.lenses.judgments.read import find_images, read_trial_files
from dissonance.scorecards.outputs import Answers, Outputs
from dissonance.scorecards.protocol import Analysis, Dataset, PreparedModel, RunOptions
from dissonance.stats.influence import linearize_kappa, linearize_mean
from dissonance.stats.ranks import PairedSample

if TYPE_CHECKING:
    from dissonance.inference.cache import CountProgress

_OTHER, _TRUTH, _TEXTURE = range(3)
"""The item values: what an answer names."""


@dataclass(frozen=True)
class TrialData:
    trials: pd.DataFrame
    images: dict[tuple[str, str, str], Path]
    """By experiment, condition and item."""

    @cached_property
    def items(self) -> pd.DataFrame:
        """The `truth` and the columns of `parse_cues`, indexed by item in sorted order."""
        items = self.trials.groupby("item", as_index=False)["truth"].first()
        return items.join(parse_cues(items, list(items["truth"].unique()))).set_index("item")


@dataclass(frozen=True, kw_only=True)
class TrialDataset(Dataset[TrialData, Answers]):
    """The CSV files are people's trials, in any format that `judgments` reads. Each item has one image."""

    output_field = "answers"

    stimulus_directory: str
    """Relative to the repository."""

    def load(self, directory: Path, outputs: Outputs) -> TrialData:
        trials = read_trial_files([path for path in self.list_paths(directory) if path.suffix == ".csv"])
        stimuli = directory / self.publication.repository / self.stimulus_directory
        return TrialData(trials, find_images(stimuli, trials))

    def infer(
        self, data: TrialData, prepared: PreparedModel, options: RunOptions, progress: "CountProgress"
    ) -> tuple[Answers, list[str]]:
        keys = sorted(data.images)
        images = [inference.LazyImage.from_file(data.images[key]) for key in keys]
        prepared.model.refuse_examples(image.read() for image in images)
        predictions = inference.predict_classes(
            prepared.model,
            images,
            prepared.groups.values(),
            half_precision=options.half_precision,
            executor=options.executor,
            progress=progress,
        )
        names = dict(enumerate(prepared.groups)) | {inference.NO_ANSWER: ""}
        answers = {item: names[choice] for (*_, item), choice in zip(keys, predictions.choices, strict=True)}
        return answers, predictions.notices

    def analyse(
        self,
        data: TrialData,
        outputs: Mapping[str, Answers],
        options: RunOptions,
        notices: Sequence[str] = (),
    ) -> Analysis:
        result = score_answers(
            data.trials, outputs, data.images, allow_other_answers=options.allow_other_answers
        )
        names = dict(zip(result.added, outputs, strict=True))  # The lens normalises observers' names.
        records = self.relabel_records(result.records, names)
        values = {name: self.encode_output(data, answers) for name, answers in outputs.items()}
        return Analysis(replace(result, notices=[*result.notices, *notices]), records, item_values=values)

    def encode_output(self, data: TrialData, output: Answers) -> np.ndarray:
        answers = np.array([output[item].casefold() for item in data.items.index], object)
        matches = [answers == data.items[name].fillna("?").str.casefold() for name in ("truth", "texture")]
        return np.select(matches, [_TRUTH, _TEXTURE], _OTHER).astype(np.uint8)

    def build_samples(
        self, data: TrialData, item_values: Mapping[str, np.ndarray]
    ) -> dict[str, PairedSample]:
        items, trials = data.items, data.trials[data.trials["kind"] == "human"]
        images, ones = np.arange(len(items))[:, None], np.ones(len(items))
        if clusters := find_clusters(items):
            images = np.column_stack([clusters.first, clusters.second + len(items)])
        indices, people = items.index.get_indexer(trials["item"]), pd.factorize(trials["observer"])[0]
        groups = trials.groupby(["condition", "observer"]).ngroup().to_numpy()
        is_correct = (trials["response"] == trials["truth"]).to_numpy(float)
        marks = {name: (values == _TRUTH).astype(float) for name, values in item_values.items()}
        kappas = {n: linearize_kappa(m[indices], is_correct, groups, pool=False) for n, m in marks.items()}
        by_item = partial(PairedSample, images, np.zeros(len(items), int), ones)
        samples = {
            "accuracy": by_item({name: linearize_mean(mark) for name, mark in marks.items()}),
            "kappa": PairedSample(images[indices], people, ones[indices], kappas),
        }
        if clusters:
            is_conflict = (items["shape"] != items["texture"]).to_numpy()
            samples["shape_bias"] = by_item(
                {n: linearize_mean(marks[n], is_conflict & (v != _OTHER)) for n, v in item_values.items()}
            )
        return samples
