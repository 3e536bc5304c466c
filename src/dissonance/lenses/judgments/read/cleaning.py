"""Normalise trials from several sources: spelling, missing experiments and missing truths."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import TypeAlias
from unicodedata import normalize

import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike
from dissonance.io.tables import Column, InputTable, read_table
from dissonance.io.tidy import TRIALS

Source: TypeAlias = PathLike | pd.DataFrame
Where: TypeAlias = Mapping[str, Collection[str]]
"""For some headers, the values that a row must have to be a trial."""
Notify: TypeAlias = Callable[[str], None]
"""Receives a notice for the report, such as which rows were dropped."""
STIMULUS = ["experiment", "condition", "item"]
"""The columns that identify what was shown."""


def describe_stimulus(row: pd.Series, name_column: str = "item") -> str:
    context = (f" in the {column} {row[column]!r}" for column in ("condition", "experiment") if row[column])
    return repr(row[name_column]) + "".join(context)


MISSING_VALUES = ("", "na", "n/a", "nan", "null", "#n/a")

_NO_ANSWER = (*MISSING_VALUES, "none")  # PsychoPy writes "None" when no key was pressed.
_TEXT = [column.name for column in TRIALS if column.kind == "text"]


def normalize_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Give each answer and condition in `trials` one spelling. Raises an error on contradictions."""
    trials = fill_columns(trials)
    parts = [_normalize_experiment(rows) for _, rows in trials.groupby("experiment")]
    return pd.concat(parts).sort_index().reset_index(drop=True)


def fill_columns(trials: pd.DataFrame) -> pd.DataFrame:
    """Keep the columns of the tidy layout, and `group` if present. Missing text is empty."""
    group = ["group"] if "group" in trials else []
    trials = trials.reindex(columns=[column.name for column in TRIALS] + group).reset_index(drop=True)
    text = {name: trials[name].astype("string").fillna("").astype(str) for name in _TEXT + group}
    text["kind"] = text["kind"].replace("", "human")
    simulated = trials["simulated"].astype("boolean").fillna(False).astype(bool)
    return trials.assign(**text, seconds=trials["seconds"].astype(float), simulated=simulated)


def canonicalize_value(text: str) -> str:
    """Normalise the case of `text` and the format of a number. The sign is kept."""
    text = normalize("NFKC", text).casefold().removesuffix(".") or text
    number = re.sub(r"(?<=\b0),|,(?!\d{3}$)", ".", text).replace("−", "-")
    with suppress(ValueError):
        return repr(float(number.replace("_", " ")) + 0.0)
    return text


def _normalize_experiment(trials: pd.DataFrame) -> pd.DataFrame:
    location = f" in {name}" if (name := trials["experiment"].iloc[0]) else ""
    observers = trials.drop_duplicates(["observer", "kind"])["observer"]
    if len(conflicts := observers[observers.duplicated()]):
        raise DissonanceError(f"The observer {conflicts.iloc[0]!r} is both a human and a model{location}.")
    trials = trials.assign(item=_normalize_separators(trials["item"]))
    trials = trials.assign(condition=_normalize_conditions(trials))
    truth = _normalize_truths(trials, location)
    return trials.assign(truth=truth, response=_normalize_responses(trials["response"], truth.unique()))


def _normalize_separators(items: pd.Series) -> pd.Series:
    r"""Rename `img\cat.png` to `img/cat.png` if both occur in `items`."""
    names = set(items.unique())
    posix_names = {name: name.replace("\\", "/") for name in names}
    return items.map(
        {name: posix_name if posix_name in names else name for name, posix_name in posix_names.items()}
    )


def _normalize_conditions(trials: pd.DataFrame) -> pd.Series:
    """Unify spellings, and fill a model's blank condition where the item has only one."""
    condition = _normalize_spelling(trials["condition"], _choose_condition_spellings(trials))
    stated = trials[["item"]].assign(condition=condition)[condition != ""].drop_duplicates()
    only = stated.drop_duplicates("item", keep=False).set_index("item")["condition"]
    return condition.mask((condition == "") & (trials["kind"] != "human"), trials["item"].map(only)).fillna(
        ""
    )


