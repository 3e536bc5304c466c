"""Read cause-effect pairs and digits."""
