"""Runs each kind of layer that an export can hold on emulated ARM, and compares it with x86."""
