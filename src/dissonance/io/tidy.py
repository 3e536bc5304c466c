"""The tidy tables of people's responses, the same for import, export and Python."""

from dissonance.io.tables import Column

_SECONDS = Column("seconds", "number", required=False)
_SIMULATED = Column("simulated", "flag", required=False)

SELECTIONS = (
    Column("participant"),
    Column("image"),
    Column("rank", "integer"),
    Column("segment", "integer"),
    _SECONDS,
    _SIMULATED,
)

UNRANKED_SELECTIONS = (
    *(column for column in SELECTIONS if column.name != "rank"),
    # These two are read only to reject a table that has an order or weights, which would be lost.
    Column("order", required=False, aliases=("ranks", "ranking", "click", "click order", "position")),
    Column("value", required=False, aliases=("selected", "weight", "rating", "score", "per_pixel")),
)

RECOGNITIONS = (
    Column("participant"),
    Column("image"),
    Column("ordering"),
    Column("segments", "integer", blank=True),
    Column("outcome", required=False),
    Column("shown", "integer", required=False),
    _SECONDS,
    Column("rating", "integer", required=False),
    _SIMULATED,
)

TRIALS = (
    Column("observer"),
    Column("item"),
    Column("response", blank=True),
    Column("truth"),
    Column("kind", required=False),
    Column("experiment", required=False),
    Column("set", required=False),
    Column("condition", required=False, as_written=True),
    _SECONDS,
    _SIMULATED,
)
