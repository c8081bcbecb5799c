"""The loader as a C++ header. The .h files are the same for every model."""
