"""Prepare trials for analysis: apply exclusions, add models' answers, and reject unscorable input."""

from collections.abc import Collection
from math import comb

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.inference import LazyImage
from dissonance.io.class_groups import (
    ClassMapping,
    LabelGroups,
    is_class_covered,
)
from dissonance.lenses.judgments.analysis.experiment import infer_task_classes
from dissonance.lenses.judgments.measures.bootstrap import MAX_PAIRS
from dissonance.lenses.judgments.read.cleaning import (
    STIMULUS,
    Notify,
    canonicalize_value,
    describe_stimulus,
    normalize_trials,
)
from dissonance.lenses.judgments.read.images import StimulusKey
from dissonance.models.replies import Reply, match_reply

Images = dict[StimulusKey, LazyImage]


def exclude_trials(
    trials: pd.DataFrame, conditions: Collection[str], observers: Collection[str], notify: Notify
) -> pd.DataFrame:
    """Drop `conditions`, `observers`, and simulated people if real ones exist. Each is passed to `notify`."""
    dropped = pd.Series(False, trials.index)
    for column, names in (("condition", conditions), ("observer", observers)):
        if names:
            dropped |= _match_exclusions(trials, column, names)
            notify(f"{column.capitalize()}s left out: {format_list(names, 50)}.")
    if dropped.all():
        raise DissonanceError("Every trial is excluded by `exclude_conditions` and `exclude_observers`.")
    kept = trials[~dropped]
    people = kept["kind"] == "human"
    if (people & kept["simulated"]).any() and (people & ~kept["simulated"]).any():
        notify("Simulated people are left out, since there are real ones.")
        kept = kept[~(people & kept["simulated"])]
    return kept


def select_trials_with_images(
    trials: pd.DataFrame, images: Collection[StimulusKey], notify: Notify
) -> pd.DataFrame:
    """Restrict each experiment that has any `images` to the stimuli that have one."""
    has_image = pd.Series(pd.MultiIndex.from_frame(trials[STIMULUS]).isin(list(images)), trials.index)
    stimuli = has_image[~trials.duplicated(STIMULUS)].groupby(trials["experiment"]).agg(["sum", "size"])
    for name, image_count, total in stimuli.itertuples():
        if not image_count:
            notify(f"No model was run on {name}, whose images were not found.")
        elif image_count < total:
            missing = trials["item"][~has_image & (trials["experiment"] == name)].unique()
            notify(
                f"There are images for {image_count:,} of the {total:,} items{f' of {name}' if name else ''}"
                f", so all people and models are compared on those {image_count:,}. "
                f"Missing: {format_list(missing, 4)}."
            )
    return trials[has_image | (trials["experiment"].map(stimuli["sum"]) == 0)]


def _match_exclusions(trials: pd.DataFrame, column: str, names: Collection[str]) -> pd.Series:
    """Mark the trials whose `column` is in `names`, each written `value` or `experiment:value`."""
    values = trials.groupby("experiment")[column].unique()
    everywhere, qualified = pd.Series(False, trials.index), pd.Series(False, trials.index)
    for name in names:
        is_found = False
        for experiment, candidates in values.items():
            value = name if name in candidates else name.removeprefix(f"{experiment}:")
            matches = [value] if value in candidates else []
            if not matches and column == "condition":  # `True` is `true`, and `0.0` is `0.00`.
                matches = [
                    text for text in candidates if canonicalize_value(text) == canonicalize_value(value)
                ]
            if matches:
                is_found, rows = True, (trials["experiment"] == experiment) & trials[column].isin(matches)
                if value == name:
                    everywhere |= rows
                else:
                    qualified |= rows
        if not is_found:
            raise DissonanceError(
                f"`exclude_{column}s` (--exclude-{column}): there is no {column} {name!r}. "
                f"{_describe_choices(trials, column, name)}"
            )
    # One name, such as 0, can be the control of one experiment and the only condition of another.
    emptied = everywhere.groupby(trials["experiment"]).all()
    if emptied.any() and not emptied.all():
        experiment = emptied.idxmax()
        name = trials[column][trials["experiment"] == experiment].iloc[0]
        raise DissonanceError(
            f"Without the {column} {name!r}, nothing is left of {experiment or 'one experiment'}. "
            f"Name the experiment, as in --exclude-{column} EXPERIMENT:{name}."
        )
    return everywhere | qualified


