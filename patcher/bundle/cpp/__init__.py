"""Writes a bundle's C++ header and its example program."""
