"""The proof: fresh inputs, the unpatched model as the reference, and comparison."""
