"""A linear head for a network that returns an embedding, and the labelled examples that it is fitted to."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import compute_digest
from dissonance.io.images import crop_centre, read_image, resize_image
from dissonance.io.photos import find_photos, infer_path_labels
from dissonance.models.network import Network
from dissonance.models.pytorch import TorchNetwork, Wrapper, compute_fingerprint, get_main_output

MAX_EXAMPLES = 20_000

_THUMBNAIL_SIZE = (32, 32)
_MAX_PIXEL_DIFFERENCE = 10
_MAX_RELATIVE_DIFFERENCE = 0.25
"""Bounds on a copy's thumbnail: at each pixel, and for the RMS difference relative to the contrast."""


@dataclass(frozen=True, eq=False)
class Examples:
    paths: list[Path]
    classes: list[str]
    labels: np.ndarray
    """Each image's index in `classes`."""
    fingerprint: str
    thumbnails: np.ndarray
    """Each image and its central square: shape (n, 2, h, w, 3)."""
    brightness: np.ndarray
    """Each thumbnail's mean, as a fast filter for candidates."""

    def find_copy(self, image: np.ndarray) -> Path | None:
        """The example that an image is a copy of, even if it has been resized or saved in another format."""
        thumbnail = resize_image(image, _THUMBNAIL_SIZE).astype(np.float32)
        contrast = np.sqrt(thumbnail.var(axis=(0, 1)).mean())
        for row, view in np.argwhere(np.abs(self.brightness - thumbnail.mean()) <= _MAX_PIXEL_DIFFERENCE / 2):
            difference = np.abs(self.thumbnails[row, view] - thumbnail)
            if (
                difference.max() <= _MAX_PIXEL_DIFFERENCE
                and np.sqrt(np.mean(difference**2)) <= _MAX_RELATIVE_DIFFERENCE * contrast
            ):
                return self.paths[row]
        return None

    def create_missing_classes_error(self, task_classes: Collection[str]) -> DissonanceError:
        return DissonanceError(
            "The examples need a directory for each of the task's classes "
            f"({format_list(task_classes, 20)}), but have {format_list(self.classes, 20)}."
        )


def read_examples(directory: Path) -> Examples:
    """Read the images of `directory`, which has one subdirectory for each class."""
    photos = find_photos(directory)
    names = infer_path_labels([photo.source for photo in photos], trust_directories=True)
    if len(photos) > MAX_EXAMPLES:
        raise DissonanceError(
            f"{directory} contains {len(photos):,} examples; the limit is {MAX_EXAMPLES:,}."
        )
    if unlabelled := [photo.source for photo, name in zip(photos, names, strict=True) if name is None]:
        raise DissonanceError(
            f"These examples in {directory} are in no class's directory: {format_list(unlabelled)}."
        )
    classes, labels = np.unique([str(name) for name in names], return_inverse=True)
    if len(classes) < 2:
        raise DissonanceError(
            f"{directory} needs examples of two or more classes, each in a directory of its name."
        )
    hashes, views = [], []
    for photo in photos:
        image = read_image(photo.path)
        hashes.append(compute_digest(image.shape, image.tobytes()))
        views.append(
            [resize_image(view, _THUMBNAIL_SIZE) for view in (image, crop_centre(image, image.shape[:2]))]
        )
    thumbnails = np.array(views)
    return Examples(
        paths=[photo.path for photo in photos],
        classes=classes.tolist(),
        labels=labels,
        fingerprint=compute_digest(sorted(zip(labels.tolist(), hashes, strict=True))),
        thumbnails=thumbnails,
        brightness=thumbnails.mean(axis=(2, 3, 4)),
    )


@dataclass(frozen=True)
class LinearHead:
    weight: np.ndarray
    """(classes, features)."""
    bias: np.ndarray

    def attach_to(self, network: Network, training_digest: str) -> Network:
        """Return `network` followed by this head. The two networks share their layers."""
        assert network.module is not None
        with_head = TorchNetwork(
            WithHead(network.module, self.weight, self.bias, training_digest), str(network.device)
        )
        with_head.grey = network.grey
        return with_head


def fit_head(embeddings: np.ndarray, labels: np.ndarray) -> LinearHead:
    """Multinomial logistic regression with C = 1, with balanced class weights.

    The embeddings are centred and scaled to a mean square of 1, so that C means the same for every network.
    """
    from sklearn.linear_model import LogisticRegression

    centre = embeddings.mean(axis=0, dtype=np.float64)
    scale = np.sqrt(np.mean((embeddings - centre) ** 2)) or 1.0
    regression = LogisticRegression(class_weight="balanced", max_iter=2000)
    # The penalised weights lie in the examples' span, which has fewer dimensions if there are few examples.
    features = (embeddings - centre) / scale
    basis = np.linalg.qr(features.T)[0] if len(features) < features.shape[1] else None
    with threadpool_limits(1 if basis is not None else None):  # Threads only slow a small problem.
        regression.fit(features if basis is None else features @ basis, labels)
    weight = (regression.coef_ if basis is None else regression.coef_ @ basis.T) / scale
    bias = regression.intercept_ - weight @ centre
    if len(weight) == 1:  # For two classes, scikit-learn gives the difference of their logits.
        return LinearHead(np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2)
    return LinearHead(weight, bias)


def predict_held_out(
    embeddings: np.ndarray, labels: np.ndarray, folds: np.ndarray, is_example: np.ndarray
) -> np.ndarray:
    """Predict each row's label by a head that is fitted to the `is_example` rows of the other `folds`."""
    predictions = np.empty_like(labels)
    for fold in np.unique(folds):
        is_test, is_training = folds == fold, is_example & (folds != fold)
        head = fit_head(embeddings[is_training], labels[is_training])
        logits = embeddings[is_test] @ head.weight.T + head.bias
        predictions[is_test] = np.unique(labels[is_training])[logits.argmax(axis=1)]
    return predictions


class WithHead(Wrapper):
    """A linear layer on a network's embedding."""

    def __init__(
        self, backbone: nn.Module, weight: np.ndarray, bias: np.ndarray, training_digest: str
    ) -> None:
        """`training_digest` identifies the layer's training data, since its weights vary by rounding."""
        super().__init__()
        self.backbone, self.training_digest = backbone, training_digest
        self.head = nn.Linear(weight.shape[1], len(weight), device="meta")
        self.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)}, assign=True)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.head(get_main_output(self.backbone(batch), batch.shape[0]))

    def compute_fingerprint(self) -> str:
        return compute_digest(compute_fingerprint(self.backbone), self.training_digest)
