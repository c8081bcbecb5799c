"""Decides how each layer stores its weights and computes."""
