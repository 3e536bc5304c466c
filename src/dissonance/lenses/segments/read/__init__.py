"""The files in which people's evidence comes."""
