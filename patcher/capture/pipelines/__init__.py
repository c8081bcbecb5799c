"""Records one way through a whole pipeline, with the work that the host does between graphs."""
