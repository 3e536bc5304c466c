"""Load the models, groups and steps that `scorecard` is given."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dissonance.errors import DissonanceError
from dissonance.scorecards.ranking import Subjects
from dissonance.scorecards.reference import find_known_model

if TYPE_CHECKING:
    from dissonance.models.model import Model


def list_sources(sources: Any) -> list[Any]:
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def load_subjects(
    sources: Sequence[Any], groups: Mapping[str, Any], steps: Mapping[int, Any], device: str | None
) -> tuple[list["Model"], Subjects]:
    """A checkpoint whose name is not unique is named after its group or step."""
    from dissonance.models.loading import load_model  # Deferred, since it imports torch.

    step_names = {step: f"step {step}" for step in sorted(steps)}
    labelled = [(name, list_sources(group)) for name, group in groups.items()]
    for name, group in labelled:
        if len(group) < 2 or not name.strip():
            raise DissonanceError(
                f"The group {name!r} has {len(group)} model(s); expected a name and at least 2 models."
            )
    labelled += [(name, list_sources(steps[step])) for step, name in step_names.items()]
    if empty := [name for name, group in labelled if not group]:
        raise DissonanceError(f"`steps` has no model for {empty[0]}.")
    labelled = [("", [source]) for source in sources] + labelled
    loaded = [[load_model(source, device=device) for source in group] for _, group in labelled]
    original_counts = Counter(model.name for group in loaded for model in group)
    models, members, matches, names = [], {}, {}, ["people"]
    for (label, group_sources), group in zip(labelled, loaded, strict=True):
        for index, model in enumerate(group):
            if label and original_counts[model.name] > 1:
                group[index] = replace(model, name=f"{label} #{index + 1}" if len(group) > 1 else label)
        name = label if len(group) > 1 else group[0].name
        members[name] = [model.name for model in group]
        models += group
        names += members[name] + ([name] if len(group) > 1 else [])
        if len(group) == 1 and (known := find_known_model(group[0], group_sources[0])):
            matches[name] = known
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise DissonanceError(
            f"The name {duplicates[0]!r} is taken. Give each model a unique `name`, in its TOML file or "
            "to load_model."
        )
    step_subjects = list(members)[len(members) - len(steps) :]
    return models, Subjects(members, dict(zip(step_names, step_subjects, strict=True)), matches)
