"""Shapley values of an expensive game, from few evaluations."""
