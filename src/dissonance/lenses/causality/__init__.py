"""The causality experiment: its network, its items and its four machines."""
