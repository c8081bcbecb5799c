"""Cuts the recorded paths of a pipeline into graphs, and a schedule that runs them."""
