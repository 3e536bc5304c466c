"""The scorecard's terms for its measures."""

from dataclasses import replace

from dissonance.lenses.similarity.report import WORDINGS as SIMILARITY_WORDINGS
from dissonance.report.findings import Wording

SHAPE_BIAS = Wording(measure="shape_bias", name="shape bias", is_agreement=False)
TAU = Wording(measure="tau", name="weighted τ", claim=("looks where people do", "look where people do"))
KAPPA = Wording(
    measure="kappa", name="error consistency κ", claim=("shares people's errors", "share people's errors")
)
ACCURACY = Wording(measure="accuracy", name="accuracy", is_agreement=False)
SPEARMAN = SIMILARITY_WORDINGS["spearman"]
TRIPLETS = replace(
    SIMILARITY_WORDINGS["triplet_agreement"],
    claim=("matches people's choices among triplets", "match people's choices among triplets"),
)
LIKENESS = (SHAPE_BIAS, TAU, SPEARMAN, TRIPLETS, KAPPA)
"""The measures of likeness to people, in the order of the chart's panels."""
WORDINGS = {wording.measure: wording for wording in (*LIKENESS, ACCURACY)}


def name_score(measure: str, dataset: str) -> str:
    return f"{WORDINGS[measure].name} on {dataset}"
