"""The tables of a study's database. Every change needs a migration in `migrations/versions`."""

from sqlalchemy import JSON, Boolean, Column, Double, Float, Integer, MetaData, Table, Text, UniqueConstraint

REVISION = "0005"
"""The newest migration."""

metadata = MetaData()

imported_selections = Table(
    "imported_selections",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("image", Text, primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("segment", Integer, nullable=False),
    Column("seconds", Float),
    Column("simulated", Boolean, nullable=False),
    Column("source", Text, nullable=False),
)

imported_recognitions = Table(
    "imported_recognitions",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("image", Text, primary_key=True),
    Column("ordering", Text, primary_key=True),
    Column("segments", Integer),
    Column("outcome", Text),
    Column("shown", Integer),
    Column("seconds", Float),
    Column("rating", Integer),
    Column("simulated", Boolean, nullable=False),
    Column("source", Text, nullable=False),
)

imported_trials = Table(
    "imported_trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("observer", Text, nullable=False),
    Column("item", Text, nullable=False),
    Column("response", Text, nullable=False),
    Column("truth", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("experiment", Text),
    Column("set", Text),
    Column("condition", Text),
    Column("seconds", Float),
    Column("simulated", Boolean, nullable=False),
    Column("source", Text, nullable=False),
)

pooled_maps = Table(
    "pooled_maps",
    metadata,
    Column("source", Text, primary_key=True),
    Column("image", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("mass", JSON, nullable=False),
    Column("simulated", Boolean, nullable=False),
)

# `imported.read_evidence` documents the columns.
imported_evidence = Table(
    "imported_evidence",
    metadata,
    Column("source", Text, primary_key=True),
    Column("image", Text, primary_key=True),
    Column("participant", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("per_pixel", JSON, nullable=False),
    Column("simulated", Boolean, nullable=False),
)

# One row for each person: a person has one run. Times are Unix seconds.
runs = Table(
    "runs",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("mode", Text, nullable=False),  # real, simulated or preview
    Column("status", Text, nullable=False),  # arrived, active, complete, declined, withdrawn or screened_out
    Column("excluded", Boolean, nullable=False),
    Column("task", Text),
    Column("condition", Text),  # the ordering in a crowd reveal; the set in classify
    Column("step", Integer, nullable=False),  # how many actions are stored
    Column("last_key", Text),  # of the last request, to tell a retry from another tab
    Column("position", Integer, nullable=False),
    Column("total", Integer, nullable=False),
    Column("state", JSON),  # of the current trial
    Column("flags", JSON, nullable=False),
    Column("consent_version", Text),
    Column("wording_version", Text),
    Column("arrived", Double, nullable=False),
    Column("started", Double),
    Column("finished", Double),
    Column("lease_until", Double),
    Column("exclusion", Text),  # returned, rejected or failed_checks; the researcher's Include keeps it
    Column("tab", Text),  # which opening of a guessable link consented
    Column("excluded_manually", Boolean),  # the researcher's decision, kept when `exclusion` is cleared
)

# The only table with identifying data.
identities = Table(
    "identities",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("recruiter", Text, nullable=False),
    Column("recruiter_id", Text, nullable=False),
    Column("submission", Text, nullable=False),
    Column("project", Text, nullable=False),
    Column("credit", Text),  # SONA: "granted", or why not yet
    Column("credit_due", Double),
    Column("credit_refusals", Integer),  # how many requests SONA has refused with a reason
    UniqueConstraint("recruiter", "recruiter_id", name="one_run_each"),
)

trials = Table(
    "trials",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("task", Text, nullable=False),
    Column("image", Text, nullable=False),
    Column("ordering", Text, nullable=False),  # empty outside reveal
    Column("role", Text, nullable=False),  # item, practice, check, or marking (the researcher sets gold)
    Column("segments", JSON, nullable=False),  # reveal: the order; select: the gold, if any
    Column("result", JSON(none_as_null=True)),
)

actions = Table(
    "actions",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("step", Integer, primary_key=True),
    Column("position", Integer, nullable=False),
    Column("received", Double, nullable=False),
    Column("type", Text, nullable=False),
    Column("value", Text, nullable=False),
    Column("seconds", Double, nullable=False),
)

orderings = Table(
    "orderings",
    metadata,
    Column("mode", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("image", Text, primary_key=True),
    Column("segments", JSON, nullable=False),
)

gold = Table(
    "gold",
    metadata,
    Column("image", Text, primary_key=True),
    Column("segments", JSON, nullable=False),
)

ledger = Table(
    "ledger",
    metadata,
    Column("participant", Text, primary_key=True),
    Column("image", Text, primary_key=True),  # of a bonus; empty for the completion itself
    Column("cents", Integer, nullable=False),
    Column("batch", Integer),  # the bonus file that holds it
    Column("recorded", Double, nullable=False),
    # A bonus's slot and winning score, kept after the winner's erasure. Empty in rows from before 0003.
    Column("ordering", Text),
    Column("segments", Integer),
    Column("winning_segments", Integer),  # the slot's score to match at payment; NULL before 0005
)

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)
