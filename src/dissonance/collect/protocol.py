"""The protocol, which the first real consent locks; versions of the wording; and rescoring."""

import json
from dataclasses import dataclass
from typing import Any, TypedDict

import tomlkit

from dissonance.collect.tasks import TASKS, Rules, list_tasks
from dissonance.collect.vocabulary import (
    SCORING_VERSION,
    VOCABULARY_FILE,
    Scoring,
    Vocabulary,
    build_scoring,
    get_scoring_settings,
    load_frozen_names,
    load_vocabulary,
    score_trial,
    with_word_lists,
)
from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike, compute_digest, write_atomically
from dissonance.io.text import normalize_name, read_text
from dissonance.study.database import Connection, open_transaction, read_fact, write_fact
from dissonance.study.directory import Study, open_study
from dissonance.study.trial_queries import read_valid_trials


class Protocol(TypedDict):
    settings: dict[str, Any]
    files: dict[str, str]
    """Each file's digest, by name."""
    scoring: Scoring


def build_protocol(study: Study) -> Protocol:
    return Protocol(
        settings=_get_locked_settings(study), files=_compute_file_digests(study), scoring=build_scoring(study)
    )


def read_protocol(connection: Connection, study: Study) -> Protocol:
    return read_fact(connection, "protocol") or build_protocol(study)


def _get_locked_settings(study: Study) -> dict[str, Any]:
    values = study.settings.model_dump(mode="json")
    settings = {}
    for key in (key for name in list_tasks(study) for key in TASKS[name].locked_settings):
        section, _, name = key.rpartition(".")
        settings[key] = (values[section] if section else values)[name]
    return settings


def _compute_file_digests(study: Study) -> dict[str, str]:
    files = {
        "manifest.json": compute_digest(
            study.manifest.n_segments,
            sorted((label.name, label.synonyms) for label in study.manifest.labels),
            sorted((s.id, s.label, s.role, s.set, s.digest) for s in study.manifest.stimuli),
        )
    }
    if study.manifest.task == "segments":
        files[VOCABULARY_FILE] = compute_digest(load_frozen_names(study))
    return files


def check_protocol(connection: Connection, study: Study, *, scoring: bool = True) -> None:
    """Raise if the study's settings or files differ from the locked protocol."""
    locked = read_fact(connection, "protocol")
    if locked is None:
        return
    settings, files = _get_locked_settings(study), _compute_file_digests(study)
    for name, locked_value in locked["files"].items():
        if files.get(name) != locked_value:
            raise DissonanceError(f"{name} was changed after collection began. Restore it from a backup.")
    changed = [
        f"{k} = {json.dumps(locked_value)}"
        for k, locked_value in locked["settings"].items()
        if settings[k] != locked_value
    ]
    if changed:
        raise DissonanceError(
            "study.toml has locked settings that were changed after collection began. Restore "
            f"{format_list(changed)}, or start a new study."
        )
    if scoring and any(locked["scoring"][key] != value for key, value in get_scoring_settings(study).items()):
        raise DissonanceError(
            "The scoring of guesses in study.toml was changed after collection began. "
            "Run `dissonance rescore` to apply it to everyone, or undo the change."
        )


def read_vocabulary(connection: Connection, study: Study) -> Vocabulary:
    return load_vocabulary(study, read_protocol(connection, study)["scoring"])


def read_rules(connection: Connection, study: Study) -> Rules:
    return Rules(study, read_vocabulary(connection, study) if study.manifest.n_segments else None)


def get_wording(study: Study) -> dict[str, Any]:
    """Return all participant text, including `TASK_instructions` and `TASK_question` for each task."""
    sections = {name: study.settings.get_task(name) for name in list_tasks(study)}
    task_texts = {
        f"{name}_{key}": text
        for name, section in sections.items()
        for key, text in section.model_dump(include={"instructions", "question"}).items()
    }
    return study.settings.text.model_dump(mode="json") | task_texts


def compute_version(content: object) -> str:
    return compute_digest(json.dumps(content, sort_keys=True))[:8]