def _describe_choices(trials: pd.DataFrame, column: str, name: str) -> str:
    experiment = name.partition(":")[0]
    within = trials[column][trials["experiment"] == experiment]
    candidates = sorted((f"{experiment}:" + within if len(within) else trials[column]).unique())
    return (
        f"The {column}s are {format_list(map(repr, candidates), 40)}."
        if any(candidates)
        else f"The trials have no {column}s."
    )


def map_predictions(
    answers: dict[StimulusKey, str], classes: list[str], mapping: ClassMapping
) -> tuple[dict[StimulusKey, str], LabelGroups]:
    """Map `answers` to `classes` by `mapping`, or else `match_reply`. Also returns the resolved mapping."""
    predictions = sorted({*answers.values()} - {""})
    labels: dict[str, str] = {}
    groups: LabelGroups = {}
    for label, members in mapping.items():
        for member in map(str, members):
            for prediction in predictions:
                if canonicalize_value(member) == canonicalize_value(prediction) or is_class_covered(
                    member, prediction
                ):
                    if (other := labels.setdefault(prediction, label)).casefold() != label.casefold():
                        raise DissonanceError(
                            f"`mapping` maps {prediction!r} to both {other!r} and {label!r}."
                        )
                    groups.setdefault(label, {})[prediction] = prediction
    for prediction in {*predictions} - {*labels}:
        if (index := match_reply(Reply(prediction), classes)) is not None:
            labels[prediction] = classes[index]
    return {key: labels.get(answer, answer) for key, answer in answers.items()}, groups


def join_model(trials: pd.DataFrame, name: str, answers: dict[StimulusKey, str]) -> pd.DataFrame:
    """Append a model's `answers` to `trials`. `name` gets a suffix if an observer already has it."""
    used_names = set(trials["observer"].unique())
    while name in used_names:
        name += " (new)"
    stimuli = trials.sort_values("kind", kind="stable").drop_duplicates(STIMULUS).drop(columns="response")
    responses = pd.DataFrame(
        [(*key, answers[key]) for key in sorted(answers)], columns=[*STIMULUS, "response"]
    )
    rows = responses.merge(stimuli).assign(observer=name, kind="model", seconds=np.nan, simulated=False)
    rows = rows.drop(columns="group", errors="ignore")
    return normalize_trials(pd.concat([trials, rows], ignore_index=True))


_MIN_OTHER_ANSWERS = 5
"""Fewer answers outside the classes can be a majority by chance."""
_MIN_OTHER_ANSWERS_PER_PERSON = 20


class UnscorableTrialsError(DissonanceError):
    """The trials are well-formed, but their scores would be invalid."""


def reject_other_answers(trials: pd.DataFrame) -> None:
    """Reject people, or a model, whose responses are mostly not classes: key codes, sentences or blanks."""
    for experiment, rows in trials.groupby("experiment"):
        truths, is_model = sorted(rows["truth"].unique()), rows["kind"] == "model"
        # A model may also give an answer that people were offered, though it is no item's truth.
        is_other = ~rows["response"].isin(truths) & ~(
            is_model & rows["response"].isin(infer_task_classes(rows))
        )
        # One repeated non-class response ("unsure") is valid; several distinct ones indicate another coding.
        answered = rows[~is_model & (rows["response"] != "")]
        is_varied = is_other.groupby([answered["observer"], answered["response"]]).any()
        is_varied = is_varied.groupby(level=0).sum() > 1
        individuals = answered["observer"][answered["observer"].isin(is_varied.index[is_varied])]
        for observers, minimum in (
            (rows["observer"].where(is_model, "the people"), _MIN_OTHER_ANSWERS),
            (individuals, _MIN_OTHER_ANSWERS_PER_PERSON),
        ):
            counts = is_other.groupby(observers).agg(["sum", "size"])
            invalid = counts[(counts["sum"] >= minimum) & (2 * counts["sum"] > counts["size"])]
            for observer, other_count, total in invalid.itertuples():
                answers = rows["response"][is_other & (observers.reindex(rows.index) == observer)]
                examples = (repr(text[:60]) if text else "no answer" for text in answers.value_counts().index)
                raise UnscorableTrialsError(
                    f"{other_count:,} of the {total:,} answers of {observer}"
                    f"{f' in {experiment}' if experiment else ''} ({format_list(examples, 4)}) are not "
                    f"among the truths ({format_list(map(repr, truths), 4)}). If another column holds the "
                    "class, name it `response` (`prediction` in --predictions). If predictions use other "
                    "class names, give a --mapping. To score these answers as wrong, pass "
                    "--allow-other-answers."
                )


