"""Set up the paper's experiment as a study: its items, its four machines and their grid."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from dissonance.arguments import Count, Seed, validate_arguments
from dissonance.collect.preparation import prepare_study
from dissonance.errors import DissonanceError, warn
from dissonance.io.files import PathLike, require_empty_directory
from dissonance.lenses.causality.analysis import (
    DEFAULT_GENERATED,
    N_PAIRS,
    Network,
    assign_roles,
    deduplicate_pairs,
    load_network,
    rasterize_pairs,
    train_digits,
    train_network,
)
from dissonance.lenses.causality.api import Generated, read_training_pairs
from dissonance.lenses.causality.cnn import TrainingOptions
from dissonance.lenses.causality.measures import LABEL_NAMES, Pair
from dissonance.lenses.causality.measures.synthetic_pairs import generate_pairs
from dissonance.lenses.causality.read.mnist import load_bundled_digits, read_mnist
from dissonance.lenses.causality.report import PLOT_SIDE, encode_thumbnail, render_scatter_plot
from dissonance.lenses.grid.analysis import ITEM, KNOWN, compute_grid
from dissonance.lenses.grid.api import KnowledgeGrid, store_grid
from dissonance.models.devices import pick_device
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.inference import create_rng
from dissonance.study.directory import Label, Manifest, Stimulus, Study, create_study
from dissonance.study.imported import store_import
from dissonance.study.settings import Settings

_QUESTION = "Which is the cause?"
_INSTRUCTIONS = (
    "Each picture shows measurements of two things, A and B. A dot is one measurement: the further right, "
    "the more A, and the higher, the more B. A larger dot stands for several.\n\n"
    "In some pictures A causes B, in some B causes A, and in the rest neither causes the other. "
    "Look at these examples. You will then say which it is for new pictures."
)


@dataclass(frozen=True, eq=False, repr=False)
class CausalityStudy:
    """A new study of causal judgments, and its four machines. It can stand for the study's path.

    Attributes
    ----------
    study : Study
        Ready to serve, simulate and report.
    grid : KnowledgeGrid
        The machines' accuracy, answers and neighbours.
    needs : list of str
        How many people and minutes the study needs.

    Examples
    --------
    >>> result = dn.causality_study("study", network="network", epochs=1)
    >>> dn.simulate(result.study, people=30)
    """

    study: Study
    grid: KnowledgeGrid
    needs: list[str]

    def __repr__(self) -> str:
        return "\n".join([repr(self.grid), *self.needs])

    def __fspath__(self) -> str:
        return str(self.study.path)


@validate_arguments
def causality_study(
    study: PathLike,
    pairs: PathLike | pd.DataFrame | None = None,
    *,
    labels: PathLike | pd.DataFrame | None = None,
    network: PathLike | None = None,
    mnist: PathLike | None = None,
    generated: Generated | None = None,
    epochs: Count | None = None,
    paper: bool = False,
    seed: Seed = 0,
    device: str | None = None,
    progress: Progress = ignore_progress,
) -> CausalityStudy:
    """Set up the paper's experiment: 60 items, nine examples, and four machines that never saw the items.

    Parameters
    ----------
    study : path
        A new or empty directory.
    pairs : path or DataFrame, optional
        At least 23 pairs of each class, in any form that `causality_predict` takes. Default: 4,050
        generated pairs.
    labels : path or DataFrame, optional
        A table of id and label (1: A causes B, -1: B causes A, 0: neither), in place of the pairs' own.
    network : path, optional
        A directory from `causality_train`, to use in place of training on pairs again.
    mnist : path, optional
        MNIST as an IDX file, its directory or a table. Default: scikit-learn's 1,797 small digits, whose
        machines are named Digits rather than MNIST.
    generated : int, optional
        Further generated pairs to train on. Default: 200,000, or none with `pairs` or `paper`.
    epochs : int, optional
        Passes over the training data. Default: 1 to 30, by the amount of data.
    paper : bool
        Train as the paper's appendix does: Adadelta, dropout, 359 epochs and no augmentation.
    seed : int
        For every random choice.
    device : str, optional
        Such as "cpu", "cuda" or "mps". Default: the fastest here.
    progress : callable
        Called with a stage's name, the steps done and the steps in all.

    Returns
    -------
    CausalityStudy
        The study and its machines.

    References
    ----------
    Kazama, Suhara, Bogomolov and Pentland (2019). Understanding Human Judgments of Causality.
    arXiv:1912.08998.

    Examples
    --------
    >>> dn.causality_study("study", network="network", epochs=1).grid.accuracy
    """
    require_empty_directory(Path(study))
    if network is not None and generated is not None:
        raise DissonanceError(
            f"--generated {generated} has no effect with --network, which is already trained."
        )
    if generated is None:
        generated = 0 if pairs is not None or paper else DEFAULT_GENERATED
    options = TrainingOptions(epochs, paper, seed, pick_device(device), progress)
    trained = None if network is None else load_network(Path(network), options.device)
    pool, notices = read_training_pairs(pairs, labels)
    if pairs is None:
        pool = deduplicate_pairs(list(generate_pairs(N_PAIRS, create_rng(seed, "study"))))
        notices.append("The cause-effect pairs are generated, not measured.")
    table = assign_roles(pool, seed, trained.recipe.seen if trained else ())
    if mnist is None:
        digits_name, digits = "Digits", load_bundled_digits()
        notices.append(
            "The Digits machines use scikit-learn's digits. Kazama et al. used MNIST: for that, give --mnist."
        )
    else:
        digits_name, digits = "MNIST", read_mnist(Path(mnist))
    for notice in notices:
        warn(notice)
    Path(study).resolve().parent.mkdir(parents=True, exist_ok=True)

    if trained is None:
        training_set = [pair for pair, role in zip(pool, table["role"], strict=True) if role != ITEM]
        trained = train_network(training_set, generated, options)
    digits_network = train_digits(*digits, options)
    images = rasterize_pairs(pool)
    features = {"CE": trained.cnn.compute_hidden(images), digits_name: digits_network.compute_hidden(images)}
    tables = compute_grid(table, features, lambda row: encode_thumbnail(images[row]), seed, progress)
    tables.images["source"] = table["source"]
    recipe = trained.recipe.model_dump(exclude={"seen", "format"})
    settings = {"seed": seed, "ce_network": recipe, "digits": len(digits[0])}
    grid = KnowledgeGrid(**vars(tables), notices=notices, settings=settings)
    return _create_study(Path(study), table, pool, trained, grid)


def _create_study(
    directory: Path, table: pd.DataFrame, pool: list[Pair], network: Network, grid: KnowledgeGrid
) -> CausalityStudy:
    classify = {"question": _QUESTION, "instructions": _INSTRUCTIONS}
    settings = Settings.model_validate(
        {"title": "Judgments of causality", "seed": grid.settings["seed"], "classify": classify}
    )
    manifest = Manifest(task="classify", labels=tuple(Label(name=name) for name in LABEL_NAMES.values()))
    stimulus_rows = table[table["role"] != KNOWN].sort_values("id").astype(object)
    stimuli = (
        (Stimulus(**fields, original_size=(PLOT_SIDE, PLOT_SIDE)), render_scatter_plot(pool[row]), None)
        for row, fields in stimulus_rows.where(stimulus_rows.notna(), None).to_dict("index").items()
    )
    needs: list[str] = []

    def populate(staged_study: Study) -> None:
        sets = grid.trials["item"].map(table.set_index("id")["set"]).astype(str)
        store_import(staged_study, "trials", "machines", grid.trials.assign(set=sets))
        store_grid(staged_study.path, grid)
        network.save(staged_study.path / "network")
        needs.extend(prepare_study(staged_study))

    study = create_study(directory, settings, manifest, stimuli, populate=populate)
    return CausalityStudy(study, replace(grid, stimulus=study.image), needs)
