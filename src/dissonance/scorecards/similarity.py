"""Data sets of people's similarity judgments, which the similarity lens analyses."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.io import loadmat
from scipy.spatial.distance import squareform

from dissonance import inference
from dissonance.io.images import read_image
from dissonance.lenses.similarity.api import compare_similarity
from dissonance.lenses.similarity.measures import Ratings, Triplets, compute_cosine_distances
from dissonance.lenses.similarity.read import read_judgments, read_matrices
from dissonance.scorecards.outputs import Outputs
from dissonance.scorecards.protocol import Analysis, EmbeddingDataset, PreparedModel, RunOptions
from dissonance.stats.ranks import PairedSample

if TYPE_CHECKING:
    from dissonance.inference.cache import CountProgress


@dataclass(frozen=True, eq=False)
class SimilarityData:
    """The arguments of `compare_similarity`."""

    images: list[np.ndarray]
    dissimilarities: np.ndarray | None = None
    triplets: pd.DataFrame | None = None


def read_objects(files: list[Path]) -> SimilarityData:
    """One MATLAB file has the images, and the other a matrix for each person."""
    variables = {name: value for file in files for name, value in loadmat(file, simplify_cells=True).items()}
    return SimilarityData(
        [np.ascontiguousarray(stimulus["image"]) for stimulus in variables["stimuli_92objs"]],
        dissimilarities=np.array([person["RDM"] for person in variables["rdms_behav_92"]]),
    )


def read_materials(files: list[Path]) -> SimilarityData:
    """`answers` has (reference, a, b) as indices of the sorted names, and `agreement` a's and b's votes."""
    votes = json.loads(next(file for file in files if file.suffix == ".json").read_bytes())
    answers = np.array(votes["answers"])
    triplets = pd.DataFrame(
        np.vstack([answers, answers[:, [0, 2, 1]]]), columns=["reference", "chosen", "other"]
    )
    paths = sorted((file for file in files if file.suffix == ".jpg"), key=lambda file: file.name)
    return SimilarityData(
        [read_image(path) for path in paths],
        triplets=triplets.assign(count=np.array(votes["agreement"]).T.ravel()),
    )


@dataclass(frozen=True, kw_only=True)
class SimilarityDataset(EmbeddingDataset[SimilarityData, bytes]):
    output_field = "embeddings"

    read: Callable[[list[Path]], SimilarityData]

    def load(self, directory: Path, outputs: Outputs) -> SimilarityData:
        return self.read(self.list_paths(directory))

    def infer(
        self, data: SimilarityData, prepared: PreparedModel, options: RunOptions, progress: "CountProgress"
    ) -> tuple[bytes, list[str]]:
        images = [inference.LazyImage.from_array(image) for image in data.images]
        embeddings, notices = self.embed_images(images, prepared, options, progress)
        np.save(buffer := io.BytesIO(), embeddings.astype(np.float32))
        return buffer.getvalue(), notices

    def analyse(
        self,
        data: SimilarityData,
        outputs: Mapping[str, bytes],
        options: RunOptions,
        notices: Sequence[str] = (),
    ) -> Analysis:
        result = compare_similarity(
            data.images,
            {name: np.load(io.BytesIO(content)) for name, content in outputs.items()},
            dissimilarities=data.dissimilarities,
            triplets=data.triplets,
        )
        result.report.title, result.report.credit = f"Scorecard: {self.name}", self.credit
        result.report.notices = [*result.report.notices, *notices]
        records = self.relabel_records(result.records, {name: name for name in outputs})
        return Analysis(
            result, records, item_values={n: self.encode_output(data, o) for n, o in outputs.items()}
        )

    def encode_output(self, data: SimilarityData, output: bytes) -> np.ndarray:
        """The dense rank of each pair's distance, since both measures depend only on their order."""
        distances = squareform(compute_cosine_distances(np.load(io.BytesIO(output))), checks=False)
        return np.unique(distances, return_inverse=True)[1].astype(np.min_scalar_type(len(distances)))

    def build_samples(
        self, data: SimilarityData, item_values: Mapping[str, np.ndarray]
    ) -> dict[str, PairedSample]:
        judgments: Ratings | Triplets
        if data.triplets is None:
            judgments, _ = read_matrices(data.dissimilarities, len(data.images))
        else:
            judgments, _ = read_judgments(data.triplets, {str(i): str(i) for i in range(len(data.images))})
        statistics = {
            name: judgments.score_distances(squareform(ranks.astype(float)))
            for name, ranks in item_values.items()
        }
        sample = PairedSample(judgments.images, judgments.people, judgments.weights, statistics)
        return {judgments.measure: sample}
