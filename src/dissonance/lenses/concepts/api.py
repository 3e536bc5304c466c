"""The Python interface of the concepts lens: `dn.concepts` and `dn.deconvolve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from dissonance.arguments import Count, Seed, validate_arguments
from dissonance.errors import DissonanceError
from dissonance.inference import Executor
from dissonance.io.cache import Cache, open_user_cache
from dissonance.io.files import PathLike
from dissonance.lenses.concepts.analysis import ConceptSettings, ConceptTables, run_analysis
from dissonance.lenses.concepts.analysis.plan import select_samples
from dissonance.lenses.concepts.deconvolution import (
    count_activations,
    iter_deconvolutions,
    require_relu,
    stack_chunks,
)
from dissonance.lenses.concepts.read import open_dataset
from dissonance.lenses.concepts.read.scene_tables import assign_scenes, read_predictions
from dissonance.models.layers import find_layer
from dissonance.models.loading import ModelSource, load_model
from dissonance.progress import Progress, ignore_progress
from dissonance.report.results import Reportable

if TYPE_CHECKING:
    from dissonance.report.document import Report

Share = Annotated[float, Field(ge=0, lt=1)]


class ConceptsResult(ConceptTables, Reportable):
    """The result of `concepts`. `save(folder)` writes the report, and a notebook draws it.

    Attributes
    ----------
    scores : DataFrame
        A row for each image and concept, with its `score`, `chance`, `excess` and the other controls.
    controls : DataFrame
        A row for the search and for each control: means, 95% intervals and a verdict.
    by_concept : DataFrame
        A row for each concept, the most frequent first: means, verdicts, `uniqueness` and `role`.
    scene_concepts : DataFrame
        A row for each scene and concept: means and `popularity`.
    by_scene : DataFrame
        A row for each scene: means, slopes and `accuracy`.
    correlations : DataFrame
        A row for each measure of a scene: its correlation with accuracy.
    grid, best_cells : DataFrame
        The correlation with accuracy at each pair of thresholds, and each grid's best pair.
    examples : list
        The best and worst image of each concept in the report's gallery.
    unlabelled : list of str
        The images that were left out because their masks hold no object.
    too_small : list of (str, str)
        The images and concepts that were left out because they keep no pixel at the model's input size.
    input_notices : list of str
        Assumptions about the model, and what was left out when the data set was read.
    accuracy_source : {"predictions", "model", "probe"} or None
        Where the scenes' accuracies came from.
    settings : ConceptSettings
    records : Records
        The scores and tests that the report states.
    label_groups : dict
        Where accuracy comes from the model's own classes, each scene's classes, by index.

    Examples
    --------
    >>> result = dn.concepts("ADE20K", "resnet18.a1_in1k", layer="layer1")
    >>> result.by_concept.query("verdict == 'above chance'")
    """

    def __repr__(self) -> str:
        return f"<Concepts of {self.settings.model}, {self.settings.layer}: {len(self.scores):,} scores>"

    def _build_report(self) -> "Report":
        from dissonance.lenses.concepts.report import build_report

        return build_report(self)


@validate_arguments
def concepts(
    dataset: PathLike,
    model: "ModelSource",
    *,
    layer: str | None = None,
    predictions: PathLike | pd.DataFrame | None = None,
    scenes: PathLike | pd.DataFrame | None = None,
    names: PathLike | pd.DataFrame | None = None,
    per_scene: Count | None = None,
    method: Literal["deconvolution", "activation"] | None = None,
    combine: Literal["union", "sum"] = "union",
    threshold: Share = 0.5,
    delta: Share = 0.01,
    random_weights: bool = False,
    seed: Seed = 0,
    cache: PathLike | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> ConceptsResult:
    """Score how well a layer's feature maps cover each labelled object, and relate that to accuracy.

    Follows Xie et al. (2017), and gives each score the chance score of the same mask on other images.

    Parameters
    ----------
    dataset : path
        A directory of images with object masks, or a COCO JSON file. The manual lists the layouts.
    model : Model, str, path or torch.nn.Module
        A PyTorch model, in any form that `load_model` takes.
    layer : str, optional
        A module's name. By default, the last stage that is fine enough to outline an object.
    predictions : path or DataFrame, optional
        A table of `image` and `prediction`, of `image` and `correct`, or of `scene` and `accuracy`.
        Without it, accuracy comes from the model's classes if they name the scenes, else from a linear probe.
    scenes : path or DataFrame, optional
        A table of `image` and `scene`. By default, the data set's own table or its directories.
    names : path or DataFrame, optional
        The masks' classes: a table of `index` and `name`, or of `r`, `g`, `b` and `name`.
    per_scene : int, optional
        Score a random sample of this many images of each scene.
    method : {"deconvolution", "activation"}, optional
        How a map becomes pixels. By default, deconvolution if most activation functions are ReLUs.
    combine : {"union", "sum"}, default "union"
        Join the chosen maps' active pixels, or find them in the maps' sum, as the paper does (slower).
    threshold : float, default 0.5
        A pixel is active above this share of its map's peak.
    delta : float, default 0.01
        A map is chosen only if it raises the score by more than this.
    random_weights : bool, default False
        Also score the untrained architecture, which takes twice as long.
    seed : int, default 0
        Fixes the sample, the chance images, the folds and the permutations.
    cache : path, optional
        The directory for each image's work, from which a run resumes. By default, the user's cache.
    device : str, optional
        A PyTorch device. By default, the fastest here.
    scheduler : str, optional
        The address of a Dask cluster to do each image's work on.
    progress : callable, optional
        Called with a stage's name, the steps done and the steps in all.

    Returns
    -------
    ConceptsResult

    References
    ----------
    Xie, Sarker, Doran, Hitzler and Raymer (2017). Relating Input Concepts to Convolutional Neural Network
    Decisions. arXiv:1711.08006.

    Examples
    --------
    >>> result = dn.concepts("ADE20K", "resnet18.a1_in1k", layer="layer1", per_scene=20)
    >>> result.by_concept[["concept", "excess", "verdict"]]
    >>> result.save("results")
    """
    if cache is not None and Path(cache).is_file():
        raise DissonanceError(f"cache={str(cache)!r} is a file; expected a directory.")
    loaded_dataset = open_dataset(Path(dataset), names)
    samples = assign_scenes(loaded_dataset, scenes)
    accuracy = None if predictions is None else read_predictions(predictions, samples)

    selected_samples = select_samples(samples, per_scene, seed)
    model = load_model(model, device="cpu" if scheduler else device)
    if model.crop_pct:
        raise DissonanceError(
            f"{model.name} has crop_pct={model.crop_pct:g}, but masks cover the whole image. "
            "Load it without crop_pct."
        )
    resolved_layer = find_layer(model, layer)
    if method is None:
        relu_count, other_count = count_activations(model)
        method = "deconvolution" if relu_count > other_count else "activation"
    elif method == "deconvolution":
        require_relu(model)
    settings = ConceptSettings(
        dataset=loaded_dataset.root.resolve().name,
        layout=loaded_dataset.layout,
        model=model.name,
        fingerprint=model.fingerprint,
        layer=resolved_layer.name,
        layer_shape=resolved_layer.shape,
        method=method,
        combine=combine,
        threshold=threshold,
        delta=delta,
        per_scene=per_scene,
        random_weights=random_weights,
        seed=seed,
    )
    store = open_user_cache("concepts") if cache is None else Cache(Path(cache), best_effort=True)
    tables = run_analysis(
        model,
        selected_samples,
        resolved_layer,
        settings,
        accuracy=accuracy,
        notices=loaded_dataset.notices,
        cache=store,
        executor=Executor(scheduler, device),
        progress=progress,
    )
    return ConceptsResult(**vars(tables))


@validate_arguments
def deconvolve(model: "ModelSource", image: "np.ndarray", layer: str | None = None) -> np.ndarray:
    """Take each feature map of a layer back to the pixels, to show what it responds to in an image.

    Parameters
    ----------
    model : Model, str, path or torch.nn.Module
        A PyTorch model with ReLUs, in any form that `load_model` takes.
    image : ndarray
        uint8 of shape (H, W, 3), as `read_image` returns it.
    layer : str, optional
        A module's name. By default, the last stage that is fine enough to outline an object.

    Returns
    -------
    ndarray
        float32 of shape (maps, 3, h, w), at the model's input size.

    References
    ----------
    Zeiler and Fergus (2014). Visualizing and Understanding Convolutional Networks. ECCV.

    Examples
    --------
    >>> import numpy as np
    >>> from torch import nn
    >>> network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> model = dn.load_model(network, input_size=32, mean=0, std=1)
    >>> dn.deconvolve(model, np.full((48, 64, 3), 128, np.uint8), layer="1").shape
    (4, 3, 32, 32)
    """
    model = load_model(model)
    resolved_layer = find_layer(model, layer)
    require_relu(model)
    return stack_chunks(
        iter_deconvolutions(model, image, resolved_layer), (resolved_layer.shape[0], 3, *model.input_size)
    )
