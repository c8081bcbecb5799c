"""A model to the entry points that are exported."""
