"""The answers that others published for their models. They are downloaded, and never shipped."""

import csv
from pathlib import Path

from dissonance.scorecards.outputs import Answers
from dissonance.scorecards.published import Publication, PublishedFile
from dissonance.scorecards.reference import MODELS

PUBLICATIONS = {
    publication.repository: publication
    for publication in (
        Publication(
            "wichmann-lab/error-consistency", "eb53bdb5d8e48166c56b9201842b19e8259506c5", "geirhos2020", ""
        ),
        Publication(
            "bethgelab/model-vs-human", "93ee6766db71bc99de23a16cf5216acff181b470", "geirhos2021", ""
        ),
        Publication(
            "paulgavrikov/vlm_shapebias",
            "459198f81c7d64584ed57bf3fd27c392d425478a",
            "gavrikov2025",
            "The repository is CC BY-SA 4.0.",
        ),
    )
}


def list_answer_files(dataset_name: str) -> dict[str, PublishedFile]:
    """Return each published model's file of answers on a data set."""
    with Path(__file__).with_name("answer_files.csv").open(encoding="utf-8", newline="") as file:
        return {
            row["model"]: PublishedFile(
                MODELS[row["model"]].repository, row["path"], int(row["size"]), row["object_id"]
            )
            for row in csv.DictReader(file)
            if row["dataset"] == dataset_name
        }


def read_answers(path: Path) -> Answers:
    """Read a file in model-vs-human's layout, or in that of Gavrikov et al., where "None" is no answer."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    if "pred_label" in rows[0]:
        return {
            row["image"] + ".png": "" if row["pred_label"] == "None" else row["pred_label"] for row in rows
        }
    return {row["imagename"]: row["object_response"] for row in rows}