def reject_disjoint_models(trials: pd.DataFrame) -> None:
    """Reject a model that shares no stimulus with people, overall or in an experiment that has both."""
    is_person = trials["kind"] == "human"
    people, models = trials[is_person].drop_duplicates(STIMULUS), trials[~is_person]
    if people.empty or models.empty:
        return
    stimuli = pd.MultiIndex.from_frame(models[STIMULUS])
    is_shared = pd.Series(stimuli.isin(pd.MultiIndex.from_frame(people[STIMULUS])), models.index)
    shares_here = is_shared.groupby([models["observer"], models["experiment"]]).transform("any")
    shares_anywhere = is_shared.groupby(models["observer"]).transform("any")
    disjoint = models[~shares_anywhere | (~shares_here & models["experiment"].isin(people["experiment"]))]
    if len(disjoint):
        row = disjoint.iloc[0]
        qualified_name = ":".join(filter(None, row[["experiment", "observer"]]))
        person = pd.concat([people[people["item"] == row["item"]], people]).iloc[0]
        raise UnscorableTrialsError(
            f"The model {row['observer']!r} shares no item with people: it has {describe_stimulus(row)}, and "
            f"they have {describe_stimulus(person)}. Make the names of items, conditions and experiments "
            f"agree, or leave it out with --exclude-observer {qualified_name}."
        )


MAX_EXPERIMENTS, MAX_OBSERVERS, MAX_MODELS, MAX_CONDITIONS = 200, 20_000, 300, 200
MAX_BYTES = 4 << 30
"""The memory limit for one experiment's resamples and model answers."""


def validate_sizes(trials: pd.DataFrame, resamples: int) -> None:
    experiments = trials.groupby("experiment")
    if len(experiments) > MAX_EXPERIMENTS:
        raise DissonanceError(f"There are {len(experiments):,} experiments; the limit is {MAX_EXPERIMENTS}.")
    for name, rows in experiments:
        observers, conditions = rows["observer"].nunique(), rows["condition"].nunique()
        models = rows["observer"][rows["kind"] == "model"].nunique()
        label = name or "The experiment"
        for count, limit, noun in (
            (observers, MAX_OBSERVERS, "observers"),
            (models, MAX_MODELS, "models"),
            (conditions, MAX_CONDITIONS, "conditions"),
        ):
            if count > limit:
                raise DissonanceError(f"{label} has {count:,} {noun}; the limit is {limit:,}.")
        items = rows.groupby(["condition", "item"]).ngroups
        pairs = max(observers, min(comb(observers, 2), MAX_PAIRS))
        byte_count = (
            resamples * (60 * pairs + 2 * items + 24 * (models + 1) * conditions) + 9 * models * items
        )
        if byte_count > MAX_BYTES:
            raise DissonanceError(
                f"{label} would need {byte_count / 2**30:,.1f} GiB for {resamples:,} resamples of "
                f"{observers:,} observers and {items:,} items; the limit is {MAX_BYTES >> 30} GiB. "
                "Lower --resamples, or analyse a subset."
            )