def record_protocol(connection: Connection, protocol: Protocol, wording: dict[str, Any]) -> None:
    """Lock `protocol` unless one is locked, and store this version of `wording`."""
    if read_fact(connection, "protocol") is None:
        write_fact(connection, "protocol", protocol)
    versions = read_fact(connection, "wordings") or {}
    if compute_version(wording) not in versions:
        write_fact(connection, "wordings", versions | {compute_version(wording): wording})


@dataclass(frozen=True)
class RescoreResult:
    """How many trials now count as recognised sooner, and how many later or never."""

    sooner: int
    later: int
    newer_rules: bool = False
    """Whether rescoring replaced an older `SCORING_VERSION`."""


def rescore(path: PathLike) -> RescoreResult:
    """Apply the scoring now in `study.toml` to every guess."""
    study = open_study(path)
    study.require_segments()
    with open_transaction(study) as connection:
        check_protocol(connection, study, scoring=False)
        locked, scoring = read_fact(connection, "protocol"), build_scoring(study)
        before, after = read_vocabulary(connection, study), load_vocabulary(study, scoring)
        if locked:
            write_fact(connection, "protocol", locked | {"scoring": scoring})
        sooner, later = _count_score_changes(connection, study, before, after)
    _notify_server(study)
    return RescoreResult(
        sooner, later, newer_rules=bool(locked) and locked["scoring"].get("version", 1) < SCORING_VERSION
    )


def accept_guess(study: Study, label: str, guess: str, *, accepted: bool = True) -> RescoreResult:
    """Add `guess` to the synonyms of `label`, or remove it. Other edits to the scoring need `rescore`."""
    study.require_segments()
    if label not in study.labels or not normalize_name(guess):
        raise DissonanceError(
            f"Cannot accept guess={guess!r} for label={label!r}: expected a non-empty guess and a class."
        )

    def update_names(names: list[str]) -> list[str]:
        others = [name for name in names if name != guess]
        return [*others, guess] if accepted else others

    file = study.path / "study.toml"
    with open_transaction(study) as connection:
        on_disk = open_study(study.path)  # Raises if study.toml is invalid.
        locked = read_fact(connection, "protocol")
        if locked is None:
            raise DissonanceError(
                f"Collection has not begun. Add {guess!r} under [reveal.synonyms] in study.toml instead."
            )
        before = read_vocabulary(connection, study)
        _set_synonyms(
            locked["scoring"]["synonyms"], label, update_names(locked["scoring"]["synonyms"].get(label, []))
        )
        write_fact(connection, "protocol", locked | {"scoring": with_word_lists(study, locked["scoring"])})
        sooner, later = _count_score_changes(connection, study, before, read_vocabulary(connection, study))

        document = tomlkit.parse(read_text(file))
        synonyms = document.setdefault("reveal", {}).setdefault("synonyms", {})
        _set_synonyms(synonyms, label, update_names(list(on_disk.settings.reveal.synonyms.get(label, ()))))
        write_atomically(file, tomlkit.dumps(document))
    _notify_server(study)
    return RescoreResult(sooner, later)


def _set_synonyms(synonyms: dict[str, list[str]], label: str, names: list[str]) -> None:
    if names:
        synonyms[label] = names
    else:
        synonyms.pop(label, None)


def _count_score_changes(
    connection: Connection, study: Study, before: Vocabulary, after: Vocabulary
) -> tuple[int, int]:
    segment_count = study.manifest.n_segments
    sooner = later = 0
    for _, image, _, result in read_valid_trials(connection, "real", "reveal"):
        old_score, new_score = (
            score_trial(v, study.stimuli[image].label, result, segment_count).segments or segment_count + 1
            for v in (before, after)
        )
        sooner += new_score < old_score
        later += new_score > old_score
    return sooner, later


def _notify_server(study: Study) -> None:
    """Touch `study.toml`: a running server reloads the scoring when its modification time changes."""
    (study.path / "study.toml").touch()
