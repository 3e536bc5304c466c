"""The report of the segments lens."""
