"""The protocol of a scorecard data set: `prepare_model`, `load`, `infer` and `analyse`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import numpy as np

from dissonance import inference
from dissonance.errors import DissonanceError
from dissonance.io.class_groups import ClassMapping, resolve_class_groups
from dissonance.io.classes import load_imagenet_classes
from dissonance.report.references import format_inline_citation
from dissonance.report.results import Reportable
from dissonance.scorecards.outputs import Outputs
from dissonance.scorecards.published import Publication, PublishedFile, read_checksums
from dissonance.stats.ranks import PairedSample
from dissonance.stats.records import Records

if TYPE_CHECKING:
    from dissonance.inference import Executor
    from dissonance.inference.cache import CountProgress
    from dissonance.models.model import Model

Data = TypeVar("Data")
"""A data set's images and people's responses, in memory."""
Output = TypeVar("Output")
"""One model's outputs on a data set, as `Outputs` stores them."""


FITTED_HEAD = " (fitted head)"
"""The suffix of a model's name wherever its score depends on a head fitted to the user's examples."""


class NotApplicableError(DissonanceError):
    """A data set needs another kind of model. It is then skipped, unless `only` names it."""


@dataclass(frozen=True)
class PreparedModel:
    """A model that is configured for one data set."""

    model: "Model"
    groups: dict[str, list[int]] = field(default_factory=dict)
    """The model's output indices for each of the data set's classes."""


@dataclass(frozen=True)
class RunOptions:
    """The parameters of `scorecard` that apply to every model and data set."""

    tolerance: float
    allow_other_answers: bool
    half_precision: bool
    executor: "Executor"


@dataclass(frozen=True)
class Analysis:
    result: Reportable
    """The lens's result, whose report is saved in the data set's subdirectory."""
    records: Records
    """The records of `result`, under the scorecard's names for the data set and the models."""
    object_outline: float = float("nan")
    """The score of the objects' masks, if the data set has them."""
    item_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each model's input to `Dataset.build_samples`: small, since the known models' are shipped."""


@dataclass(frozen=True, kw_only=True)
class Dataset(ABC, Generic[Data, Output]):
    """Published files, and the steps that turn them and a model into records."""

    output_field: ClassVar[str]
    """The field of `Outputs` that stores the results of `infer`."""

    item_noun: ClassVar[str] = "image"
    """The unit that `Score.item_count` counts."""
    uses_classes: ClassVar[bool] = True
    """Whether scores depend on a model's classification head, or only on its embedding."""

    name: str
    publication: Publication
    description: str
    limits: str
    classes: tuple[str, ...] = ()
    """The classes that a model chooses among. Empty if the images have no labels."""
    imagenet_groups: Mapping[str, list[str]] = field(default_factory=dict)
    """WordNet ids for the `classes` whose names have several senses."""

    @cached_property
    def files(self) -> list[PublishedFile]:
        return read_checksums(self.name, self.publication.repository)

    @property
    def credit(self) -> str:
        origin = f"{format_inline_citation(self.publication.reference)}. {self.publication.licence}"
        return f"{self.description} {self.limits} The data are from {origin}"

    def list_paths(self, directory: Path) -> list[Path]:
        return [file.get_path(directory) for file in self.files]

    def prepare_model(self, model: "Model", mapping: ClassMapping) -> PreparedModel:
        """Match `model` to `classes`, or raise a `DissonanceError` that says what it lacks. Reads no data."""
        if not model.has_classes and not model.takes_classes:
            raise NotApplicableError(
                "That needs classes, and it returns an embedding. To fit a head to it, give --examples: a "
                "directory of other images, with a subdirectory for each class."
            )
        imagenet = load_imagenet_classes()
        if not self.classes:
            return PreparedModel(model.for_task(list(dict.fromkeys(imagenet.names))))
        task_model = model.for_task(self.classes)
        groups: ClassMapping = {}
        if set(imagenet.wnids) <= set(task_model.classes.wnids):
            groups |= {name: [*wnids] for name, wnids in self.imagenet_groups.items()}
        if task_model is model:  # `mapping` applies only to a model with fixed classes.
            groups |= mapping
        try:
            return PreparedModel(task_model, resolve_class_groups(self.classes, task_model.classes, groups))
        except DissonanceError:
            if model.examples is None or mapping:
                raise
            raise NotApplicableError(str(model.examples.create_missing_classes_error(self.classes))) from None

    @abstractmethod
    def load(self, directory: Path, outputs: Outputs) -> Data:
        """Read `files` from `directory`. Store in `outputs` any derived input that a later run must reuse."""

    @abstractmethod
    def infer(
        self, data: Data, prepared: PreparedModel, options: RunOptions, progress: "CountProgress"
    ) -> tuple[Output, list[str]]:
        """Run one model through `dissonance.inference`. Return its outputs and any notices."""

    @abstractmethod
    def analyse(
        self, data: Data, outputs: Mapping[str, Output], options: RunOptions, notices: Sequence[str] = ()
    ) -> Analysis:
        """Run the lens on `outputs`, by model name. They need no model: they can be stored or published."""

    def encode_output(self, data: Data, output: Output) -> np.ndarray:
        """Compute `Analysis.item_values` without the lens. A data set with published outputs needs this."""
        raise NotImplementedError

    def build_samples(self, data: Data, item_values: Mapping[str, np.ndarray]) -> dict[str, PairedSample]:
        """Pair the models of `item_values`, for each measure that has a rank."""
        return {}

    def relabel_records(self, records: Records, names: Mapping[str, str]) -> Records:
        """Set the data set of `records`, and keep and rename the subjects that are keys of `names`."""
        return Records(
            tuple(
                replace(score, dataset=self.name, subject=names[score.subject])
                for score in records.scores
                if score.subject in names
            ),
            tuple(
                replace(
                    contrast,
                    dataset=self.name,
                    subject=names[contrast.subject],
                    reference=names.get(contrast.reference, ""),
                )
                for contrast in records.contrasts
                if contrast.subject in names and (not contrast.reference or contrast.reference in names)
            ),
        )


@dataclass(frozen=True, kw_only=True)
class EmbeddingDataset(Dataset[Data, Output]):
    """A data set that treats classifiers and backbones alike."""

    uses_classes = False

    def prepare_model(self, model: "Model", mapping: ClassMapping) -> PreparedModel:
        from dissonance.models.questions import Respondent  # Deferred, since it imports torch.

        if isinstance(model.network, Respondent) or (model.network.module is None and model.has_classes):
            raise NotApplicableError("That needs an embedding, and it returns only classes.")
        return PreparedModel(model)

    def embed_images(
        self,
        images: Sequence["inference.LazyImage"],
        prepared: PreparedModel,
        options: RunOptions,
        progress: "CountProgress",
    ) -> tuple[np.ndarray, list[str]]:
        """Return the embeddings of `images`, and any notices."""
        model = prepared.model
        embeddings = inference.compute_embeddings(model, images, executor=options.executor, progress=progress)
        has_logits = model.has_classes and embeddings.shape[1] == len(model.classes)
        notice = f"{model.name} has no final linear layer that can be read, so its logits are its embedding."
        return embeddings, [notice] if has_logits else []
