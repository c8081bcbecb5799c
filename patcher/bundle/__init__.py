"""Graphs and methods as files: linking, writing and publishing them."""
