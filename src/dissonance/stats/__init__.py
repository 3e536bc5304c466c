"""Bootstraps, tests and other statistics that several lenses use."""
