"""ncnn's graph with its weights, and the passes that change it."""
