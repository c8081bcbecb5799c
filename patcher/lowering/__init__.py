"""From a captured graph to one that pnnx converts correctly. `passes.py` has the order."""
