"""All that imitates `torch.jit.trace` and pnnx's Python package."""
