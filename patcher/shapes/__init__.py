"""Validates and infers the shapes and dtypes of a model's inputs."""
