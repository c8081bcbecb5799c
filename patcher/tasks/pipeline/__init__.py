"""The task `pipeline`: any callable, as graphs that are each stored once, and a schedule."""
