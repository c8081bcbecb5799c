"""Rewrites an ONNX file's scans and Einsums into the plain operators that NPU compilers take."""
