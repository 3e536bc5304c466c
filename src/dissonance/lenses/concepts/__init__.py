"""The concepts lens: which objects a network represents, and whether that helps its decisions."""
