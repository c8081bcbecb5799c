"""The typed graph of ATen operators that capture makes and every later step reads."""