def _normalize_truths(trials: pd.DataFrame, location: str) -> pd.Series:
    """Give each stimulus one truth. "Cat" becomes "cat" unless both occur as responses."""
    truth = _normalize_spelling(trials["truth"], {*trials["truth"].unique()} & {*trials["response"].unique()})
    stimulus = ["item", "condition"]
    truths = trials[stimulus].assign(truth=truth).drop_duplicates()
    spellings: dict[str, str] = {}
    for (item, _), texts in truths[truths.duplicated(stimulus, keep=False)].groupby(stimulus)["truth"]:
        if texts.map(canonicalize_value).nunique() > 1:
            raise DissonanceError(
                f"The item {item!r}{location} has more than one truth: {format_list(map(repr, texts))}. "
                "If these are different items, give them different names or a column `experiment`."
            )
        spellings |= dict.fromkeys(texts, min(texts, key=lambda text: (len(text), text)))
    return truth.replace(spellings)


def _normalize_responses(responses: pd.Series, classes: Collection[str]) -> pd.Series:
    responses = _normalize_spelling(responses, classes)
    blank = [text for text in responses.unique() if text.lower() in _NO_ANSWER and text not in classes]
    return responses.mask(responses.isin(blank), "")


def _choose_condition_spellings(trials: pd.DataFrame) -> list[str]:
    """Select each condition's most frequent spelling among people, such as "0.10" or "0.1".

    Spellings are different conditions only if one observer has both.
    """
    spellings = trials[["observer", "kind", "condition"]].drop_duplicates()
    spellings["canonical"] = spellings["condition"].map(
        {text: canonicalize_value(text) for text in spellings["condition"].unique()}
    )
    ambiguous = spellings["canonical"][spellings.duplicated(["observer", "canonical"])]
    votes = (spellings["kind"] == "human").groupby([spellings["canonical"], spellings["condition"]]).sum()
    ranked = votes.sort_values(kind="stable").reset_index()
    return list(
        ranked["condition"][
            ~ranked.duplicated("canonical", keep="last") | ranked["canonical"].isin(ambiguous)
        ]
    )


def _normalize_spelling(texts: pd.Series, candidates: Iterable[str]) -> pd.Series:
    """Replace each of `texts` with the one of `candidates` that has its canonical value, if it is unique."""
    spellings: dict[str, list[str]] = {}
    for text in candidates:
        spellings.setdefault(canonicalize_value(text), []).append(text)
    matches = {text: spellings.get(canonicalize_value(text), []) for text in texts.unique()}
    return texts.map(
        {text: candidates[0] if len(candidates) == 1 else text for text, candidates in matches.items()}
    )


def join_experiments(trials: pd.DataFrame, notify: Notify) -> pd.DataFrame:
    """Fill a blank `experiment` with the one in which the other kind of observer has the same items."""
    is_person, blank = trials["kind"] == "human", trials["experiment"] == ""
    if blank.all() or not blank.any() or not is_person.any():
        return trials
    if (blank & is_person).any():
        # People join only models that have no people: two labs' experiments may reuse the items' names.
        joinable = ~blank & ~trials["experiment"].isin(trials["experiment"][is_person].unique())
    else:
        joinable = is_person
    candidates = trials.loc[joinable, ["item", "experiment"]].drop_duplicates()
    candidates = candidates[candidates["item"].isin(trials["item"][blank].unique())]
    if len(ambiguous := candidates["item"][candidates.duplicated("item")]):
        item = ambiguous.iloc[0]
        observer = trials["observer"][blank & (trials["item"] == item)].iloc[0]
        raise DissonanceError(
            f"The trials of {observer!r} name no experiment, and their item {item!r} is in "
            f"{format_list(candidates['experiment'][candidates['item'] == item])}. "
            "Give them a column `experiment`."
        )
    if candidates.empty:
        return trials
    matches = trials["item"][blank].map(candidates.set_index("item")["experiment"])
    if candidates["experiment"].nunique() == 1:
        matches = matches.fillna(candidates["experiment"].iloc[0])
    notify(f"Trials that name no experiment have joined {format_list(candidates['experiment'].unique())}.")
    return trials.assign(experiment=trials["experiment"].mask(blank, matches.fillna("")))


