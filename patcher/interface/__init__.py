"""What the files take and give: ports, valid sizes, guards, state, noise and counts."""
