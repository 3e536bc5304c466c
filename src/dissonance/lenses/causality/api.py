"""Train the cause-effect network, and predict and score with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd
from pydantic import Field

from dissonance.arguments import Count, Seed, validate_arguments
from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.files import PathLike
from dissonance.io.tables import write_table
from dissonance.lenses.causality.analysis import (
    DEFAULT_GENERATED,
    MAX_GENERATED,
    N_PAIRS,
    NETWORK_FILE,
    Network,
    compute_fingerprint,
    deduplicate_pairs,
    load_network,
    score_predictions,
    train_network,
)
from dissonance.lenses.causality.cnn import TrainingOptions
from dissonance.lenses.causality.measures import LABEL_NAMES, LABELS, Pair
from dissonance.lenses.causality.measures.synthetic_pairs import generate_pairs
from dissonance.lenses.causality.read.pairs import is_predictions_file, read_pairs
from dissonance.models.devices import pick_device
from dissonance.progress import Progress, ignore_progress
from dissonance.report.findings import Wording, write_findings
from dissonance.report.latex import ScoreTable, format_latex
from dissonance.report.wording import format_count
from dissonance.stats.inference import create_rng
from dissonance.stats.records import Interval, Records, Score

MAX_HELD_OUT_PAIRS = 1500

Generated = Annotated[int, Field(ge=0, le=MAX_GENERATED)]


@dataclass(frozen=True, eq=False, repr=False)
class CausalityPredictions:
    """A network's answers on cause-effect pairs, and their scores.

    Attributes
    ----------
    table : DataFrame
        A row for each pair: id, label, p_forward, p_backward, p_neither, direction and note. Where the
        pairs have labels, also truth and weight.
    scores : DataFrame
        A row for each measure: measure, value, value_low, value_high, chance and pairs. Empty without labels.
    records : Records
        The same scores, in the form that all lenses share.
    notices : list of str
        What was left out, or could not be judged. Each is also given as a warning.
    network : str
        A sentence on what the network was trained on.

    Examples
    --------
    >>> result = dn.causality_predict("network", "tuebingen")
    >>> result.scores.set_index("measure").loc["direction"]
    """

    table: pd.DataFrame
    scores: pd.DataFrame
    notices: list[str]
    network: str

    @property
    def records(self) -> Records:
        return Records.from_iterable(
            Score(
                measure=row["measure"],
                subject="the network",
                estimate=Interval.from_row(row, "value"),
                item_count=row["pairs"],
                chance=row["chance"],
            )
            for row in self.scores.to_dict("records")
        )

    def __repr__(self) -> str:
        predicted_labels = self.table.loc[self.table["note"] == "", "label"]
        answers = [f"{(predicted_labels == label).sum():,} “{name}”" for label, name in LABEL_NAMES.items()]
        if len(predicted_labels) < len(self.table):
            answers.append(f"{len(self.table) - len(predicted_labels):,} that cannot be told")
        lines = [self.network, f"Answers: {format_list(answers)}."]
        for wording in self._list_wordings():
            lines += write_findings(self.records, wording)
        return "\n".join(lines)

    def to_latex(self) -> str:
        """Return the scores as a LaTeX table."""
        table = ScoreTable(
            "causality", "Cause-effect pairs", self.records, self._list_wordings(), self.network
        )
        return format_latex([table], self.notices)

    def _list_wordings(self) -> list[Wording]:
        is_weighted = "weight" in self.table and self.table["weight"].nunique() > 1
        wordings = []
        for measure in self.scores["measure"]:
            name = f"weighted {measure}" if is_weighted else measure
            name += " in both orientations" if measure == "direction" else ""
            wordings.append(Wording(measure=measure, name=name, item_noun="pair"))
        return wordings


@validate_arguments
def causality_predict(
    network: PathLike,
    pairs: PathLike | pd.DataFrame,
    out: PathLike | None = None,
    *,
    labels: PathLike | pd.DataFrame | None = None,
    device: str | None = None,
) -> CausalityPredictions:
    """Say for each pair of variables whether A causes B, B causes A, or neither.

    An answer is a guess from the shape of a scatter plot. It is no evidence of causation.

    Parameters
    ----------
    network : path
        The directory that `causality_train` wrote.
    pairs : path or DataFrame
        A table of two columns, a directory of such tables, ChaLearn's pairs file or Tübingen's directory.
    out : path, optional
        A .csv or .tsv file for the answers. It replaces earlier answers, and no other file.
    labels : path or DataFrame, optional
        A table of id and label (1: A causes B, -1: B causes A, 0: neither), in place of the pairs' own.
    device : str, optional
        Such as "cpu", "cuda" or "mps". Default: the fastest here.

    Returns
    -------
    CausalityPredictions
        The answers and, for labelled pairs that the network was not trained on, their scores.

    References
    ----------
    Kazama, Suhara, Bogomolov and Pentland (2019). Understanding Human Judgments of Causality.
    arXiv:1912.08998.

    Examples
    --------
    >>> dn.causality_predict("network", "pairs.csv").table
    """
    file = None if out is None else Path(out)
    if file and file.is_dir():
        raise DissonanceError(
            f"--out {file} is a directory; expected a file, such as {file / 'answers.csv'}."
        )
    if file and file.exists() and file.stat().st_size and not is_predictions_file(file):
        raise DissonanceError(f"--out {file} exists and is not a predictions file. Choose another --out.")
    loaded_network = load_network(Path(network), pick_device(device))
    result = predict_and_score(loaded_network, *read_pairs(pairs, labels))
    if file:
        write_table(file, result.table.round(6))
    return result


def predict_and_score(network: Network, pairs: list[Pair], notices: list[str]) -> CausalityPredictions:
    table = network.predict(pairs)
    for note, ids in table[table["note"] != ""].groupby("note")["id"]:
        notices.append(f"Cannot tell for {format_count(len(ids), 'pair')} ({note}): {format_list(ids)}.")
    labelled_table = table.assign(
        truth=pd.array([pair.label for pair in pairs], "Int64"), weight=[pair.weight for pair in pairs]
    )
    labelled = labelled_table["truth"].notna()
    if labelled.any() and not labelled.all():
        ids = labelled_table.loc[~labelled, "id"]
        notices.append(f"Not scored: {format_count(len(ids), 'pair')} without a label: {format_list(ids)}.")
    training_fingerprints = set(network.recipe.seen)
    is_valid = pd.Series([not pair.find_defect() for pair in pairs])
    is_seen = pd.Series(
        [
            bool(training_fingerprints)
            and not pair.find_defect()
            and compute_fingerprint(pair) in training_fingerprints
            for pair in pairs
        ]
    )
    # Label 0 of a defective pair is a placeholder, which must not score as a correct "neither".
    for reason, is_excluded in (
        ("that the network was trained on", is_seen),
        ("too short or constant", ~is_valid),
    ):
        if n := (is_excluded & labelled).sum():
            notices.append(f"Not scored: {format_count(n, 'pair')} {reason}.")
    for notice in notices:
        warn(notice)
    scores = score_predictions(labelled_table[is_valid & ~is_seen])
    return CausalityPredictions(
        labelled_table if labelled.any() else table, scores, notices, _describe_training(network)
    )


def _describe_training(network: Network) -> str:
    recipe = network.recipe
    kinds = {"real pair": recipe.real_pairs, "generated pair": recipe.generated_pairs}
    pairs = " and ".join(format_count(n, kind) for kind, n in kinds.items() if n)
    return f"The network was trained for {format_count(recipe.epochs, 'epoch')} on {pairs}."


@validate_arguments
def causality_train(
    out: PathLike,
    pairs: PathLike | pd.DataFrame | None = None,
    *,
    labels: PathLike | pd.DataFrame | None = None,
    generated: Generated | None = None,
    epochs: Count | None = None,
    paper: bool = False,
    seed: Seed = 0,
    device: str | None = None,
    progress: Progress = ignore_progress,
) -> CausalityPredictions:
    """Train a small CNN to tell cause from effect in a scatter plot.

    Parameters
    ----------
    out : path
        The directory for the network. It replaces an earlier network there.
    pairs : path or DataFrame, optional
        Labelled pairs, in any form that `causality_predict` takes. Default: generated pairs.
    labels : path or DataFrame, optional
        A table of id and label (1: A causes B, -1: B causes A, 0: neither), in place of the pairs' own.
    generated : int, optional
        Generated pairs to train on. Default: 200,000, or 4,050 with `paper`, or none with `pairs`.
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
    CausalityPredictions
        For held-out pairs: a tenth of the real ones, or new generated ones.

    References
    ----------
    Kazama, Suhara, Bogomolov and Pentland (2019). Understanding Human Judgments of Causality.
    arXiv:1912.08998.

    Examples
    --------
    >>> held_out = dn.causality_train("network", generated=300, epochs=1, device="cpu")
    >>> held_out.scores["measure"].tolist()
    ['direction', 'accuracy', 'balanced accuracy']
    """
    options, directory = TrainingOptions(epochs, paper, seed, pick_device(device), progress), Path(out)
    _check_output_directory(directory)
    if generated is None and pairs is None:
        generated = N_PAIRS if paper else DEFAULT_GENERATED
    generated = generated or 0
    real, notices = read_training_pairs(pairs, labels)
    if pairs is None:
        held_out = list(
            generate_pairs(min(MAX_HELD_OUT_PAIRS, max(generated // 10, 30)), create_rng(seed, "held out"))
        )
    else:
        shuffled = [real[row] for row in create_rng(seed, "held out").permutation(len(real))]
        held_out_count = min(MAX_HELD_OUT_PAIRS, len(real) // 10)
        held_out, real = shuffled[:held_out_count], shuffled[held_out_count:]
        if not held_out:
            raise DissonanceError(f"PAIRS has {len(real)} usable labelled pairs; training needs at least 10.")
        if not generated and len({abs(pair.label or 0) for pair in real}) < 2:
            missing_labels = "1 or -1" if real[0].label == 0 else "0"
            notices.append(f"No pair is labelled {missing_labels}, so the network will not give that answer.")
    if not real and generated < len(LABELS):
        raise DissonanceError(f"--generated is {generated}; without PAIRS, training needs at least 3.")
    directory.mkdir(parents=True, exist_ok=True)
    network = train_network(real, generated, options)
    network.save(directory)
    if pairs is None:
        notices.append("The scores are on held-out generated pairs. On real pairs they may be lower.")
    return predict_and_score(network, held_out, notices)


def read_training_pairs(
    source: PathLike | pd.DataFrame | None, labels: PathLike | pd.DataFrame | None
) -> tuple[list[Pair], list[str]]:
    """Read the valid, labelled, distinct pairs, and notices of those that were dropped."""
    if source is None:
        if labels is not None:
            raise DissonanceError("--labels is set, but PAIRS is not. Pass the pairs, or omit --labels.")
        return [], []
    pairs, notices = read_pairs(source, labels)
    labelled = [pair for pair in pairs if pair.label is not None]
    if not labelled:
        raise DissonanceError("The pairs have no labels. Give --labels, a table of id and 1, -1 or 0.")
    valid = [pair for pair in labelled if not pair.find_defect()]
    unique = deduplicate_pairs(valid)
    steps = [
        ("without a label", pairs, labelled),
        ("too short or constant", labelled, valid),
        ("as copies of others", valid, unique),
    ]
    for reason, before, after in steps:
        if dropped := sorted({pair.id for pair in before} - {pair.id for pair in after}):
            notices.append(
                f"Left out {format_count(len(dropped), 'pair')}, {reason}: {format_list(dropped)}."
            )
    return unique, notices


def _check_output_directory(directory: Path) -> None:
    """Raise unless training would create a network in `directory`, or overwrite a valid one."""
    if directory.is_file():
        raise DissonanceError(f"--out {directory} is a file; expected a directory.")
    if (directory / NETWORK_FILE).exists():
        try:
            load_network(directory, pick_device("cpu"))
        except DissonanceError as error:
            raise DissonanceError(f"{error} Move it, or choose another --out.") from None
