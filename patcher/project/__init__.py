"""What to do, as the command line or pyproject.toml says it. Nothing here imports torch."""