Truth: TypeAlias = PathLike | pd.DataFrame | pd.Series | Mapping

TRUTH_NAMES = ("true_label", "ground_truth", "gt", "gold", "golden")
TRUTHS = (
    Column("task", aliases=("item",)),
    Column("truth", blank=True, aliases=(*TRUTH_NAMES, "label")),
    Column("experiment", required=False),
)


def read_truths(source: Truth) -> InputTable:
    """Read `source`: a table of task and truth, or a Series or dict of truths by task."""
    if isinstance(source, pd.Series | Mapping):
        source = pd.DataFrame(list(source.items()), columns=["task", "truth"])
    return read_table(source, TRUTHS)


def add_truth(trials: pd.DataFrame, truths: list[InputTable], notify: Notify) -> pd.DataFrame:
    """Fill in truths from the tables and from other trials. Trials that still have none are left out."""
    # "NA" is a missing truth, unless observers give it as an answer.
    responses = set(trials["response"].unique())
    values = (text for table in (*truths, trials) for text in table["truth"].unique())
    missing = ["", *(text for text in values if text.lower() in MISSING_VALUES and text not in responses)]
    trials = trials.assign(truth=trials["truth"].mask(trials["truth"].isin(missing), ""))
    if truths and (trials["truth"] != "").all():
        names = format_list(table.source for table in truths)
        notify(f"The trials state their own truth, so this truth table is not used: {names}.")
        return trials
    truth_tables = [table.reindex(columns=["experiment", "task", "truth"], fill_value="") for table in truths]
    stated = trials[["experiment", "item", "truth"]].rename(columns={"item": "task"})
    filled = trials["truth"].astype(object)
    for name, tasks in trials["item"][filled == ""].groupby(trials["experiment"]):
        parts = [t[t["experiment"].isin(["", name])] if name else t for t in truth_tables]
        candidates = pd.concat([*parts, stated[stated["experiment"] == name]])[["task", "truth"]]
        candidates = candidates[
            ~candidates["truth"].isin(missing) & candidates["task"].isin(tasks)
        ].drop_duplicates()
        if len(conflicts := candidates["task"][candidates["task"].duplicated()]):
            task = conflicts.iloc[0]
            answers = format_list(map(repr, candidates["truth"][candidates["task"] == task]))
            raise DissonanceError(f"The task {task!r} has more than one truth: {answers}.")
        filled[tasks.index] = tasks.map(candidates.set_index("task")["truth"].to_dict())
    unknown = filled.isna()
    if unknown.all():
        cause = (
            f"The truth table's tasks ({format_list(map(repr, truths[0]['task']), 3)}) are not the trials'"
            if truths
            else "The trials have no column `truth`"
        )
        raise DissonanceError(
            f"{cause}. Give a table with the columns task and truth (--truth), "
            f"for tasks such as {trials['item'].iloc[0]!r}."
        )
    unmatched = trials[(trials["kind"] == "model") & unknown.groupby(trials["observer"]).transform("all")]
    if len(unmatched):
        observer, item = unmatched.iloc[0][["observer", "item"]]
        raise DissonanceError(
            f"None of the items of {observer!r}, such as {item!r}, has a known truth. "
            "Check the names of its items and its experiment."
        )
    if unknown.any():
        notify(f"Tasks with no known right answer are left out: {trials['item'][unknown].nunique():,}.")
    return trials.assign(truth=filled)[~unknown]
