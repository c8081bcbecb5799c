"""Models and inputs, as users give them."""
