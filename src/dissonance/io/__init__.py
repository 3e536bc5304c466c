"""Read images, tables and data sets; write tables."""
