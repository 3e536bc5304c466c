"""Remake the known models' results that the scorecard ships. Those that are not selected are kept.

python benchmarks/reference_scores.py [--model NAME]... [--from DIR...] [--only DATASET]... [--data DIR]

A published model is scored from its answers, and any other is run. Outputs are cached, so an interrupted run
resumes. With --from, the outputs are those of saved scorecards, whose models have known models' names.
"""

import argparse
import io
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dissonance as dn
from dissonance.inference import LOCAL
from dissonance.io.files import write_atomically
from dissonance.progress import ignore_progress
from dissonance.scorecards import reference
from dissonance.scorecards.answers import list_answer_files, read_answers
from dissonance.scorecards.outputs import Outputs, read_outputs
from dissonance.scorecards.protocol import RunOptions
from dissonance.scorecards.ranking import read_known_values
from dissonance.scorecards.reference import MODELS, TOLERANCE, read_arrays
from dissonance.scorecards.registry import DATASETS, download_datasets, select_datasets
from dissonance.scorecards.tables import tabulate_scores

OPTIONS = RunOptions(TOLERANCE, allow_other_answers=False, half_precision=True, executor=LOCAL)


def update_scores(scores: pd.DataFrame) -> None:
    """Replace the rows of `SCORES_FILE` that have a model and data set of `scores`."""
    previous, keys = reference.read_reference_scores(), ["model", "dataset"]
    is_replaced = previous.set_index(keys).index.isin(scores.set_index(keys).index)
    orders = {"model": list(MODELS), "dataset": list(DATASETS)}
    table = pd.concat([previous[~is_replaced], scores]).sort_values(
        keys, key=lambda column: column.map(orders[column.name].index), kind="stable"
    )
    write_atomically(reference.SCORES_FILE, table.to_csv(index=False, float_format="%.5f").encode())


def update_arrays(arrays: dict[str, Any]) -> None:
    previous = read_arrays("") if reference.ARRAYS_FILE.exists() else {}
    np.savez_compressed(buffer := io.BytesIO(), **previous | arrays)
    write_atomically(reference.ARRAYS_FILE, buffer.getvalue())
    read_arrays.cache_clear()


@cache
def load_data(dataset_name: str, directory: Path) -> Any:
    return DATASETS[dataset_name].load(directory, Outputs(models=[], tolerance=TOLERANCE))


def list_outputs(arguments: argparse.Namespace, directory: Path) -> Iterator[Outputs]:
    if arguments.saved:
        yield from map(read_outputs, arguments.saved)
        return
    for name in arguments.model or MODELS:
        if MODELS[name].repository:
            files = {dataset: list_answer_files(dataset).get(name) for dataset in arguments.only or DATASETS}
            answers = {d: {name: read_answers(f.get_path(directory))} for d, f in files.items() if f}
            yield Outputs(models=[name], tolerance=TOLERANCE, answers=answers)
        else:
            model = dn.load_model(MODELS[name].source, name=name)
            yield dn.scorecard(model, only=arguments.only or (), data=directory).outputs


def update_model(name: str, outputs: Outputs, dataset_names: list[str], directory: Path) -> None:
    """Analyse one model alone, so that the corrections match a user's run."""
    if outputs.explanations and outputs.tolerance != TOLERANCE:
        raise SystemExit(f"{name} has tolerance={outputs.tolerance}; expected {TOLERANCE}.")
    arrays: dict[str, Any] = {}
    for dataset in (DATASETS[dataset_name] for dataset_name in dataset_names):
        if (output := getattr(outputs, dataset.output_field).get(dataset.name, {}).get(name)) is None:
            continue
        has_segments = dataset.name in outputs.segments
        data = dataset.load(directory, outputs) if has_segments else load_data(dataset.name, directory)
        analysis = dataset.analyse(data, {name: output}, OPTIONS)
        update_scores(tabulate_scores(analysis.records, {dataset.name: analysis.object_outline}))
        arrays[f"items/{dataset.name}/{name}"] = analysis.item_values[name]
        print(name, dataset.name, [round(s.estimate.value, 4) for s in analysis.records.scores], flush=True)
    if not MODELS[name].repository:  # Published answers are never shipped.
        fingerprint = reference.compute_fingerprint(dn.load_model(MODELS[name].source, device="cpu"))
        update_arrays(arrays | {f"fingerprint/{name}": fingerprint})


def update_rankings(dataset_name: str, directory: Path) -> None:
    dataset, data = DATASETS[dataset_name], load_data(dataset_name, directory)
    values, absent = read_known_values(dataset, data, directory)
    if absent:
        raise SystemExit(f"{directory} lacks the answers of {absent[0]} on {dataset_name}.")
    for measure, sample in dataset.build_samples(data, values).items() if values else ():
        ranking, prefix = sample.rank_subjects({n: [n] for n in values}), f"ranking/{dataset_name}/{measure}/"
        fields = {
            "names": ranking.names,
            "values": ranking.values,
            "variances": np.float32(ranking.variances),
        }
        update_arrays({prefix + name: array for name, array in fields.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="By default, all.")
    parser.add_argument("--from", dest="saved", nargs="+", type=Path, help="Saved scorecards' directories.")
    parser.add_argument("--only", action="append", choices=DATASETS, help="By default, all that apply.")
    parser.add_argument("--data", type=Path, help="A copy of the published files. By default, downloaded.")
    arguments = parser.parse_args()
    datasets = select_datasets(arguments.only or ())
    directory = arguments.data or download_datasets(datasets, None, ignore_progress)
    updated: set[str] = set()
    for outputs in list_outputs(arguments, directory):
        names = [dataset.name for dataset in datasets if dataset.name in outputs.datasets]
        updated.update(names)
        for model in outputs.models:
            update_model(model, outputs, names, directory)
    for name in sorted(updated):
        update_rankings(name, directory)


if __name__ == "__main__":
    main()
