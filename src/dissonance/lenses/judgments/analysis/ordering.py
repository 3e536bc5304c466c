"""The order of conditions and groups, and which conditions are levels of one manipulation."""

import re
from collections.abc import Collection, Sequence

from dissonance.errors import DissonanceError, format_list
from dissonance.lenses.judgments.read.cleaning import canonicalize_value

Order = Sequence[Sequence[str]]
"""Stated series of conditions or groups, each in ascending order."""

_RANKS = {
    word: float(rank)
    for rank, words in enumerate(
        (
            "low light mild weak small short few easy young younger",
            "mid middle medium moderate",
            "high heavy severe strong large long many hard old older",
        )
    )
    for word in words.split()
} | {"inf": float("inf")}
_LEVEL = re.compile(rf"((?:(?<![^\W_])[-−])?\d+(?:[.,]\d+)?|(?<![a-z])(?:{'|'.join(_RANKS)})(?![a-z]))")
"""A number, or an ordinal word."""
_NUMBER_SIGNS = str.maketrans(",−", ".-")


def arrange_levels(names: Collection[str], order: Order = ()) -> list[list[str]]:
    """Split `names` into series in ascending order: those of `order`, then those that the names imply.

    Names imply a series if they differ in one number or ordinal word, such as `blur_low` and `blur_high`.
    If several such fields vary, the series runs along the last.
    """
    remaining, stated = list(names), []
    for levels in order:
        stated.append([name for level in levels for name in _match_level(level, remaining)])
        remaining = [name for name in remaining if name not in stated[-1]]
    templates: dict[tuple[str, ...], list[tuple[list[float], str]]] = {}
    for name in remaining:
        fields = _LEVEL.split(name.casefold())
        values = [_RANKS[f] if f in _RANKS else float(f.translate(_NUMBER_SIGNS)) for f in fields[1::2]]
        templates.setdefault(tuple(fields[::2]), []).append((values, name))
    implied: dict[object, list[str]] = {}
    for template, members in sorted(templates.items()):
        columns = zip(*(values for values, _ in members), strict=True)
        last_varying = max((index for index, column in enumerate(columns) if len({*column}) > 1), default=0)
        for values, name in sorted(members):
            implied.setdefault((template, *values[:last_varying]), []).append(name)
    return [series for series in (*stated, *implied.values()) if series]


def validate_order(order: Order, names: Collection[str]) -> None:
    """Reject a level of `order` that is repeated, or is none of the conditions and groups in `names`."""
    levels = [level for series in order for level in series]
    for level in levels:
        if levels.count(level) > 1:
            raise DissonanceError(f"`order` (--order) lists {level!r} more than once.")
        if not _match_level(level, names):
            raise DissonanceError(
                f"`order` (--order) lists {level!r}, which is not a condition or group. "
                f"The trials have {format_list(map(repr, names), 40) or 'none'}."
            )


def _match_level(level: str, names: Collection[str]) -> list[str]:
    if level in names:
        return [level]
    return [name for name in names if canonicalize_value(name) == canonicalize_value(level)]
