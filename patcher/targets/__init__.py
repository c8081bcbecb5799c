"""What will go wrong on a device: by running it where that can be done, and else by its limits."""
