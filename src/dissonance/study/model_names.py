"""Bind model names to weights or maps.

Recognitions store only an ordering's name. Once real participants have seen an ordering, its name is
therefore reserved for the weights, or the imported maps, that produced it.
"""

from collections.abc import Collection, Mapping

import numpy as np
import sqlalchemy as sa

from dissonance.errors import DissonanceError, warn
from dissonance.io.explanations import HUMAN, RANDOM, ExplainedModel
from dissonance.io.text import normalize_name
from dissonance.study import schema
from dissonance.study.database import merge_fact, open_transaction, read_fact, write_fact
from dissonance.study.directory import Study
from dissonance.study.explanations import read_imported_models, read_runs

_WEIGHTS_FACT = "weights_shown"
"""The fact that holds each presented ordering's weights, in case `results/` is deleted."""
_IDENTITIES_FACT = "model_identities"
"""The fact that holds, by model name, each serialised identity with the fingerprint of its results."""


def read_identities(study: Study, name: str) -> dict[str, str]:
    with open_transaction(study, "read") as connection:
        return (read_fact(connection, _IDENTITIES_FACT) or {}).get(name, {})


def record_identity(study: Study, run: ExplainedModel, identity: str) -> None:
    with open_transaction(study) as connection:
        identities = read_fact(connection, _IDENTITIES_FACT) or {}
        identities.setdefault(run.model, {})[identity] = run.fingerprint
        write_fact(connection, _IDENTITIES_FACT, identities)


def list_presented_orderings(study: Study) -> set[str]:
    """The names of the orderings that are frozen for real people, or have their imported recognitions."""
    frozen, imported = schema.orderings.c, schema.imported_recognitions.c
    names = sa.union(
        sa.select(frozen.name).where(frozen.mode == "real"),
        sa.select(imported.ordering).where(~imported.simulated),
    )
    with open_transaction(study, "read") as connection:
        return set(connection.scalars(names))


def record_weights(connection: sa.Connection, study: Study, names: Collection[str]) -> None:
    """Record the weights behind the orderings in `names`, before real participants see them."""
    current = {name: run.weights for name, run in read_runs(study).items() if name in names}
    if current:
        merge_fact(connection, _WEIGHTS_FACT, current)


def require_name_for_weights(study: Study, run: ExplainedModel) -> None:
    """Raise if `run.model` is reserved, names imported maps, or has other weights' recognitions."""
    _require_unused_name(run.model, read_imported_models(study))
    if run.model in list_presented_orderings(study) and _get_recorded_weights(study, run.model) not in (
        None,
        run.weights,
    ):
        raise DissonanceError(
            f"People's recognitions under {run.model!r} belong to the model that had that name, and this one "
            "differs in its weights, code, preprocessing or classes. Give it a name of its own: "
            f'name = "{run.model}-2" in its TOML file, or load_model(..., name="{run.model}-2").'
        )


def register_model_name(study: Study, run: ExplainedModel) -> None:
    """Validate `run.model`, and bind it to `run.weights` if its ordering has been presented."""
    require_name_for_weights(study, run)
    if run.model in list_presented_orderings(study):
        if _get_recorded_weights(study, run.model) is None:
            _warn_unverified_ordering(run.model)
        with open_transaction(study) as connection:
            merge_fact(connection, _WEIGHTS_FACT, {run.model: run.weights})


def require_name_for_maps(study: Study, name: str, kind: str, masses: Mapping[str, list[float]]) -> None:
    """Raise if `name` is in use, or if `masses` would change an ordering that was presented."""
    if kind == "model":
        _require_unused_name(name, read_runs(study))
    if name not in list_presented_orderings(study):
        return
    previous = read_imported_models(study).get(name, {})
    new_masses = masses if kind == "model" else {}
    changed = any(
        image not in new_masses or not np.allclose(mass, new_masses[image], rtol=1e-9, atol=0)
        for image, mass in previous.items()
    )
    if changed or (kind == "model" and _get_recorded_weights(study, name)):
        raise DissonanceError(
            f"People's recognitions under {name!r} belong to the values that had that name. "
            "Import these maps under another --name."
        )
    if kind == "model" and not previous:
        _warn_unverified_ordering(name)


def _require_unused_name(name: str, used_names: Collection[str]) -> None:
    if normalize_name(name) in map(normalize_name, [HUMAN, RANDOM, *used_names]):
        raise DissonanceError(
            f"The name {name!r} is reserved, or used by another model of this study. Choose another."
        )


def _get_recorded_weights(study: Study, name: str) -> str | None:
    """Return the weights of the results under `name` or, if those were deleted, the recorded ones."""
    if run := read_runs(study).get(name):
        return run.weights
    with open_transaction(study, "read") as connection:
        return (read_fact(connection, _WEIGHTS_FACT) or {}).get(name)


def _warn_unverified_ordering(name: str) -> None:
    warn(
        f"The study already has recognitions under {name!r}, with no record of the model that produced the "
        "ordering. They are now attributed to this model."
    )
