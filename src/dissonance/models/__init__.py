"""Load and run networks."""
