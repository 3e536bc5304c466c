"""From the lens's inputs to its result tables."""
