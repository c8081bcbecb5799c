"""The order of the stages, and each retry with its reason."""
